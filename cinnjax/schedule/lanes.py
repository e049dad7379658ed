"""Runs a loop's iterations in lanes, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cinnjax.ir.expr import axis
from cinnjax.ir.loops import Body, For, If, Kind
from cinnjax.schedule.privatise import privatise, shared_folds
from cinnjax.schedule.reshape import at


@dataclass(frozen=True, slots=True)
class Tiling:
    """Tiles of `lanes` iterations, in vectors of `width`.

    A short last tile gets code of its own if `own_tail`, and else every tile runs under a mask.
    """

    lanes: int
    width: int
    own_tail: bool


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
        masked = bool(rest) and (bool(loop.span) or not tiling.own_tail)
        tile = axis(whole + masked, "tile")
        main = at(loop, tile * count + lane)
        if masked:
            main = (If(lane < stop - tile * count, main),)
        span = (start // count, (stop + (count - 1)) // count) if loop.span else ()
        body = (For(tile, main, Kind.SERIAL, span),)
        if rest and not masked:
            body += (If(lane < rest, at(loop, lane + whole * count)),)
    return (For(lane, (*own.allocs, *own.start, *body, *own.merge), Kind.LANES, width=tiling.width),)


def waste(trips: int, lanes: int) -> float:
    """The work on whole tiles, over the work that is needed."""
    return math.ceil(trips / lanes) * lanes / trips
