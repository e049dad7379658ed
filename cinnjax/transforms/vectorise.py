"""Runs a loop's iterations in lanes, a tile at a time."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dependence import are_sliced, escaping, is_idempotent
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import ZERO, clamp
from cinnjax.ir.loops import Binding, Body, Dependence, For, If, loops, statements
from cinnjax.transforms import require
from cinnjax.transforms.privatise import privatise, shared_folds
from cinnjax.transforms.split import at, piece


class Tail(enum.IntEnum):
    """What becomes of a short last tile."""

    OWN_CODE = enum.auto()
    MASKED = enum.auto()  # every tile runs under a mask
    OVERLAPS = enum.auto()  # it moves back until it is whole, and stores some values a second time


@dataclass(frozen=True, slots=True)
class Tiling:
    """Tiles of `lanes` iterations, in vectors of `width`."""

    lanes: int
    width: int
    tail: Tail

    def dependence(self, loop: For) -> Dependence:
        """That of the loop's tiles, which meet in their writes if they overlap."""
        overlaps = self.tail is Tail.OVERLAPS and loop.axis.extent % self.lanes
        return Dependence.ORDERED if overlaps else loop.dependence


def can_vectorise(loop: For) -> bool:
    if loop.invokes:
        return False
    if loop.dependence is Dependence.ORDERED and loop.binding is Binding.NONE:
        shared = [buffer for buffer in escaping(loop) if not are_sliced(loop, [buffer], loop.axis)]
        is_flat = all(inner.is_parallel for inner in loops(loop.body))
        return is_flat and all(_keeps_order(loop.body, buffer) for buffer in shared)
    return loop.is_reorderable and loop.trips > 1


def _keeps_order(body: Body, buffer: Buffer) -> bool:
    """Lanes write in their order only if no other statement or trip brings them back to the same elements."""
    writers = [stmt for stmt in statements(body) if any(target.buffer is buffer for target in stmt.targets)]
    around = [inner for inner in loops(body) if buffer in inner.writes]
    return len(writers) == 1 and all(are_sliced(inner, [buffer], inner.axis) for inner in around)


def vectorise(loop: For, tiling: Tiling, finish: Callable[[For], Body]) -> Body:
    """`finish` gives the final body of the loop, whose folds by then have accumulators for each lane.

    for i in 10: s += x[i]    ->    for l in 4 lanes:
                                        p = 0
                                        for t in 2: p += x[4*t + l]
                                        if l < 2: p += x[8 + l]
                                        s += p
    """
    require(can_vectorise(loop), "run this loop in lanes")
    require(loop.bounds[0] % tiling.lanes is ZERO, "start a loop inside a tile")
    require(tiling.tail is not Tail.OVERLAPS or is_idempotent(loop), "run an iteration of this loop twice")
    own = privatise(loop.body, [found for found in shared_folds(loop) if not found.scatters])
    loop = replace(loop, body=own.body)
    loop = replace(loop, body=finish(loop))
    if not loop.span and loop.axis.extent <= tiling.lanes:
        lane, body = loop.axis, loop.body
    else:
        lane = axis(tiling.lanes, "lane")
        body = _tiles(loop, lane, tiling.tail)
    body = (*own.allocs, *own.start, *body, *own.merge)
    return (For(lane, body, tiling.dependence(loop), binding=Binding.LANES, width=tiling.width),)


def _tiles(loop: For, lane: Expr, tail: Tail) -> Body:
    """What one lane runs of the loop."""
    count, (start, stop) = lane.extent, loop.bounds
    whole, rest = divmod(loop.axis.extent, count)
    has_own_code = tail is Tail.OWN_CODE and not loop.span
    tile = axis(whole + (rest > 0 and not has_own_code), "tile")
    if not rest or has_own_code:
        body = at(loop, tile * count + lane)
    elif tail is Tail.OVERLAPS and whole and is_idempotent(loop):
        body = at(loop, clamp(tile * count, 0, loop.axis.extent - count) + lane)
    else:
        body = at(loop, tile * count + lane)
        body = (If(lane < clamp(stop - tile * count, 1, count), body),)
    span = (start // count, (stop + (count - 1)) // count) if loop.span else ()
    tiles = For(tile, body, Dependence.SERIAL, span, Binding.TILES)
    return (tiles, If(lane < rest, at(loop, lane + whole * count))) if rest and has_own_code else (tiles,)


def peel_tail(loop: For, tiling: Tiling | None) -> tuple[For, Body]:
    """The loop without its short last tile, if that is to have its own code; and that tile.

    for i in 10: S(i)    ->    for i in 8: S(i);  for i in 2: S(8 + i)
    """
    rest = loop.axis.extent % tiling.lanes if tiling and tiling.tail is Tail.OWN_CODE and not loop.span else 0
    if rest in (0, loop.axis.extent):
        return loop, ()
    (main,) = piece(loop, 0, loop.axis.extent - rest)
    assert isinstance(main, For)
    return main, piece(loop, loop.axis.extent - rest, loop.axis.extent)
