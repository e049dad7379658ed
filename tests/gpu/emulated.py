"""The CPU as a stand-in for a GPU: groups take the CUDA path, and XLA calls the emulator for each launch."""

import contextlib
import ctypes
import dataclasses
import functools
from unittest import mock

from benchmarks.gpu_launches import as_if_tested
from cinnjax.codegen import ptx
from cinnjax.frontend import platforms
from cinnjax.runtime import cpu, gpu, handler, load, machine
from cinnjax.runtime.artifact import Code
from cinnjax.target import Gpu
from tests.gpu.arbitrary import arbitrary_schedules, few_teams
from tests.gpu.device import OnDevice
from tests.gpu.emulator import Fault, Kernel, host_object
from tests.support import factorising, uncached

H100 = Gpu()

# Small arrays fill this one, so they get the schedules that only large arrays get on a real card.
TINY = Gpu(cores=1, l2_bytes=1 << 18, bytes_per_cycle=16, launch_cycles=200)

_Hook = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))

# XLA may call a target for as long as the process lives.
_hooks = []


@dataclasses.dataclass
class Record:
    """What was compiled in an `emulated` block, and how many launches ran."""

    kernels: list = dataclasses.field(default_factory=list)
    launches: int = 0
    faults: list = dataclasses.field(default_factory=list)

    @property
    def schedules(self):
        return " | ".join(kernel.launch.schedule for kernel in self.kernels)


def _run(record, launch, kernel, partly_written, buffers):
    count = len(launch.operands)
    operands = [ctypes.string_at(buffers[n], kernel.sizes[n]) for n in range(count)]
    updated = [launch.operands.index(n) if n in launch.operands else None for n in launch.results]
    try:
        forward, backward = kernel.launch(launch.blocks, operands, updated)
        for n, content in enumerate(forward):
            ctypes.memmove(buffers[count + n], content, len(content))
        record.launches += 1
        for n, (one, other) in enumerate(zip(forward, backward, strict=True)):
            if one != other and not (partly_written[n] and _differ_only_in_poison(one, other)):
                raise Fault("a result depends on the order of threads, or on memory that was never written")
    except Exception as fault:  # It cannot pass through XLA's frames.
        fault.add_note(f"in {launch.symbol}")
        record.faults.append(fault)


def _differ_only_in_poison(one, other):
    return all(a == b or (a, b) == (0xFF, 0x5A) for a, b in zip(one, other, strict=True))


def _register(run):
    """A custom call for the CPU that calls `run` with the addresses of its operands and results."""
    host = machine.host()
    _hooks.append(_Hook(run))
    text = f"""define void @run(ptr %buffers, ptr %pool) {{
  %hook = inttoptr i64 {ctypes.cast(_hooks[-1], ctypes.c_void_p).value} to ptr
  call void %hook(ptr %buffers)
  ret void
}}"""
    code = Code("run", host_object(text + handler.state_source(host)), (), ())
    return cpu.custom_call(code, "cinnjax_emulated", host)


@contextlib.contextmanager
def emulated(target=H100, edit=None, plan=None):
    """Functions first lowered in this block run in the emulator, after `edit` has had each kernel's LLVM IR.

    They must be called, and waited for, in it too. The first fault is raised at its end. If JAX has a GPU,
    as under JAX_PLATFORMS=cpu,cuda, each kernel that is not edited runs there instead.
    """
    record, compile, by_text = Record(), load.compile, {}
    real_emit_ptx = ptx.emit_ptx
    cards = [] if edit else gpu.devices()

    def compile_and_keep(module, request):
        compiled = compile(module, dataclasses.replace(request, plan=plan or request.plan))
        record.kernels += compiled.calls
        last = {buffer: call for call in compiled.calls for buffer in call.results}
        for call in compiled.calls:
            # Only an output must be whole, and only after its last launch.
            partly = [b not in compiled.program.outputs or last[b] is not call for b in call.results]
            by_text[call.llvm] = call, partly
        return compiled

    def emit_ptx(text, target):
        """The PTX is made, to show that it can be. The emulator needs the text that it came from."""
        real_emit_ptx(text, target)
        return text

    def custom_call(launch, label):
        kernel, partly = by_text[launch.image.decode()]
        runner = OnDevice(kernel, cards[0]) if cards else Kernel(edit(kernel.llvm) if edit else kernel.llvm)
        return _register(functools.partial(_run, record, launch, runner, partly))

    try:
        with (
            mock.patch.dict(platforms.PLATFORMS, cpu=platforms.PLATFORMS["cuda"]),
            factorising(in_lapack=False),
            as_if_tested(),
            mock.patch.object(gpu, "TARGET", target),
            mock.patch.object(gpu, "custom_call", custom_call),
            mock.patch.object(load, "compile", compile_and_keep),
            mock.patch.object(ptx, "emit_ptx", emit_ptx),
            uncached(),
        ):
            yield record
    finally:
        if record.faults:
            raise record.faults[0]


@contextlib.contextmanager
def variously_emulated(turn):
    """Schedules for an H100, for a tiny GPU and by chance take turns."""
    chance = arbitrary_schedules(turn) if turn % 4 >= 2 else few_teams(2048)
    with chance as plan, emulated(TINY if turn % 4 else H100, plan=plan if turn % 4 >= 2 else None) as record:
        yield record
