"""Dot instructions: each lane of a vector adds several narrow products, of items packed in 32-bit words."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from cinnjax.ir.combiners import Combiner, function, simple
from cinnjax.ir.dtypes import BF16, F32, I8, I16, I32, U8, U32, UNSIGNED, DType
from cinnjax.ir.expr import Expr, bitcast, build, convert, fma


def is_exact_in(value: Expr, narrow: DType) -> bool:
    """Whether `value` was widened from a type all of whose values `narrow` has."""
    if value.op != "convert":
        return False
    source = value.args[0].dtype
    if source.is_float or narrow.is_float:
        return source is narrow or (narrow.is_float and source.bits <= 8)
    return narrow.limits[0] <= source.limits[0] and source.limits[1] <= narrow.limits[1]


@dataclass(frozen=True, slots=True)
class Dot:
    """The operation `op` adds, to a `total`, products of items of the types `left` and `right`."""

    op: str
    total: DType
    left: DType
    right: DType

    @property
    def items(self) -> int:
        return U32.bits // self.right.bits

    def takes(self, left: Expr, right: Expr) -> bool:
        fits = is_exact_in(left, self.left) or self.is_biased(left)
        return left.dtype is self.total and fits and is_exact_in(right, self.right)

    def is_biased(self, left: Expr) -> bool:
        """A signed byte is given as `BIAS` more, and that times each right item must be taken off again."""
        return self.left is U8 and not is_exact_in(left, U8) and is_exact_in(left, I8)

    def word(self, items: Sequence[Expr]) -> Expr:
        """The first item goes into the low bits."""
        bits = self.right.bits
        narrow = [bitcast(x, U32) >> bits if x.dtype is F32 else convert(x, UNSIGNED[bits]) for x in items]
        return functools.reduce(operator.or_, (convert(x, U32) << n * bits for n, x in enumerate(narrow)))

    def combiner(self, is_instruction: bool) -> Combiner:
        """Its values are two words. Plain arithmetic can stand in for the instruction."""

        def step(total: Expr, left: Expr, right: Expr) -> list[Expr]:
            if is_instruction:
                return [build(self.op, self.total, (total, left, right))]
            for n in reversed(range(self.items)):
                a, b = self._item(left, n, self.left), self._item(right, n, self.right)
                total = fma(a, b, total) if self.total.is_float else total + a * b
            return [total]

        add = simple("add", self.total)
        return Combiner(self.op, function(self.op, (self.total, U32, U32), step), add.merge, add.identity)

    def _item(self, word: Expr, n: int, dtype: DType) -> Expr:
        bits = convert(word >> n * dtype.bits, UNSIGNED[dtype.bits])
        return convert(bitcast(bits, dtype), self.total)


BYTES = Dot("dot_i8", I32, U8, I8)
HALVES = Dot("dot_i16", I32, I16, I16)
BFLOATS = Dot("dot_bf16", F32, BF16, BF16)

DOTS = (BYTES, HALVES, BFLOATS)
"""The quickest first."""

BIAS = 128
