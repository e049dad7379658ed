"""Transposes an array of short rows once, before a serial loop whose lanes would do so on every trip."""

from __future__ import annotations

from collections.abc import Callable

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import terms
from cinnjax.ir.loops import Alloc, Body, For, Stmt, Store, nest, rewritten, with_bodies
from cinnjax.ir.rewrite import rewriter

# Columns start on a cache line, even with the narrowest of vectors.
_ALIGNMENT = 16


def pack_columns(stmt: Stmt, longest: Callable[[For], int]) -> Body:
    """for t: for i: S(x[3*i + k])    ->    for i: for k: y[k, i] = x[3*i + k];  for t: for i: S(y[k, i])

    `longest` gives the longest rows to transpose for an inner loop, or 0 to look further in.
    """
    copies: dict[tuple[Buffer, int], Buffer] = {}
    fixed = {*stmt.writes, *(buffer for call in stmt.invokes for buffer in call.accesses)}

    def turned(load: Expr, lane: Expr, most: int) -> Expr:
        stride = terms(load.args[0])[0].get(lane, 0)
        column = load.args[0] - lane * stride
        has_short_rows = 1 < stride <= most and stride * lane.extent == load.buffer.size
        stays_in_row = column.low >= 0 and column.high < stride and lane not in column.axes
        if not has_short_rows or not stays_in_row or load.buffer in fixed:
            return load
        pitch = -(-lane.extent // _ALIGNMENT) * _ALIGNMENT
        copy = copies.setdefault((load.buffer, stride), Buffer(load.dtype, stride * pitch, "columns"))
        return copy[column * pitch + lane]

    def visit(body: Body) -> Body:
        return tuple(map(change, body))

    def change(inner: Stmt) -> Stmt:
        if isinstance(inner, For) and (most := longest(inner)):
            return rewritten([inner], rewriter(finish=lambda load: turned(load, inner.axis, most)))[0]
        return with_bodies(inner, visit)

    loop, before = with_bodies(stmt, visit), list[Stmt]()
    for (source, stride), copy in copies.items():
        row, column = axis(source.size // stride), axis(stride)
        move = Store(copy[column * (copy.size // stride) + row], source[row * stride + column])
        before += [Alloc(copy), *nest([row, column], (move,))]
    return (*before, loop) if copies else (stmt,)
