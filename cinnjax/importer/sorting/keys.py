"""Turns what a sort compares into integers that rise in the same order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cinnjax.importer.builder import Builder, Tensor
from cinnjax.importer.scalars import total_order, widen
from cinnjax.ir.dtypes import SIGNED, DType
from cinnjax.ir.expr import Expr, Function, apply, bitcast, const, select, walk
from cinnjax.ir.rewrite import rewriter


@dataclass(frozen=True, slots=True)
class Keys:
    """Integers or booleans, the most significant first.

    `inverse` gives the first sorted array's element back from a lone key. That fails for the zeros and NaNs
    of floats whose type is `tied`, as each of the two kinds has only one key.
    """

    arrays: Sequence[Tensor]
    inverse: Callable[[Expr], Expr] | None = None
    tied: DType | None = None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Keys:
        return replace(self, arrays=[*map(change, self.arrays)])

    def can_stand_alone(self, length: int) -> bool:
        """Whether a word can say what each element was. Those that tie need a spare key for each position."""
        has_room = not self.tied or infinity(self.tied) + length < 1 << max(self.tied.bits, 32) - 1
        return self.inverse is not None and has_room


def infinity(dtype: DType) -> int:
    """Its key."""
    return const(math.inf, dtype).literal


def descending(b: Builder, x: Tensor) -> Keys:
    """The order of `top_k`, in which all floats differ."""
    return Keys([b.map(lambda element: ~total_order(element), x)], lambda key: _number(~key, x.dtype))


def of_comparator(b: Builder, comparator: Function, arrays: Sequence[Tensor]) -> Keys | None:
    """None unless it is `f(a) < f(b) or (f(a) == f(b) and ...)`, as all that JAX writes are.

    Its parameters are each array's element of the first side and of the second, by turns.
    """
    firsts, seconds = comparator.params[::2], comparator.params[1::2]
    mirrored = rewriter(done=dict(zip(firsts, seconds, strict=True)))
    (rest,), found = comparator.results, list[Expr]()
    while True:
        less, tie = rest.args if rest.op == "or" else (rest, None)
        if less.op != "lt" or less.args[0].dtype.is_float or mirrored(less.args[0]) is not less.args[1]:
            return None
        if not set(seconds).isdisjoint(walk(less.args[:1])):
            return None
        found.append(less.args[0])
        if tie is None:
            break
        if tie.op != "and" or tie.args[0] is not apply("eq", *less.args):
            return None
        rest = tie.args[1]

    def key(part: Expr, *elements: Expr) -> Expr:
        return rewriter(done=dict(zip(firsts, elements, strict=True)))(part)

    keys, first = [b.map(functools.partial(key, part), *arrays) for part in found], firsts[0]
    if found != [_canonical(first)]:
        return Keys(keys)
    return Keys(keys, lambda key: _number(key, first.dtype), first.dtype if first.dtype.is_float else None)


def _canonical(x: Expr) -> Expr:
    """JAX's key: both zeros are equal, and all NaNs are equal and last."""
    if not x.dtype.is_float:
        return x
    is_nan, is_zero = apply("ne", widen(x), widen(x)), apply("eq", widen(x), 0)
    return total_order(select(is_nan, math.nan, select(is_zero, 0, x)))


def _number(key: Expr, dtype: DType) -> Expr:
    """Undoes `total_order`, which is its own inverse on the bits."""
    if not dtype.is_float:
        return key
    assert key.dtype is SIGNED[dtype.bits]
    return bitcast(total_order(bitcast(key, dtype)), dtype)
