"""The exact remainder of floats, C's `fmod`, without a loop."""

from __future__ import annotations

import math

from cinnjax.codegen.elementary.toolkit import FORMATS, copysign, equal, scale, split, unless
from cinnjax.ir.dtypes import F64, U64
from cinnjax.ir.expr import Expr, apply, bitcast, convert, fma, select

_DIRECT_BITS = 5  # of a power of two's exponent, that give a number too small to need reducing


def remainder(x: Expr, y: Expr) -> Expr:
    """A rounded quotient that fits the significand is right or one too large, and `fma` leaves no error."""
    form, a, b = FORMATS[x.dtype], abs(x), abs(y)
    quotient = apply("trunc", a / b)
    r = fma(-quotient, b, a)
    # With a smaller divisor, a negative r could be flushed to zero.
    ordinary = (b >= form.least_normal * 2.0**form.fraction) & (b < math.inf)
    usual = copysign(select(r < 0, r + b, r), x)
    return unless(~ordinary | (quotient >= 2.0**form.fraction), usual, _long_remainder, x, y)


def _long_remainder(x: Expr, y: Expr) -> Expr:
    """With integers A and B for the significands: A 2**d modulo B, by squaring and doubling."""
    form, a, b = FORMATS[x.dtype], convert(abs(x), F64), convert(abs(y), F64)
    (a_fraction, a_exponent), (b_fraction, b_exponent) = split(a, 1), split(b, 1)
    modulus = b_fraction * 2.0**52
    inverse = 1 / modulus

    def centred(value: Expr) -> Expr:
        return fma(apply("round_even", value * inverse), -modulus, value)

    def times(u: Expr, v: Expr) -> Expr:
        product = u * v
        return centred(product) + fma(u, v, -product)

    distance = convert(a_exponent - b_exponent, U64)
    steps = (2 * form.bias + form.fraction).bit_length() - _DIRECT_BITS
    residue = bitcast((distance >> steps) + 1023 << 52, F64)
    for step in reversed(range(steps)):
        square = times(residue, residue)
        residue = centred(select(equal(distance & 1 << step, 0), square, square + square))
    r = centred(times(residue, centred(a_fraction * 2.0**52)))
    r = convert(scale(select(r < 0, r + modulus, r), b_exponent - 52), x.dtype)
    return select(a < b, x, select((a < math.inf) & (b > 0), copysign(r, x), math.nan))
