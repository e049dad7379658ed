"""Steps that change the shape of loops and keep the order of their iterations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from cinnjax.ir.dtypes import INDEX
from cinnjax.ir.expr import Expr, axis, const
from cinnjax.ir.index import ZERO, clamp, terms
from cinnjax.ir.loops import Body, For, Stmt, rewritten, statements
from cinnjax.ir.rewrite import substitute

# A point that other axes move across more than this share of a loop is no place to cut it.
_WIDEST_EDGE = 1 / 4


def at(loop: For, value: Expr) -> Body:
    """The loop's body for one value of its axis."""
    return rewritten(loop.body, substitute({loop.axis: value}))


def piece(loop: For, start: int, stop: int) -> Body:
    """The iterations from `start` to `stop`, over a new axis whose tighter bounds may simplify the body."""
    if stop - start <= 1:
        return at(loop, const(start)) if stop > start else ()
    new = axis(stop - start, loop.axis.attr)
    return (replace(loop, axis=new, body=at(loop, new + start)),)


def pieces(loop: For, cuts: Sequence[int]) -> Body:
    return tuple(s for span in itertools.pairwise([0, *cuts, loop.axis.extent]) for s in piece(loop, *span))


def unroll(loop: For) -> Body:
    """for i in 2: S(i)    ->    S(0); S(1)"""
    return pieces(loop, range(1, loop.axis.extent))


def blocks(loop: For, size: int) -> tuple[For, For]:
    """An outer loop with no body yet, and the loop over one block, which keeps the axis and the body.

    for i in 10: S(i)    ->    for b in 3: for i in range(4*b, 4*b + min(10 - 4*b, 4)): S(i)
    """
    start, stop = loop.bounds
    block = axis(math.ceil(loop.trips / size), "block")
    first, count = start + block * size, (stop - start + (size - 1)) // size
    outer = For(block, (), loop.kind, () if count.op == "const" else (ZERO, count))
    length = const(size) if (stop - start) % size is ZERO else clamp(stop - first, 1, size)
    return outer, replace(loop, span=(first, first + length))


def only_loop(body: Body) -> For | None:
    return body[0] if len(body) == 1 and isinstance(body[0], For) else None


def collapse(outer: For, inner: For) -> For:
    """for i in 2: for j in 3: S(i, j)    ->    for k in 6: S(k // 3, k % 3)"""
    both, count = axis(outer.axis.extent * inner.axis.extent), inner.axis.extent
    body = rewritten(inner.body, substitute({outer.axis: both // count, inner.axis: both % count}))
    return For(both, body, inner.kind)


def coalesce(stmt: Stmt) -> Body:
    """Collapses two loops if that costs no division: all that they index is laid out as they run."""
    if not isinstance(stmt, For) or not (inner := only_loop(stmt.body)) or inner.kind is not stmt.kind:
        return (stmt,)
    pair = stmt.axis, inner.axis
    for part in statements(inner.body):
        if any(operand in pair for operand in part.operands):
            return (stmt,)
        for node in part.nodes:
            if node.op == "linear":
                weights = terms(node)[0]
                if weights.get(stmt.axis, 0) != weights.get(inner.axis, 0) * inner.axis.extent:
                    return (stmt,)
            elif any(arg in pair for arg in node.args):
                return (stmt,)
    return (collapse(stmt, inner),)


def breakpoints(loop: For) -> list[int]:
    """The values of the axis at which a pad, a concatenation or a roll changes its source.

    Where other axes take part, the points enclose the range in which they make no difference.
    """
    found = set()
    for stmt in statements(loop.body):
        for node in stmt.nodes:
            if loop.axis not in node.axes:
                continue
            if node.op == "clamp":
                index, edges = node.args[0], [node.attr[0], node.attr[1] + 1]
            elif node.op == "mod" and node.args[0].high < 2 * node.attr:
                index, edges = node.args[0], [node.attr]
            elif node.op in ("lt", "le") and node.args[0].dtype is INDEX:
                index, edges = node.args[0] - node.args[1], [int(node.op == "le")]
            else:
                continue
            if not (weight := terms(index)[0].get(loop.axis, 0)):
                continue
            rest = index - loop.axis * weight
            if rest.high - rest.low <= _WIDEST_EDGE * loop.axis.extent * abs(weight):
                for edge, other in itertools.product(edges, (rest.low, rest.high)):
                    found.add(-((other - edge) // weight) if weight > 0 else (other - edge) // -weight + 1)
    return sorted(point for point in found if 0 < point < loop.axis.extent)
