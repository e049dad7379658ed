"""Orders rows, which lie along the last axis, by the method that the policy picks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cinnjax.errors import Declined
from cinnjax.importer.builder import Builder, Indices, Tensor
from cinnjax.importer.maps import cast
from cinnjax.importer.reductions import reduce
from cinnjax.importer.sorting import ranks, words
from cinnjax.importer.sorting.keys import Keys
from cinnjax.importer.updates import place
from cinnjax.importer.views import reverse
from cinnjax.ir import combiners
from cinnjax.ir.dtypes import BOOL, I32
from cinnjax.ir.expr import Expr, const, convert, select
from cinnjax.ir.graph import coordinates
from cinnjax.ir.index import ZERO, clamp, from_integer
from cinnjax.policy import sorting as policy
from cinnjax.policy.sorting import Method, Problem


def arranged(b: Builder, keys: Keys, arrays: Sequence[Tensor], problem: Problem) -> list[Tensor]:
    """The arrays in the keys' stable order. Outside the problem's windows, they may hold anything."""
    shape, last = arrays[0].shape, len(arrays[0].shape) - 1
    match method := policy.method(b.chooser, problem):
        case None:
            raise Declined(f"a sort along {problem.length} elements needs NumPy's, on a CPU")
        case Method.RANKS:
            counts = ranks.count(b, shape, last, ranks.lexicographic(keys.arrays))
            return [
                _padded(b, x, problem) for x in ranks.moved(b, arrays, counts, last, problem.windows[-1][1])
            ]
        case Method.PASSES | Method.GROUPS:
            positions = _from_an_end(b, keys.arrays, problem, method)
        case _ if problem.is_bare:
            return [words.values(b, keys, arrays[0], problem, method)]
        case _:
            positions = words.order(b, keys.arrays, problem, method)
    return [_taken(b, x, positions) for x in arrays]


def _counting(b: Builder, like: Tensor) -> Tensor:
    return b.compute(like.shape, lambda at: convert(at[-1], I32))


def _taken(b: Builder, x: Tensor, positions: Tensor) -> Tensor:
    at = coordinates(x.shape)
    return (
        cast(b, positions, x.dtype) if x[at] is convert(at[-1], x.dtype) else words.permuted(b, x, positions)
    )


def _padded(b: Builder, head: Tensor, problem: Problem) -> Tensor:
    shape = (*head.shape[:-1], problem.length)
    return b.view(head, shape, lambda at: (*at[:-1], clamp(at[-1], 0, head.shape[-1] - 1)))


def _from_an_end(b: Builder, keys: Sequence[Tensor], problem: Problem, method: Method) -> Tensor:
    """The positions. The last in stable order are the first of the reversed row, in the opposite order."""
    find, along = _in_passes if method is Method.PASSES else _in_groups, (len(keys[0].shape) - 1,)
    if problem.head == problem.windows[-1][1]:
        return _padded(b, find(b, keys, problem), problem)
    opposite = [reverse(b, b.map(lambda element: ~element, key), along) for key in keys]
    found = b.map(lambda position: problem.length - 1 - position, find(b, opposite, problem))
    return reverse(b, _padded(b, found, problem), along)


def _in_passes(b: Builder, keys: Sequence[Tensor], problem: Problem) -> Tensor:
    """Each pass finds the least word that is greater than the last one."""
    packed = words.packed(b, keys, range(problem.digits[0]), problem.position_bits)
    rows, least = packed.shape[:-1], combiners.simple("min", packed.dtype)

    def candidate(limit: Tensor | None, at: Indices, taps: Indices) -> list[Expr]:
        word = packed[at + taps]
        return [select(word > limit[at], word, least.identity[0]) if limit else word]

    best = found = None
    for n in range(problem.head):
        (best,) = reduce(b, rows, [problem.length], functools.partial(candidate, best), least.identity, least)
        position = words.positions(b, best, problem.position_bits).reshape((*rows, 1))
        found = place(b, found, (*rows, problem.head), position, [*[ZERO] * len(rows), const(n)])
    assert found
    return found


def _in_groups(b: Builder, keys: Sequence[Tensor], problem: Problem) -> Tensor:
    """Takes the groups of neighbours whose least keys come first, in the row's order, and looks only there.

    The last group is filled up with the greatest key, which loses every tie by its position.
    """
    (key,) = keys
    size, rows, head = policy.group_size(problem), key.shape[:-1], (*key.shape[:-1], problem.head)
    choice, order, final = problem.in_groups(size)
    least, last = combiners.simple("and" if key.dtype is BOOL else "min", key.dtype), problem.length - 1

    def member(at: Indices, group: Expr, within: Expr) -> Expr:
        position = group * size + within
        return select(position <= last, key[(*at[:-1], clamp(position, 0, last))], least.identity[0])

    def first(found: Tensor, part: Problem) -> Tensor:
        return b.view(arranged(b, Keys([found]), [_counting(b, found)], part)[0], head, lambda at: at)

    def group(at: Indices, number: Expr) -> Expr:
        return clamp(from_integer(chosen[(*at[:-1], number)]), 0, choice.length - 1)

    def position(at: Indices) -> Expr:
        local = clamp(from_integer(best[at]), 0, final.length - 1)
        return convert(group(at, local // size) * size + local % size, I32)

    item = lambda at, taps: [member(at, at[-1], taps[0])]
    (minima,) = reduce(b, (*rows, choice.length), [size], item, least.identity, least)
    unordered = first(minima, choice)
    (chosen,) = arranged(b, Keys([unordered], lambda number: number), [unordered], order)
    candidates = b.compute((*head, size), lambda at: member(at[:-1], group(at[:-1], at[-2]), at[-1]))
    best = first(candidates.reshape((*rows, final.length)), final)
    return b.compute(head, position)
