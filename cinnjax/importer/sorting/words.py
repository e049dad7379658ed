"""Sorts through the library, which knows only integers and is not stable.

A key with its position packed below it is a *word* that ties with no other, so any sort of words is stable.
Keys that are too long for one word are cut into *digits*, of which the later ones only break ties.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from cinnjax.importer.builder import Builder, Indices, Tensor
from cinnjax.importer.externs import extern
from cinnjax.importer.sorting.keys import Keys, infinity
from cinnjax.importer.updates import update
from cinnjax.importer.views import concatenate
from cinnjax.ir.dtypes import BOOL, I32, I64, SIGNED, UNSIGNED, DType
from cinnjax.ir.expr import Expr, bitcast, convert, select
from cinnjax.ir.graph import coordinates
from cinnjax.ir.index import clamp, from_integer, ravel
from cinnjax.ir.routines import Address, Argument, Array, Intent, Pool, Routine
from cinnjax.policy import sorting as policy
from cinnjax.policy.sorting import Method, Problem

# With this bit above all its others, a word is a normal float64 of the same order. Those sort faster where
# vectors have no minimum of 64-bit integers.
_NORMAL_BIT = 61


def fetched(x: Tensor, at: Sequence[Expr], position: Expr) -> Expr:
    """The element of the row of `at` whose position an array gives."""
    return x[(*at[:-1], clamp(from_integer(position), 0, x.shape[-1] - 1))]


def order(b: Builder, keys: Sequence[Tensor], problem: Problem, method: Method) -> Tensor:
    """The position of the element of each rank."""
    bounds = itertools.accumulate(problem.digits, operator.sub, initial=sum(problem.key_bits))
    first, *others = (range(low, high) for high, low in itertools.pairwise(bounds))
    bits, rows, length = problem.position_bits, keys[0].shape[:-1], problem.length
    words = _sorted(b, packed(b, keys, first, bits), problem, method, 32 < len(first) + bits <= _NORMAL_BIT)
    if others:
        digits = [packed(b, keys, digit, bits, is_wide=True).reshape((*rows, 1, length)) for digit in others]
        row, further = Array(Intent.INOUT, I64, (length,)), Array(Intent.IN, I64, (len(others), length))
        arguments = Address("numpy_sort_int64"), row, length, further, len(others), bits
        routine = Routine("cinnjax_refine", arguments, policy.refining_instructions(problem))
        (words,) = extern(b, routine, rows, words, concatenate(b, digits, len(rows)))
    return positions(b, words, bits)


def permuted(b: Builder, x: Tensor, positions: Tensor) -> Tensor:
    return b.compute(positions.shape, lambda at: fetched(x, at, positions[at]))


def packed(
    b: Builder, keys: Sequence[Tensor], digit: range, position_bits: int, is_wide: bool = False
) -> Tensor:
    """Words of these bits of the keys, which count from the last key's lowest."""
    bits = len(digit) + position_bits
    dtype = UNSIGNED[64 if is_wide or bits > 32 else 32]

    def word(at: Indices) -> Expr:
        total, low = convert(at[-1], dtype), 0
        for key in reversed(keys):
            start, stop = max(digit.start, low), min(digit.stop, low + key.dtype.bits)
            if start < stop:
                field = _flipped(key[at], UNSIGNED)
                field = convert(field >> start - low if start > low else field, dtype)
                field = field & (1 << stop - start) - 1 if stop < low + key.dtype.bits else field
                total |= field << start - digit.start + position_bits
            low += key.dtype.bits
        if 32 < bits <= _NORMAL_BIT:
            total |= 1 << _NORMAL_BIT
        return _flipped(total, SIGNED) if bits == dtype.bits else bitcast(total, SIGNED[dtype.bits])

    return b.compute(keys[0].shape, word)


def positions(b: Builder, words: Tensor, position_bits: int) -> Tensor:
    return b.map(lambda word: convert(word, I32) & (1 << position_bits) - 1, words)


def _flipped(x: Expr, types: dict[int, DType]) -> Expr:
    """An integer of the same size and order, of one of these `types`."""
    if x.dtype is BOOL or x.dtype is types[x.dtype.bits]:
        return x
    return bitcast(x, types[x.dtype.bits]) ^ 1 << x.dtype.bits - 1


def values(b: Builder, keys: Keys, x: Tensor, problem: Problem, method: Method) -> Tensor:
    """`x` in order, read back from its sorted keys."""
    (key,), inverse = keys.arrays, keys.inverse
    assert inverse
    dtype = I32 if key.dtype.bits <= 32 else I64
    if keys.tied:
        return _tied_values(b, keys, x, dtype, problem, method)
    if key.dtype.bits < dtype.bits:
        words = _sorted(b, b.map(lambda element: convert(element, dtype), key), problem, method)
        return b.map(lambda word: inverse(convert(word, key.dtype)), words)
    words = _sorted(b, b.map(lambda element: _flipped(element, SIGNED), key), problem, method)
    return b.map(lambda word: inverse(word if key.dtype is dtype else _flipped(word, UNSIGNED)), words)


def _tied_values(b: Builder, keys: Keys, x: Tensor, dtype: DType, problem: Problem, method: Method) -> Tensor:
    """Zeros and NaNs keep their order and their bits: their words are their positions, in two spare ranges.

    negative: key - length    zero: position - length    positive: key    NaN: infinity + 1 + position
    """
    (key,), inverse, length, nans = keys.arrays, keys.inverse, problem.length, infinity(x.dtype) + 1
    assert inverse

    def word(at: Indices) -> Expr:
        own, place = convert(key[at], dtype), convert(at[-1], dtype)
        return select(own > 0, select(own < nans, own, place + nans), select(own < 0, own, place) - length)

    words = _sorted(b, b.compute(x.shape, word), problem, method)
    plain = b.map(lambda word: inverse(convert(select(word < 0, word + length, word), key.dtype)), words)

    def is_tied(at: Indices) -> Expr:
        return ((words[at] >= -length) & (words[at] < 0)) | (words[at] >= nans)

    def original(at: Indices) -> Expr:
        return fetched(x, at, select(words[at] < 0, words[at] + length, words[at] - nans))

    if not policy.patches(problem):
        return b.compute(x.shape, lambda at: select(is_tied(at), original(at), plain[at]))
    at = coordinates(x.shape)
    return update(b, plain.buffer, x.shape, at, ravel(at, x.shape), original(at), guard=is_tied(at))


def _sorted(b: Builder, words: Tensor, problem: Problem, method: Method, as_floats: bool = False) -> Tensor:
    """After a selection, only the problem's windows are in order."""
    length, dtype = problem.length, words.dtype
    sort, row = (
        f"numpy_sort_{'float64' if as_floats else dtype.numpy.name}",
        Array(Intent.INOUT, dtype, (length,)),
    )
    cost = policy.instructions(problem, dtype.bits, method)
    if method is Method.SELECTION:
        windows = np.array([*problem.windows, (length, length)], np.int64)
        arguments: tuple[Argument, ...] = Address(sort), row, length, windows.tobytes(), len(windows)
        routine = Routine(f"cinnjax_select_{dtype}", arguments, cost)
    elif policy.is_threaded(problem):
        arguments = Pool(), Address(sort), row, Array(Intent.OUT, dtype, (length,)), length
        routine = Routine(f"cinnjax_sort_{dtype}", arguments, cost, is_threaded=True)
    else:
        routine = Routine(sort, (row, length, None), cost)
    return extern(b, routine, words.shape[:-1], words)[0]
