"""Runs a loop's iterations in lanes, a tile at a time."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cinnjax.ir.expr import axis
from cinnjax.ir.index import clamp
from cinnjax.ir.loops import Body, For, If, Kind, allocated
from cinnjax.schedule.privatise import privatise, shared_folds
from cinnjax.schedule.reshape import at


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
    count, (start, stop) = tiling.lanes, loop.bounds
    if not loop.span and loop.axis.extent <= count:
        lane, body = loop.axis, loop.body
    else:
        lane, (whole, rest) = axis(count, "lane"), divmod(loop.axis.extent, count)
        overlaps = bool(rest) and tiling.tail is Tail.OVERLAPS and can_overlap(loop)
        masked = bool(rest) and not overlaps and (bool(loop.span) or tiling.tail is not Tail.OWN_CODE)
        tile = axis(whole + (masked or overlaps), "tile")
        main = at(
            loop, (clamp(tile * count, 0, loop.axis.extent - count) if overlaps else tile * count) + lane
        )
        if masked:
            main = (If(lane < clamp(stop - tile * count, 1, count), main),)
        span = (start // count, (stop + (count - 1)) // count) if loop.span else ()
        body = (For(tile, main, Kind.SERIAL, span),)
        if rest and not masked and not overlaps:
            body += (If(lane < rest, at(loop, lane + whole * count)),)
    return (For(lane, (*own.allocs, *own.start, *body, *own.merge), Kind.LANES, width=tiling.width),)


def waste(trips: int, lanes: int) -> float:
    """The work on whole tiles, over the work that is needed."""
    return math.ceil(trips / lanes) * lanes / trips
