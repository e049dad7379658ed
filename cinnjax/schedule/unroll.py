"""Writes out short loops, where that lets the buffers that they index live in registers or saves their upkeep."""

from __future__ import annotations

import math
from collections.abc import Collection

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Body, For, Kind, Stmt, allocated, statements, with_bodies
from cinnjax.schedule import reshape
from cinnjax.schedule.cost import size

_MOST_TRIPS, _FEW_TRIPS = 16, 4

# The instructions that a loop may grow to, and the most elements that could stay in registers.
_FOR_UPKEEP, _FOR_REGISTERS, _FOR_FEW_TRIPS = 64, 400, 640
_FEW_ELEMENTS = 64


def unroll(body: Body, outer: Collection[Buffer] = ()) -> Body:
    """`outer` are the temporaries that were allocated before `body`."""
    return _unroll(
        body, 1, {buffer for buffer in (*outer, *allocated(body)) if 1 < buffer.size <= _FEW_ELEMENTS}
    )


def _unroll(body: Body, vectors: int, small: Collection[Buffer]) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        is_lanes = isinstance(stmt, For) and stmt.kind is Kind.LANES
        inside = math.ceil(stmt.axis.extent / stmt.width) if is_lanes and isinstance(stmt, For) else vectors
        stmt = with_bodies(stmt, lambda inner: _unroll(inner, inside, small))  # noqa: B023
        if isinstance(stmt, For) and stmt.kind <= Kind.SERIAL and not stmt.span and stmt.trips <= _MOST_TRIPS:
            if stmt.trips == 1 or stmt.trips * vectors * size(stmt.body) <= _budget(stmt, small):
                result += reshape.unroll(stmt)
                continue
        result.append(stmt)
    return tuple(result)


def _budget(loop: For, small: Collection[Buffer]) -> int:
    offsets = [offset for buffer, found in loop.accesses.items() if buffer in small for offset in found]
    parts = [
        node
        for stmt in statements(loop.body)
        for node in stmt.nodes
        if node.op in ("clamp", "mod", "floordiv")
    ]
    is_innermost = all(s.kind is Kind.LANES for s in statements(loop.body) if isinstance(s, For))
    # Pieces and rolls fold away too, once the axis is a constant.
    parts = parts if loop.axis.attr != "tile" else []
    if is_innermost and any(loop.axis in x.axes for x in (*offsets, *[p for p in parts if len(p.axes) == 1])):
        return _FOR_FEW_TRIPS if loop.trips <= _FEW_TRIPS and loop.axis.attr != "tile" else _FOR_REGISTERS
    return _FOR_UPKEEP if is_innermost else 0
