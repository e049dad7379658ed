"""Transposes an array of short rows once, before a serial loop whose lanes would do so on every trip."""

from __future__ import annotations

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import terms
from cinnjax.ir.loops import Alloc, Body, For, Kind, Stmt, Store, While, nest, rewritten, with_bodies
from cinnjax.ir.rewrite import rewriter
from cinnjax.schedule.cost import Planner

# Each column becomes a stream of its own, and the copy must be repaid.
_MOST_COLUMNS, _FEWEST_TRIPS = 32, 4

# Columns start on a cache line, even with the narrowest of vectors.
_ALIGNMENT = 16


def by_columns(stmt: Stmt, planner: Planner) -> Body:
    """for t: for i: S(x[3*i + k])    ->    for i: for k: y[k, i] = x[3*i + k];  for t: for i: S(y[k, i])"""
    is_serial = isinstance(stmt, For) and stmt.kind is Kind.SERIAL and stmt.trips >= _FEWEST_TRIPS
    if not is_serial and not isinstance(stmt, While):
        return (stmt,)
    copies: dict[tuple[Buffer, int], Buffer] = {}

    def turned(load: Expr, lane: Expr) -> Expr:
        stride = terms(load.args[0])[0].get(lane, 0)
        column = load.args[0] - lane * stride
        has_short_rows = 1 < stride <= _MOST_COLUMNS and stride * lane.extent == load.attr.size
        stays_in_row = column.low >= 0 and column.high < stride and lane not in column.axes
        if not has_short_rows or not stays_in_row or load.attr in stmt.writes:
            return load
        pitch = -(-lane.extent // _ALIGNMENT) * _ALIGNMENT
        copy = copies.setdefault((load.attr, stride), Buffer(load.dtype, stride * pitch, "columns"))
        return copy[column * pitch + lane]

    def visit(body: Body) -> Body:
        return tuple(map(change, body))

    def change(inner: Stmt) -> Stmt:
        if isinstance(inner, For) and inner.trips > _MOST_COLUMNS and planner.plan(inner).width > 1:
            return rewritten([inner], rewriter(finish=lambda load: turned(load, inner.axis)))[0]
        return with_bodies(inner, visit)

    loop, before = with_bodies(stmt, visit), list[Stmt]()
    for (source, stride), copy in copies.items():
        row, column = axis(source.size // stride), axis(stride)
        move = Store(copy[column * (copy.size // stride) + row], source[row * stride + column])
        before += [Alloc(copy), *nest([row, column], (move,))]
    return (*before, loop) if copies else (stmt,)
