"""Runs a loop's iterations in lanes, a tile at a time."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import clamp
from cinnjax.ir.loops import Body, For, If, Kind, allocated
from cinnjax.schedule.privatise import privatise, shared_folds
from cinnjax.schedule.reshape import at

TILE = "tile"
"""The name of an axis that numbers the tiles of a lanes loop."""


class Tail(enum.Enum):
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


def can_overlap(loop: For) -> bool:
    """Whether to run an iteration twice, even on two threads at once, only stores the same values again."""
    outside = loop.writes.keys() - allocated(loop.body)
    return loop.kind is Kind.PARALLEL and outside.isdisjoint(loop.reads)


def in_lanes(loop: For, tiling: Tiling, finish: Callable[[For], Body]) -> Body:
    """`finish` gives the final body of the loop, whose folds by then have accumulators for each lane.

    for i in 10: s += x[i]    ->    for l in 4 lanes:
                                        p = 0
                                        for t in 2: p += x[4*t + l]
                                        if l < 2: p += x[8 + l]
                                        s += p
    """
    own = privatise(loop.body, [found for found in shared_folds(loop) if not found.scatters])
    loop = replace(loop, body=own.body)
    loop = replace(loop, body=finish(loop))
    if not loop.span and loop.axis.extent <= tiling.lanes:
        lane, body = loop.axis, loop.body
    else:
        lane = axis(tiling.lanes, "lane")
        body = _tiles(loop, lane, tiling.tail)
    return (For(lane, (*own.allocs, *own.start, *body, *own.merge), Kind.LANES, width=tiling.width),)


def _tiles(loop: For, lane: Expr, tail: Tail) -> Body:
    """What one lane runs of the loop. A span starts on a whole tile."""
    count, (start, stop) = lane.extent, loop.bounds
    whole, rest = divmod(loop.axis.extent, count)
    has_own_code = tail is Tail.OWN_CODE and not loop.span
    tile = axis(whole + (rest > 0 and not has_own_code), TILE)
    if not rest or has_own_code:
        body = at(loop, tile * count + lane)
    elif tail is Tail.OVERLAPS and can_overlap(loop):
        body = at(loop, clamp(tile * count, 0, loop.axis.extent - count) + lane)
    else:
        body = at(loop, tile * count + lane)
        body = (If(lane < clamp(stop - tile * count, 1, count), body),)
    span = (start // count, (stop + (count - 1)) // count) if loop.span else ()
    tiles = For(tile, body, Kind.SERIAL, span)
    return (tiles, If(lane < rest, at(loop, lane + whole * count))) if rest and has_own_code else (tiles,)


def waste(trips: int, lanes: int) -> float:
    """The work on whole tiles, over the work that is needed."""
    return math.ceil(trips / lanes) * lanes / trips
