"""Sorting along a short axis: each element counts those that go before it, and moves to that rank.

That is quadratic work, but has no branch and runs in full vectors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cinnjax.importer.builder import Builder, Indices, Tensor
from cinnjax.importer.reductions import reduce
from cinnjax.importer.updates import update
from cinnjax.ir import combiners
from cinnjax.ir.dtypes import I32
from cinnjax.ir.expr import Expr, Function, apply, const, convert, select, walk
from cinnjax.ir.graph import coordinates
from cinnjax.ir.index import Shape, clamp, from_integer, ravel
from cinnjax.ir.rewrite import rewriter

Before = Callable[[Sequence[Expr], Sequence[Expr]], Expr]


def count(b: Builder, shape: Shape, d: int, before: Before) -> Tensor:
    """Each element's rank along `d` in stable order."""

    def precedes(at: Indices, other: Indices) -> list[Expr]:
        there = (*at[:d], other[0], *at[d + 1 :])
        return [convert(select(other[0] < at[d], ~before(at, there), before(there, at)), I32)]

    return reduce(b, shape, [shape[d]], precedes, [const(0, I32)], combiners.simple("add", I32))[0]


def moved(b: Builder, arrays: Sequence[Tensor], ranks: Tensor, d: int, kept: int = 0) -> list[Tensor]:
    """The arrays with each element at its rank. With `kept`, only so many of the first."""
    whole, at = ranks.shape, coordinates(ranks.shape)
    shape, rank = (*whole[:d], kept or whole[d], *whole[d + 1 :]), from_integer(ranks[at])
    offset = ravel((*at[:d], clamp(rank, 0, shape[d] - 1), *at[d + 1 :]), shape)
    guard = (rank if shape != whole else const(0)) < shape[d]
    # A comparator that is not a strict order may leave ranks unused, so the result starts as zeros.
    return [
        update(b, b.full(shape, 0, x.dtype).buffer, shape, at, offset, x[at], [at[d]], guard) for x in arrays
    ]


def lexicographic(keys: Sequence[Tensor]) -> Before:
    def before(one: Sequence[Expr], other: Sequence[Expr]) -> Expr:
        result = keys[-1][one] < keys[-1][other]
        for key in reversed(keys[:-1]):
            result = (key[one] < key[other]) | (apply("eq", key[one], key[other]) & result)
        return result

    return before


def keyed(b: Builder, comparator: Function, arrays: Sequence[Tensor]) -> Before:
    """What the comparator computes from one side alone becomes an array, and is not done for each pair.

    Its parameters are each array's element of the first side and of the second, by turns.
    """
    sides: dict[Expr, set[int]] = {}
    for node in walk(comparator.results):
        sides[node] = (
            {node.position % 2} if node.op == "param" else {s for arg in node.args for s in sides[arg]}
        )
    compared = [arg for node, used in sides.items() if len(used) == 2 for arg in node.args]

    def key(part: Expr, *elements: Expr) -> Expr:
        return rewriter(done={param: elements[param.position // 2] for param in comparator.params})(part)

    one_sided = [part for part in (*compared, *comparator.results) if len(sides[part]) == 1]
    keys = {part: b.map(functools.partial(key, part), *arrays) for part in one_sided}

    def before(*both: Sequence[Expr]) -> Expr:
        elements = {part: x[both[min(sides[part])]] for part, x in keys.items()}
        return rewriter(done=elements)(comparator.results[0])

    return before
