"""The one dependence analysis: whether different iterations of a loop can meet in a buffer.

They cannot if the loop's axis picks a *slice* of it: the axis is `offset // stride % extent` in every access,
for one stride. The normal form of indices makes that a question about the bounds of a few terms.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr
from cinnjax.ir.index import terms
from cinnjax.ir.loops import For, Stmt, allocated


def slice_stride(offset: Expr, axis: Expr) -> int | None:
    """The stride of the slices that the values of `axis` have to themselves, whatever the other atoms are."""
    if axis not in offset.axes:
        return None
    weights, constant = terms(offset)
    stride = weights.pop(axis, 0)
    if stride <= 0:
        return None
    # Whole multiples of the axis's range do not count. All the other terms must stay within one slice.
    span, low, high = stride * axis.extent, constant, constant
    for atom, weight in weights.items():
        if weight % span:
            low += weight * (atom.low if weight > 0 else atom.high)
            high += weight * (atom.high if weight > 0 else atom.low)
    return stride if low % span + high - low < stride else None


def common_stride(offsets: Iterable[Expr], axis: Expr) -> int | None:
    """The `slice_stride`, if it is the same in all the offsets."""
    found = {slice_stride(offset, axis) for offset in offsets}
    return found.pop() if len(found) == 1 else None


def within_slice(offset: Expr, stride: int, extent: int) -> Expr:
    """The offset in a buffer that holds one slice."""
    return offset // (stride * extent) * stride + offset % stride


def escaping(stmt: Stmt) -> set[Buffer]:
    """The buffers that a statement writes and does not allocate."""
    return stmt.writes.keys() - allocated([stmt])


def are_sliced(stmt: Stmt, buffers: Iterable[Buffer], axis: Expr) -> bool:
    """Whether different values of `axis` never meet in these buffers, anywhere in `stmt`."""
    return all(common_stride(stmt.accesses[buffer], axis) for buffer in buffers if buffer in stmt.accesses)


def are_separable(loop: For, parts: Sequence[Stmt]) -> bool:
    """Whether `loop` does the same as one loop after another for the `parts` that its body is made of.

    So it does if each iteration has its own slice of whatever is written and that several parts use.
    """
    users = Counter(buffer for part in parts for buffer in part.accesses)
    return are_sliced(loop, [buffer for buffer in loop.writes if users[buffer] > 1], loop.axis)


def is_idempotent(loop: For) -> bool:
    """Whether to run an iteration twice, even on two threads at once, only stores the same values again."""
    return loop.is_parallel and escaping(loop).isdisjoint(loop.reads)


def are_disjoint_runs(start: Expr, length: int) -> bool:
    """Whether the runs of `length` elements from different values of `start` never overlap."""
    for weight, atom in sorted(((abs(w), a) for a, w in terms(start)[0].items()), key=lambda pair: pair[0]):
        if weight < length or atom.op != "axis":
            return False
        length += weight * atom.high
    return True
