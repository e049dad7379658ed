"""Runs a GPU kernel's LLVM IR, the very text that becomes PTX, on this machine's CPU.

Only NVIDIA's intrinsics are replaced, and a check of bounds and alignment goes before every access. Each
thread runs for as long as it can before the next has a turn, so one that should have waited gets far ahead. A
launch runs twice, with blocks and threads in opposite orders and different poison in all fresh memory.
"""

import ctypes
import heapq
import re
import threading

import greenlet
import llvmlite.binding as llvm
import numpy as np

from cinnjax.runtime import linker, machine

WARP = 32
_BARRIER, _WARP_BARRIER, _BFLY, _UP, _IDX = range(5)
_FAULTS = {1: "an access is out of bounds", 2: "an access is misaligned"}
_BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8}

_ELEMENT = re.compile(r"(%\w+) = getelementptr \[(\d+) x (\w+)\], ptr (.+), i64 0, i64 (\S+)")
_ACCESS = re.compile(r"(?:load|store) (?:<(\d+) x )?\w+.*, ptr (%\w+)(?:, align (\d+))?$")
_ARRAY_ON_STACK = re.compile(r"(%\w+) = alloca \[(\d+) x (\w+)\]")
_SHARED = re.compile(r"(@\w+) = internal addrspace\(3\) global \[(\d+) x (\w+)\]")
_KERNEL = re.compile(r'define ptx_kernel void (@\w+)\((.*)\) ("nvvm.reqntid"="\d+")?')
_THREADS = re.compile(r"range\(i32 0, (\d+)\) i32 @llvm.nvvm.read.ptx.sreg.tid.x")

_PRELUDE = """
%State = type { i32, i32, i32, i32, ptr }    ; block, thread, fault, poison, meet
@state = global %State zeroinitializer
@spare = internal global [16 x i8] zeroinitializer, align 16

define internal i32 @field(i32 %n) {
  %at = getelementptr i32, ptr @state, i32 %n
  %value = load volatile i32, ptr %at
  ret i32 %value
}
define internal void @poison(ptr %at, i64 %bytes) {
  %word = call i32 @field(i32 3)
  %byte = trunc i32 %word to i8
  call void @llvm.memset.p0.i64(ptr %at, i8 %byte, i64 %bytes, i1 false)
  ret void
}
; A faulty access is noted, and goes to spare memory.
define internal ptr @checked(ptr %at, i64 %offset, i64 %last, i64 %mask) {
  %negative = icmp slt i64 %offset, 0
  %beyond = icmp sgt i64 %offset, %last
  %outside = or i1 %negative, %beyond
  %address = ptrtoint ptr %at to i64
  %low = and i64 %address, %mask
  %misaligned = icmp ne i64 %low, 0
  %bad = or i1 %outside, %misaligned
  br i1 %bad, label %fault, label %fine
fine:
  ret ptr %at
fault:
  %kind = select i1 %outside, i32 1, i32 2
  store volatile i32 %kind, ptr getelementptr (i32, ptr @state, i32 2)
  ret ptr @spare
}
define internal i32 @meet(i32 %kind, i32 %members, i32 %value, i32 %b, i32 %c) {
  %callback = load ptr, ptr getelementptr (%State, ptr @state, i32 0, i32 4)
  %result = call i32 %callback(i32 %kind, i32 %members, i32 %value, i32 %b, i32 %c)
  ret i32 %result
}
"""

_INTRINSICS = {
    r"i32 @llvm.nvvm.read.ptx.sreg.ctaid.x\(\)": "i32 @field(i32 0)",
    r"i32 @llvm.nvvm.read.ptx.sreg.tid.x\(\)": "i32 @field(i32 1)",
    r"call void @llvm.nvvm.barrier.cta.sync.aligned.all\(i32 0\)": (
        f"call i32 @meet(i32 {_BARRIER}, i32 0, i32 0, i32 SITE, i32 0)"
    ),
    r"call void @llvm.nvvm.bar.warp.sync\((.*)\)": (
        rf"call i32 @meet(i32 {_WARP_BARRIER}, \1, i32 0, i32 SITE, i32 0)"
    ),
    r"@llvm.nvvm.shfl.sync.bfly.i32\(": f"@meet(i32 {_BFLY}, ",
    r"@llvm.nvvm.shfl.sync.up.i32\(": f"@meet(i32 {_UP}, ",
    r"@llvm.nvvm.shfl.sync.idx.i32\(": f"@meet(i32 {_IDX}, ",
}

# These keep the interpreter's lock, so that a greenlet can be left in the middle of a kernel.
_Meet = ctypes.PYFUNCTYPE(ctypes.c_uint32, *[ctypes.c_uint32] * 5)
_Threads = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32, ctypes.c_int32)
_lock = threading.Lock()


class Fault(AssertionError):
    """The kernel did what a GPU would not allow, or what makes its result unreliable."""


class _State(ctypes.Structure):
    _fields_ = [*[(name, ctypes.c_int32) for name in ("block", "thread", "fault", "poison")], ("meet", _Meet)]


def _for_host(text):
    lines, elements = [], {}
    for line in text.splitlines():
        if line.startswith("define"):
            elements = {}
        if found := _ELEMENT.search(line):
            elements[found[1]] = int(found[2]), _BYTES[found[3]], found[5]
        elif (found := _ACCESS.search(line)) and found[2] in elements:
            (size, element_bytes, offset), safe = elements[found[2]], f"%safe{len(lines)}"
            last, mask = size - int(found[1] or 1), int(found[3] or element_bytes) - 1
            lines.append(f"{safe} = call ptr @checked(ptr {found[2]}, i64 {offset}, i64 {last}, i64 {mask})")
            line = line[: found.start(2)] + safe + line[found.end(2) :]
        elif "getelementptr" in line:
            raise AssertionError(f"an access that would not be checked: {line}")
        elif found := _ARRAY_ON_STACK.search(line):
            line += f"\ncall void @poison(ptr {found[1]}, i64 {int(found[2]) * _BYTES[found[3]]})"
        elif "@llvm.nvvm" in line:
            for pattern, replacement in _INTRINSICS.items():
                line = re.sub(pattern, replacement.replace("SITE", str(len(lines))), line)
        lines.append(line)
    return "\n".join(lines).replace("ptx_kernel", "internal")


def _entry_points(text):
    """`@threads` runs `count` threads of the current block, from `first` in steps of `step`."""
    name, parameters, _ = _KERNEL.search(text).groups()
    numbers = range(parameters.count("%array"))
    loads = "\n".join(
        f"%at{n} = getelementptr ptr, ptr %arrays, i64 {n}\n%a{n} = load ptr, ptr %at{n}" for n in numbers
    )
    poisons = "\n".join(
        f"call void @poison(ptr addrspacecast (ptr addrspace(3) {shared} to ptr), "
        f"i64 {int(size) * _BYTES[kind]})"
        for shared, size, kind in _SHARED.findall(text)
    )
    return f"""
define void @new_block() {{
  {poisons}
  ret void
}}
define void @threads(ptr %arrays, i32 %first, i32 %step, i32 %count) {{
entry:
  {loads}
  br label %next
next:
  %thread = phi i32 [%first, %entry], [%following, %next]
  %left = phi i32 [%count, %entry], [%fewer, %next]
  store volatile i32 %thread, ptr getelementptr (i32, ptr @state, i32 1)
  call void {name}({", ".join(f"ptr %a{n}" for n in numbers)})
  %following = add i32 %thread, %step
  %fewer = sub i32 %left, 1
  %more = icmp sgt i32 %fewer, 0
  br i1 %more, label %next, label %done
done:
  ret void
}}"""


def host_object(text):
    """Unoptimised, as most kernels run only twice."""
    cpu = machine.detect()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    options = {"cpu": cpu.model, "features": cpu.features, "opt": 0, "reloc": "pic", "codemodel": "small"}
    with (
        llvm.Target.from_triple(cpu.triple).create_target_machine(**options) as target,
        llvm.parse_assembly(
            f'target datalayout = "{target.target_data}" {text}', llvm.create_context()
        ) as module,
    ):
        module.triple = cpu.triple
        module.verify()
        return target.emit_object(module)


class Kernel:
    def __init__(self, text):
        _, parameters, _ = _KERNEL.search(text).groups()
        self.threads = int(_THREADS.search(text)[1])
        self.sizes = [int(size) for size in re.findall(r"dereferenceable\((\d+)\)", parameters)]
        self.meets = bool(re.search(r"@llvm.nvvm.(bar|shfl)", text))
        code = host_object(_PRELUDE + _for_host(text) + _entry_points(text))
        with _lock:
            addresses = self.library = linker.link(code, ["state", "new_block", "threads"], {})
        self.state = _State.from_address(addresses["state"])
        self.new_block, self.run_threads = (
            ctypes.PYFUNCTYPE(None)(addresses["new_block"]),
            _Threads(addresses["threads"]),
        )

    def launch(self, blocks, operands, updated):
        """Both runs' results, as bytes. `updated` has the operand that each result starts as, or None."""
        if [len(operand) for operand in operands] != self.sizes[: len(operands)]:
            raise Fault("the operands are not those that the kernel declares")
        turns = []
        for step, poison in ((1, 0xFF), (-1, 0x5A)):
            arrays = [_aligned(operand) for operand in operands]
            for size, start in zip(self.sizes[len(operands) :], updated, strict=True):
                arrays.append(_aligned(bytes([poison]) * size) if start is None else arrays[start])
            with _lock:
                self._grid(blocks, arrays, step, poison)
            if any(arrays[n].tobytes() != operand for n, operand in enumerate(operands) if n not in updated):
                raise Fault("an operand was written")
            turns.append([array.tobytes() for array in arrays[len(operands) :]])
        return turns

    def _grid(self, blocks, arrays, step, poison):
        pointers = (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])
        self.state.fault, self.state.poison = 0, poison
        block = _Block(self, pointers, step)
        for number in range(blocks)[::step]:
            self.state.block = number
            self.new_block()
            if self.meets:
                block.run()
            else:
                self.run_threads(pointers, 0 if step > 0 else self.threads - 1, step, self.threads)
            if self.state.fault:
                raise Fault(f"{_FAULTS[self.state.fault]}, in block {number}")


def _aligned(content):
    """A copy with the least alignment that XLA promises: 16 bytes, and not 32."""
    room = np.empty(len(content) + 32, np.uint8)
    array = room[(16 - room.ctypes.data) % 32 :][: len(content)]
    array[:] = np.frombuffer(content, np.uint8)
    return array


# Threads that will never finish. To collect one would raise an exception inside machine code.
_stranded = []


class _Block:
    """Runs a block's threads as greenlets. Of those that can run, the earliest in the order always does."""

    def __init__(self, kernel, pointers, step):
        self.kernel, self.pointers, self.step = kernel, pointers, step
        self.scheduler = greenlet.getcurrent()
        kernel.state.meet = self.callback = _Meet(self.scheduler.switch)

    def run(self):
        count, step, state = self.kernel.threads, self.step, self.kernel.state
        threads = [greenlet.greenlet(self.kernel.run_threads) for _ in range(count)]
        inbox = [(self.pointers, thread, 1, 1) for thread in range(count)]
        ready, meetings = sorted(thread * step for thread in range(count)), {}
        try:
            while ready:
                state.thread = thread = heapq.heappop(ready) * step
                request = threads[thread].switch(*inbox[thread])
                if threads[thread].dead:
                    continue
                kind, members, value, b, c = request
                if kind != _BARRIER and not members >> thread % WARP & 1:
                    raise Fault(f"thread {thread} is not among the members that it names")
                key = (kind, b) if kind == _BARRIER else (kind, b, c, members, thread // WARP)
                present = meetings.setdefault(key, {})
                present[thread] = value
                if len(present) == (count if kind == _BARRIER else members.bit_count()):
                    for member in meetings.pop(key):
                        inbox[member] = (0 if kind < _BFLY else _shuffled(kind, member, b, c, present),)
                        heapq.heappush(ready, member * step)
            if meetings:
                raise Fault("threads wait at a barrier or a shuffle for others that never come")
        finally:
            _stranded.extend((self, thread) for thread in threads if thread)


def _shuffled(kind, thread, b, c, values):
    """`shfl.sync` as the PTX manual defines it."""
    lane, segment = thread % WARP, c >> 8 & 31
    lowest = lane & segment
    bound = lowest | (c & 31 & ~segment)
    source = lane - b if kind == _UP else lane ^ b if kind == _BFLY else lowest | (b & ~segment)
    source = thread - lane + (source if (source >= bound if kind == _UP else source <= bound) else lane)
    if source not in values:
        raise Fault(f"thread {thread} shuffles with {source}, which is not a member")
    return values[source]
