"""Writes out short loops, to save their upkeep or to let the buffers that they index live in registers."""

from __future__ import annotations

import functools
from collections.abc import Collection

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Body, For, Kind, Stmt, allocated, loops, statements, with_bodies
from cinnjax.schedule import reshape
from cinnjax.schedule.cost import size
from cinnjax.schedule.lanes import TILE

_MOST_TRIPS, _FEW_TRIPS = 16, 4

# The instructions that a loop may grow to, and the most elements that could stay in registers.
_FOR_UPKEEP, _FOR_REGISTERS, _FOR_FEW_TRIPS = 64, 400, 640
_FEW_ELEMENTS = 64


def unroll(body: Body, outer: Collection[Buffer] = ()) -> Body:
    """`outer` are the temporaries that were allocated before `body`."""
    used = [buffer for stmt in body for buffer in stmt.accesses if buffer in outer]
    small = {buffer for buffer in (*used, *allocated(body)) if 1 < buffer.size <= _FEW_ELEMENTS}
    return _unroll(body, 1, small)


def _unroll(body: Body, vectors: int, small: Collection[Buffer]) -> Body:
    """Each statement of `body` becomes code for so many `vectors`."""
    result: list[Stmt] = []
    for stmt in body:
        inside = stmt.vectors if isinstance(stmt, For) and stmt.kind is Kind.LANES else vectors
        stmt = with_bodies(stmt, functools.partial(_unroll, vectors=inside, small=small))
        result += reshape.unroll(stmt) if isinstance(stmt, For) and _pays(stmt, vectors, small) else [stmt]
    return tuple(result)


def _pays(loop: For, vectors: int, small: Collection[Buffer]) -> bool:
    if loop.kind > Kind.SERIAL or loop.span or loop.trips > _MOST_TRIPS:
        return False
    return loop.trips == 1 or loop.trips * vectors * size(loop.body) <= _budget(loop, small)


def _budget(loop: For, small: Collection[Buffer]) -> int:
    """The instructions that the loop may grow to."""
    if any(inner.kind is not Kind.LANES for inner in loops(loop.body)):
        return 0
    # What becomes constant with the axis: places in small buffers, and the choices of pieces and rolls.
    folding = [offset for buffer, offsets in loop.accesses.items() if buffer in small for offset in offsets]
    is_tiles = loop.axis.attr == TILE
    if not is_tiles:
        nodes = (node for stmt in statements(loop.body) for node in stmt.nodes)
        folding += [node for node in nodes if node.op in ("clamp", "mod", "floordiv") and len(node.axes) == 1]
    if not any(loop.axis in index.axes for index in folding):
        return _FOR_UPKEEP
    return _FOR_FEW_TRIPS if loop.trips <= _FEW_TRIPS and not is_tiles else _FOR_REGISTERS
