"""Sees a sum of products as a matrix product, whichever operation it came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cinnjax.ir.buffers import loads
from cinnjax.ir.expr import Expr
from cinnjax.ir.index import step, terms, volume
from cinnjax.ir.loops import Fold


def is_contiguous(load: Expr, along: Expr) -> bool:
    return load.op == "load" and along in load.axes and along not in (load.args[0] - along).axes


def stride_along(load: Expr, along: Expr) -> int:
    """How far a load moves with each value of an axis. It is 0 unless that is always as far, and forwards."""
    stride = terms(load.args[0])[0].get(along, 0)
    return stride if stride > 0 and along not in (load.args[0] - along * stride).axes else 0


def largest_load(operand: Expr) -> Expr:
    """The one that reads the most memory, such as that of the weights rather than of their scales."""
    return max(loads([operand]), key=lambda load: min(load.buffer.size, volume(load.axes)))


@dataclass(frozen=True, slots=True)
class Contraction:
    """`left` ignores the `columns`, `right` ignores the `rows`, and the sum ignores the `contracted` axes.

    The last of the columns is the sum's innermost axis. Each kind of axis goes from the outside in.
    """

    fold: Fold
    left: Expr
    right: Expr
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    contracted: tuple[Expr, ...]
    columns: tuple[Expr, ...]

    @staticmethod
    def of(fold: Fold, axes: Iterable[Expr]) -> Contraction | None:
        offset, axes = fold.accumulators[0].args[0], list(axes)
        kept = sorted([a for a in axes if a in offset.axes], key=lambda a: -step(offset, a))
        if fold.combiner.name != "add" or len(fold.values) != 2 or not kept:
            return None
        left, right = sorted(fold.values, key=lambda operand: kept[-1] in operand.axes)
        if kept[-1] in left.axes or kept[-1] not in right.axes or left is right:
            return None
        rows = tuple(a for a in kept if a not in right.axes)
        columns = tuple(a for a in kept if a in right.axes and a not in left.axes)
        batch = tuple(a for a in kept if a in right.axes and a in left.axes)
        return Contraction(fold, left, right, batch, rows, tuple(a for a in axes if a not in kept), columns)

    @property
    def axes(self) -> set[Expr]:
        return {*self.batch, *self.rows, *self.contracted, *self.columns}

    @property
    def can_be_tiled(self) -> bool:
        return bool(self.contracted) and all(loads([x]) for x in (self.left, self.right))
