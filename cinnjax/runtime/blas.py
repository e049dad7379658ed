"""Keeps OpenBLAS on the calling thread while kernels call it, in LLVM IR.

It would share even small calls among threads of its own, which then spin against ours and change the order of
sums. Its setting is the whole process's, so the first kernel to come lowers it and the last restores it.
"""

from __future__ import annotations

from cinnjax import libraries

EXPORTS = ("cinnjax_confine_blas", "cinnjax_release_blas")

_SOURCE = """
@is.locked = internal global i32 0
@holders = internal global i32 0
@threads = internal global i32 0

declare i32 @get_threads()
declare void @set_threads(i32)

define internal i32 @lock_and_count(i32 %change) {
entry:
  br label %spin
spin:
  %was = atomicrmw xchg ptr @is.locked, i32 1 acquire
  %is.ours = icmp eq i32 %was, 0
  br i1 %is.ours, label %locked, label %spin
locked:
  %before = load i32, ptr @holders
  %after = add i32 %before, %change
  store i32 %after, ptr @holders
  ret i32 %after
}

define void @cinnjax_confine_blas() {
entry:
  %holders = call i32 @lock_and_count(i32 1)
  %is.first = icmp eq i32 %holders, 1
  br i1 %is.first, label %lower, label %done
lower:
  %threads = call i32 @get_threads()
  store i32 %threads, ptr @threads
  call void @set_threads(i32 1)
  br label %done
done:
  store atomic i32 0, ptr @is.locked release, align 4
  ret void
}

define void @cinnjax_release_blas() {
entry:
  %holders = call i32 @lock_and_count(i32 -1)
  %is.last = icmp eq i32 %holders, 0
  br i1 %is.last, label %check, label %done
check:
  ; A number that the user has set since then stays.
  %now = call i32 @get_threads()
  %is.lowered = icmp eq i32 %now, 1
  br i1 %is.lowered, label %restore, label %done
restore:
  %threads = load i32, ptr @threads
  call void @set_threads(i32 %threads)
  br label %done
done:
  store atomic i32 0, ptr @is.locked release, align 4
  ret void
}
"""


def source() -> str:
    """The module that defines `EXPORTS`. Any other BLAS is left as it is."""
    return (
        _SOURCE if imports() else "".join(f"define void @{name}() {{\n  ret void\n}}\n" for name in EXPORTS)
    )


def imports() -> dict[str, int]:
    return dict(zip(("get_threads", "set_threads"), libraries.openblas_threads(), strict=False))
