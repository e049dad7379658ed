"""Computes a value again where it is used, if keeping it would cost a GPU a launch or a trip to memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.costs import weight
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.loops import Alloc, Body, For, Stmt, Store, bottom_up, rewritten, with_bodies
from cinnjax.ir.rewrite import rewriter, substitute

# The most instructions for a scalar that every thread then computes once, and for an element of a long row.
_SCALAR_COST, _ELEMENT_COST = 200, 40

# A longer row fits neither a block's registers nor its shared memory.
_LONG_ROW_BYTES = 64 << 10


def without_scalars(body: Body, outside: Collection[Buffer]) -> Body:
    """t = f(x[0]); for i: y[i] = g(t)    ->    for i: y[i] = g(f(x[0]))"""
    writers, values = _writers(body), dict[Expr, Expr]()
    resolve, result = rewriter(finish=lambda load: values.get(load, load)), list[Stmt]()
    for n, stmt in enumerate(body):
        if isinstance(stmt, Store) and stmt.target.attr.size == 1 and stmt.target.attr not in outside:
            value = resolve(stmt.value)
            if writers[stmt.target.attr] == [n] and _stays(value, n, writers, _SCALAR_COST):
                values[stmt.target] = value
                continue
        result += rewritten([stmt], resolve) if values else [stmt]
    return tuple(result)


def without_long_rows(stmt: Stmt) -> Body:
    """for i: (t[i] = f(i); ...); for j: g(t[j])    ->    for i: ...; for j: g(f(j))"""
    return (with_bodies(stmt, _without_long_rows),)


def _without_long_rows(body: Body) -> Body:
    for row in [s.buffer for s in body if isinstance(s, Alloc) and s.buffer.bytes > _LONG_ROW_BYTES]:
        writers = _writers(body)
        if len(writers[row]) != 1 or not isinstance(loop := body[writers[row][0]], For):
            continue
        store, *others = [s for s in loop.body if row in s.writes]
        if others or not isinstance(store, Store) or store.target is not row[loop.axis]:
            continue
        if _stays(store.value, writers[row][0], writers, _ELEMENT_COST):
            body = _inlined(body, store, loop.axis)
    return body


def _inlined(body: Body, store: Store, axis: Expr) -> Body:
    row = store.target.attr
    rest = bottom_up(body, lambda s: [] if s is store or (isinstance(s, Alloc) and s.buffer is row) else [s])
    return rewritten(
        rest, rewriter(finish=lambda x: substitute({axis: x.args[0]})(store.value) if x.attr is row else x)
    )


def _writers(body: Body) -> dict[Buffer, list[int]]:
    found = defaultdict(list)
    for n, stmt in enumerate(body):
        for buffer in stmt.writes:
            found[buffer].append(n)
    return found


def _stays(value: Expr, position: int, writers: dict[Buffer, list[int]], most: int) -> bool:
    """Whether `value` is cheap, and would be the same anywhere from `position` on."""
    settled = all(n < position for load in loads([value]) for n in writers[load.attr])
    return settled and sum(map(weight, walk([value]))) <= most
