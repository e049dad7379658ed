"""Packs a product's operands a part at a time, and asks for the next part while the last is in use.

A panel is small, dense and of the sum's type, whatever the operand's order, stride and type are. So a large
operand is never copied whole, and it may be any expression, such as narrow weights times their scales.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.contractions import is_contiguous, largest_load, stride_along
from cinnjax.ir.cpu import Prefetch
from cinnjax.ir.dots import BIAS, Dot
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import flatten, volume
from cinnjax.ir.loops import Alloc, Binding, Body, Dependence, For, Store, nest
from cinnjax.ir.rewrite import rewriter, substitute

LINE_BYTES = 64


@dataclass(frozen=True, slots=True)
class Packer:
    """A panel's `depth` is the operand's. With a `dot`, the last axis of it counts words instead of items."""

    depth: tuple[Expr, ...]
    items: Expr
    dot: Dot | None

    @staticmethod
    def of(contracted: Sequence[Expr], dot: Dot | None) -> Packer:
        *outer, items = contracted
        return Packer((*outer, axis(items.extent // dot.items) if dot else items), items, dot)

    def right(self, operand: Expr, lanes: Expr) -> tuple[Body, Expr]:
        """Code that fills a panel in the loop over `lanes`, and the load that then stands for the operand.

        Each lane's private buffer is a column of the panel. What lies along the depth is transposed first.
        """
        k, (*outer, last) = self.items, self.depth
        turned = [x for x in loads([operand]) if is_contiguous(x, k) and stride_along(x, lanes)]
        tiles = {x: Buffer(x.dtype, k.extent, "tile") for x in turned}
        fill: Body = tuple(map(Alloc, tiles.values()))
        fill += tuple(For(k, (Store(tile[k], x),), binding=Binding.TRANSPOSE) for x, tile in tiles.items())
        value = self._packed(rewriter(done={x: tile[k] for x, tile in tiles.items()})(operand))
        if turned == [operand] and not outer:
            return fill, value
        element = Buffer(value.dtype, volume(self.depth), "panel")[flatten(self.depth)]
        fill += (For(last, (Store(element, value),), Dependence.SERIAL),)
        return (Alloc(element.buffer), *nest(outer, fill, Dependence.SERIAL)), element

    def left(self, operand: Expr, rows: Sequence[Expr]) -> tuple[Body, Expr]:
        """Loops that fill a panel in the operand's own order, and the load that then stands for it.

        Its pitch is an odd number of cache lines, so that its rows do not meet in the cache's sets.
        """
        is_turned = stride_along(largest_load(operand), rows[-1]) == 1
        outer, inner = (self.depth, rows) if is_turned else (rows, self.depth)
        value = self._packed(operand + BIAS if self.dot and self.dot.is_biased(operand) else operand)
        line = LINE_BYTES // value.dtype.bytes
        pitch = volume(inner) if volume(inner) < line else (math.ceil(volume(inner) / line) | 1) * line
        element = Buffer(value.dtype, volume(outer) * pitch, "panel")[flatten(outer) * pitch + flatten(inner)]
        fresh = {a: axis(a.extent) for a in (*outer, *inner)}
        store = Store(*map(substitute(fresh), (element, value)))
        return (Alloc(element.buffer), *nest(fresh.values(), (store,))), element

    def _packed(self, value: Expr) -> Expr:
        if not self.dot:
            return value
        places = [self.depth[-1] * self.dot.items + n for n in range(self.dot.items)]
        return self.dot.word([substitute({self.items: place})(value) for place in places])


@dataclass(frozen=True, slots=True)
class Region:
    """So many `runs` of `length` elements, `stride` apart, that begin `ahead` of the element `start`."""

    start: Expr
    ahead: Expr
    runs: int
    length: int
    stride: int

    def prefetch(self, turn: Expr) -> For:
        """One of equal shares of its cache lines. All at once would stall, like the loads that they spare."""
        line = LINE_BYTES // self.start.dtype.bytes
        per_run = math.ceil(self.length / line)
        each = axis(math.ceil(self.runs * per_run / (turn.high + 1)), "line")
        number = turn * each.extent + each
        ahead = self.ahead + number // per_run * self.stride + number % per_run * line
        return For(each, (Prefetch(self.start, ahead),), Dependence.SERIAL)
