"""`sort` and `top_k`. Both order rows by integer keys, stably, and only as far as their results are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from cinnjax import libraries
from cinnjax.errors import Declined
from cinnjax.importer.builder import Builder, Tensor, imports
from cinnjax.importer.deferred import merged
from cinnjax.importer.reader import Op
from cinnjax.importer.scalars import as_function
from cinnjax.importer.sorting import keys as sort_keys
from cinnjax.importer.sorting import ranks
from cinnjax.importer.sorting.keys import Keys
from cinnjax.importer.sorting.methods import arranged
from cinnjax.importer.views import transpose
from cinnjax.ir.dtypes import I32
from cinnjax.ir.expr import convert
from cinnjax.ir.graph import Compute, coordinates, element_at
from cinnjax.ir.index import ravel
from cinnjax.policy.sorting import LONGEST_RANKED, Problem, Windows


@imports("sort")
def _sort(b: Builder, op: Op, *arrays: Tensor) -> Sequence[Tensor]:
    comparator, d = as_function(op.regions[0], "before"), op.integer("dimension") % len(op.shape)
    if op.shape[d] == 1:
        return arrays
    if (keys := sort_keys.of_comparator(b, comparator, arrays)) is None:
        if op.shape[d] > LONGEST_RANKED:
            raise Declined("a long sort with a comparator of its own is not supported")
        return ranks.moved(b, arrays, ranks.count(b, op.shape, d, ranks.keyed(b, comparator, arrays)), d)
    if _is_permutation(b, keys.arrays[0], d):  # as in `argsort(argsort(x))`: its elements are the ranks
        results = ranks.moved(b, arrays, keys.arrays[0], d)
    else:
        results = _deferred(b, keys, arrays, d, op.shape[d])
    pairs = zip(arrays, results, strict=True)
    b.permutations.update((y.buffer, y.shape, d) for x, y in pairs if _is_permutation(b, x, d))
    return results


@imports("chlo.top_k")
def _top_k(b: Builder, op: Op, x: Tensor) -> list[Tensor]:
    positions = b.compute(x.shape, lambda at: convert(at[-1], I32))
    return _deferred(b, sort_keys.descending(b, x), [x, positions], len(x.shape) - 1, op.shape[-1])


def _is_permutation(b: Builder, x: Tensor, d: int) -> bool:
    """Whether each row is known to hold all the numbers from 0 up to its length."""
    at, last = coordinates(x.shape), x.shape[d] - 1
    if not x.dtype.is_integer or x.dtype.limits[1] < last:
        return False
    element = x[at]
    if element.op == "load" and isinstance(view := b.makers.get(element.buffer), Compute):
        element = element_at(view, element.args[0])
    for along in at[d], last - at[d]:
        if element is convert(along, x.dtype):
            return True
        if element.op == "load" and element.args[0] is ravel((*at[:d], along, *at[d + 1 :]), x.shape):
            return (element.buffer, x.shape, d) in b.permutations
    return False


def _deferred(b: Builder, keys: Keys, arrays: Sequence[Tensor], d: int, count: int) -> list[Tensor]:
    """The first `count` elements of each array along `d`."""
    shape = (*arrays[0].shape[:d], count, *arrays[0].shape[d + 1 :])
    build = functools.partial(_built, b, keys, arrays, d, count)
    return b.defer([*keys.arrays, *arrays], [x.dtype for x in arrays], shape, d, build)


def _built(
    b: Builder, keys: Keys, arrays: Sequence[Tensor], d: int, count: int, read: Sequence[Windows]
) -> list[Tensor | None]:
    if not any(read):
        return [None] * len(arrays)
    shape, last = arrays[0].shape, len(arrays[0].shape) - 1
    there, back = (*range(d), *range(d + 1, last + 1), d), (*range(d), last, *range(d, last))
    problem = Problem(
        math.prod(shape) // shape[d],
        shape[d],
        tuple(x.dtype.bits for x in keys.arrays),
        merged([window for windows in read for window in windows]),
        b.is_cpu and libraries.has(*libraries.SORTS),
        not any(read[1:]) and keys.can_stand_alone(shape[d]),
    )
    turned = keys.mapped(lambda x: transpose(b, x, there))
    wanted = [transpose(b, x, there) for x, windows in zip(arrays, read, strict=True) if windows]
    heads = (b.view(x, (*x.shape[:-1], count), lambda at: at) for x in arranged(b, turned, wanted, problem))
    return [transpose(b, next(heads), back) if windows else None for windows in read]
