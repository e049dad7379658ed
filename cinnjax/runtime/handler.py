"""The XLA FFI handlers in LLVM IR: they turn XLA's call frame into a call of a group's `@run`.

They are compiled once and shared. Each group adds only a state, which `ffi.py` gives XLA for each call.
"""

from __future__ import annotations

from cinnjax.runtime import ffi, pacing, threads
from cinnjax.target import Cpu

STATE = "cinnjax_state"
EXPORTS = (
    "cinnjax_instantiate",
    "cinnjax_execute",
    "cinnjax_release",
    "cinnjax_paced",
    "cinnjax_parallel",
    "cinnjax_seats",
    "cinnjax_clock",
)

# Results of this size ask for huge pages, as page faults would cost more than the kernel. Smaller ones hold
# few whole huge pages, and the allocator mostly hands them memory that is mapped already. A virtual machine
# may give free huge pages back to its host within seconds, and the call that next gets those is slow.
HUGE_PAGES_FROM_BYTES = 4 << 20

_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14

_HANDLER = f"""
; Each of XLA's structures opens with its size and a list of extensions.
%Buffer = type {{ i64, ptr, i32, ptr, i64, ptr }}         ; ..., dtype, data, rank, dimensions
%List = type {{ i64, ptr, i64, ptr, ptr }}                ; ..., length, kinds, buffers
%Frame = type {{ i64, ptr, ptr, ptr, i32, %List, %List }} ; ..., api, context, stage, operands, results
%Query = type {{ i64, ptr, ptr, i32, ptr, ptr }}          ; ..., context, stage, the state's type, the state
; How often XLA has released it, the group's function, and its threads.
%State = type {{ i64, ptr, i64 }}

@cinnjax_state_type = global i64 0

declare ptr @cinnjax_in_python(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

; On the main thread, a Ctrl-C during XLA's compile would be raised as Python is entered, and get lost.
define ptr @cinnjax_instantiate(ptr %frame) {{
entry:
  %thread.at = alloca i64
  %error.at = alloca ptr
  %status = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @cinnjax_in_python, ptr %frame)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %wait, label %here
wait:
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr %error.at)
  %error = load ptr, ptr %error.at
  ret ptr %error
here:
  %own.error = call ptr @cinnjax_in_python(ptr %frame)
  ret ptr %own.error
}}

; XLA destroys programs on any thread, and while Python shuts down. So this only counts.
define void @cinnjax_release(ptr %state) {{
  atomicrmw add ptr %state, i64 1 release
  ret void
}}

define ptr @cinnjax_execute(ptr %frame.at) {{
entry:
  %pool = alloca %Pool
  %query.at = alloca %Query
  %frame = load %Frame, ptr %frame.at
  %extension = extractvalue %Frame %frame, 1
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %ask, label %describe
describe:
  %description = call ptr @cinnjax_in_python(ptr %frame.at)
  ret ptr %description
ask:
  %api = extractvalue %Frame %frame, 2
  %context = extractvalue %Frame %frame, 3
  %query = insertvalue %Query
      {{ i64 48, ptr null, ptr null, i32 0, ptr @cinnjax_state_type, ptr null }}, ptr %context, 2
  store %Query %query, ptr %query.at
  %get.at = getelementptr ptr, ptr %api, i64 {ffi.STATE_GET}
  %get = load ptr, ptr %get.at
  %error = call ptr %get(ptr %query.at)
  %found = icmp eq ptr %error, null
  br i1 %found, label %execute, label %failed
failed:
  ret ptr %error
execute:
  %state.at.at = getelementptr %Query, ptr %query.at, i64 0, i32 5
  %state.at = load ptr, ptr %state.at.at
  %run.at = getelementptr %State, ptr %state.at, i64 0, i32 1
  %run = load ptr, ptr %run.at
  %threads.at = getelementptr %State, ptr %state.at, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %operand.count = extractvalue %Frame %frame, 5, 2
  %operands = extractvalue %Frame %frame, 5, 4
  %result.count = extractvalue %Frame %frame, 6, 2
  %results = extractvalue %Frame %frame, 6, 4
  %count = add i64 %operand.count, %result.count
  %buffers = alloca ptr, i64 %count
  %outputs = getelementptr ptr, ptr %buffers, i64 %operand.count
  call void @unpack(ptr %operands, i64 %operand.count, ptr %buffers, i1 false)
  call void @unpack(ptr %results, i64 %result.count, ptr %outputs, i1 true)
  %borrowed = call %Pool @borrow(ptr %api, ptr %context, i64 %threads)
  store %Pool %borrowed, ptr %pool
  %mode = call i64 @flush_subnormals()
  call void %run(ptr %buffers, ptr %pool)
  call void @set_float_mode(i64 %mode)
  call void @disband(ptr %pool)
  ret ptr null
}}

define internal void @unpack(ptr %list, i64 %count, ptr %pointers, i1 %fresh) alwaysinline {{
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %copy], [%next, %advise]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %copy, label %done
copy:
  %buffer.at = getelementptr ptr, ptr %list, i64 %i
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %data.at
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %i
  store ptr %data, ptr %pointer.at
  %next = add i64 %i, 1
  br i1 %fresh, label %advise, label %test
advise:
  call void @advise(ptr %buffer)
  br label %test
done:
  ret void
}}
"""

_LINUX_ADVICE = f"""
; By XLA_FFI_DataType: invalid, bool, four signed, four unsigned, three floats, two that we never see,
; complex64, bf16, a token and complex128.
@item_bytes = private constant [19 x i8]
    c"\\00\\01\\01\\02\\04\\08\\01\\02\\04\\08\\02\\04\\08\\00\\00\\08\\02\\00\\10"

declare i32 @madvise(ptr, i64, i32)

define internal void @advise(ptr %buffer.at) {{
entry:
  %buffer = load %Buffer, ptr %buffer.at
  %dtype = extractvalue %Buffer %buffer, 2
  %data = extractvalue %Buffer %buffer, 3
  %rank = extractvalue %Buffer %buffer, 4
  %dimensions = extractvalue %Buffer %buffer, 5
  %listed = icmp ult i32 %dtype, 19
  %row = select i1 %listed, i32 %dtype, i32 0
  %item.at = getelementptr i8, ptr @item_bytes, i32 %row
  %item = load i8, ptr %item.at
  %item.bytes = zext i8 %item to i64
  br label %test
test:
  %axis = phi i64 [0, %entry], [%axis.next, %multiply]
  %bytes = phi i64 [%item.bytes, %entry], [%bytes.next, %multiply]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %multiply, label %measured
multiply:
  %extent.at = getelementptr i64, ptr %dimensions, i64 %axis
  %extent = load i64, ptr %extent.at
  %bytes.next = mul i64 %bytes, %extent
  %axis.next = add i64 %axis, 1
  br label %test
measured:
  %large = icmp uge i64 %bytes, {HUGE_PAGES_FROM_BYTES}
  br i1 %large, label %advise, label %done
advise:
  %start = ptrtoint ptr %data to i64
  %end = add i64 %start, %bytes
  %start.up = add i64 %start, {_HUGE_PAGE_BYTES - 1}
  %first = and i64 %start.up, {-_HUGE_PAGE_BYTES}
  %last = and i64 %end, {-_HUGE_PAGE_BYTES}
  %length = sub i64 %last, %first
  %pages = inttoptr i64 %first to ptr
  call i32 @madvise(ptr %pages, i64 %length, i32 {_MADV_HUGEPAGE})
  br label %done
done:
  ret void
}}
"""

_NO_ADVICE = """
define internal void @advise(ptr %buffer) alwaysinline {
  ret void
}
"""


def shared_source(cpu: Cpu) -> str:
    """The module that defines `EXPORTS`."""
    primitives = threads.X86_PRIMITIVES if cpu.triple.startswith("x86_64") else threads.ARM_PRIMITIVES
    advice = _LINUX_ADVICE if "linux" in cpu.triple else _NO_ADVICE
    return threads.SOURCE + pacing.SOURCE + primitives + _HANDLER + advice


def state_source(cpu: Cpu) -> str:
    """What a module that defines `@run` needs in order to be called, at the symbol `STATE`."""
    return f"\n@{STATE} = global {{ i64, ptr, i64 }} {{ i64 0, ptr @run, i64 {cpu.threads} }}\n"
