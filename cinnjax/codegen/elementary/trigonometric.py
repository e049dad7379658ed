"""The circular functions and their inverses.

sin, cos and tan write their argument as n pi/2 + r with |r| near pi/4 at most. Those of one argument share
that reduction, and sin and cos share their polynomials too.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from cinnjax.codegen.elementary.coefficients import TWO_OVER_PI
from cinnjax.codegen.elementary.toolkit import (
    FORMATS,
    bits,
    coefficients,
    copysign,
    equal,
    fitted,
    polynomial,
    sqrt,
    unless,
)
from cinnjax.ir.dtypes import F32, F64, I64, U64, UNSIGNED
from cinnjax.ir.expr import Expr, apply, bitcast, const, convert, fma, select

# Up to here, three floats are enough of pi/2, and r stays in the range that the polynomials were fitted on.
_HUGE = {F32: 2.0**20, F64: 2.0**42}


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """r, and an integer whose two low bits are those of n."""
    magic = FORMATS[x.dtype].magic
    shifted = fma(x, 2 / math.pi, magic)
    n, r = shifted - magic, x
    for part in coefficients("half_pi", x.dtype):  # all positive, so that -0 stays -0
        r = fma(n, -part, r)
    return r, bits(shifted)


def _reduce_huge(x: Expr) -> tuple[Expr, Expr]:
    """The same by Payne and Hanek's method: the significand times those bits of 2/pi that matter modulo 4."""
    wide = bits(convert(abs(x), F64))
    significand = wide & (1 << 52) - 1 | 1 << 52
    zeros = 64  # put before the bits of 2/pi, so that the window never starts to their left
    start = (wide >> 52) - (1023 + 52 + 2 - zeros)
    words = [const(word, U64) for word in (0, *TWO_OVER_PI)]
    for level in reversed(range(((FORMATS[x.dtype].bias - 54 + zeros) // 64).bit_length())):
        stays, step = equal(start & 64 << level, 0), 1 << level
        moved = [select(stays, here, there) for here, there in zip(words, words[step:], strict=False)]
        words = moved + words[len(moved) :]
    first, second, third = (words[i] << (start & 63) | words[i + 1] >> 64 - (start & 63) for i in range(3))

    # x / (2 pi) modulo 1, in 128 bits. No float64 is within 2**-62 of a multiple of pi/2, so they suffice.
    middle = significand * second
    low = middle + _high_product(significand, third)
    high = significand * first + _high_product(significand, second) + convert(low < middle, U64)
    n = high + (1 << 61) >> 62

    # What is left of a quadrant, as three exact floats.
    top = convert(bitcast(high << 2, I64) >> 22, F64) * 2.0**-42
    rest = convert((high & (1 << 20) - 1) << 22 | low >> 42, F64) * 2.0**-84
    head = top + rest
    tail = fma(convert(low & (1 << 42) - 1, F64), 2.0**-126, top - head + rest)
    half_pi, correction, _ = coefficients("half_pi", F64)
    r = convert(fma(head, half_pi, fma(head, correction, tail * half_pi)), x.dtype)
    r = select(x < 0, -r, r) + (x - x)  # NaN for an infinity
    return r, convert(select(x < 0, -n, n), UNSIGNED[x.dtype.bits])


def _high_product(a: Expr, b: Expr) -> Expr:
    """The upper half of the 128-bit product."""
    mask = (1 << 32) - 1
    cross = (a >> 32) * (b & mask) + ((a & mask) * (b & mask) >> 32)
    other = (a & mask) * (b >> 32) + (cross & mask)
    return (a >> 32) * (b >> 32) + (cross >> 32) + (other >> 32)


def _sine_and_cosine(r: Expr) -> tuple[Expr, Expr]:
    z = r * r
    return r * fma(z, fitted("sin", z), 1), fma(z, fitted("cos", z), 1)


def _negate_in_lower_half(value: Expr, n: Expr) -> Expr:
    width = n.dtype.bits
    return bitcast(bits(value) ^ n << width - 2 & 1 << width - 1, value.dtype)


def _sin(r: Expr, n: Expr) -> Expr:
    sine, cosine = _sine_and_cosine(r)
    return _negate_in_lower_half(select(equal(n & 1, 0), sine, cosine), n)


def _cos(r: Expr, n: Expr) -> Expr:
    sine, cosine = _sine_and_cosine(r)
    return _negate_in_lower_half(select(equal(n & 1, 0), cosine, sine), n + 1)


def _tan(r: Expr, n: Expr) -> Expr:
    z, even = r * r, equal(n & 1, 0)
    r_cot_r = fma(z, fitted("cot", z), 1)
    return select(even, r, r_cot_r) / select(even, r_cot_r, -r)


def _periodic(name: str, finish: Callable[[Expr, Expr], Expr]) -> Callable[[Expr], Expr]:
    def huge(x: Expr) -> Expr:
        return finish(*_reduce_huge(x))

    huge.__name__ = f"huge_{name}"
    return lambda x: unless(abs(x) > _HUGE[x.dtype], finish(*_reduce(x)), huge, x)


sin, cos, tan = _periodic("sin", _sin), _periodic("cos", _cos), _periodic("tan", _tan)


def _folded_asin(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| > 1/2. With it asin |x| if not, and acos |x| / 2 = asin sqrt((1 - |x|) / 2) if so."""
    a = abs(x)
    steep, half_gap = a > 0.5, fma(a, -0.5, 0.5)
    z, s = select(steep, half_gap, a * a), select(steep, sqrt(half_gap), a)
    return steep, fma(s * z, fitted("asin", z), s)


def asin(x: Expr) -> Expr:
    steep, angle = _folded_asin(x)
    return copysign(select(steep, fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Expr) -> Expr:
    steep, angle = _folded_asin(x)
    angle = copysign(angle, x)
    start = select(x < 0, math.pi, const(0, x.dtype))
    return select(steep, fma(angle, 2, start), math.pi / 2 - angle)


def atan2(y: Expr, x: Expr) -> Expr:
    steep = abs(y) > abs(x)
    small, large = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    # Two zeros count as flat, and two infinities as a diagonal.
    q = select(equal(small, large), convert(large > 0, x.dtype), small / large)
    z = q * q
    first, second, *rest = coefficients("atan", x.dtype)
    angle = fma(q * z, polynomial(z, [first, second, polynomial(z, rest)]), q)
    angle = select(steep, math.pi / 2 - angle, angle)
    leftward = apply("le", 1 << x.dtype.bits - 1, bits(x))
    return copysign(select(leftward, math.pi - angle, angle), y)
