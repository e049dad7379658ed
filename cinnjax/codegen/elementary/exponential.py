"""The exponentials, and the functions built on them.

All write their argument as n ln 2 + r with |r| <= ln 2 / 2. Clamping it so that 2**n ends at 0 or infinity
takes care of underflow, overflow and the infinities, without a branch or a select.
"""

from __future__ import annotations

import math

from cinnjax.codegen.elementary.toolkit import (
    FORMATS,
    clamp,
    coefficients,
    copysign,
    fitted,
    polynomial,
    power_of_two,
)
from cinnjax.ir.dtypes import F32
from cinnjax.ir.expr import Expr, apply, fma, select

LN2 = math.log(2)


def _steps(x: Expr, step: float) -> tuple[Expr, Expr]:
    """The integer n nearest to x / step, and 2**n."""
    magic = FORMATS[x.dtype].biased_magic
    shifted = fma(x, 1 / step, magic)
    return shifted - magic, power_of_two(shifted)


def _reduce(x: Expr, sign: int = 1) -> tuple[Expr, Expr]:
    """r and 2**n with x = sign * n ln 2 + r, for any x."""
    bias = FORMATS[x.dtype].bias
    x = clamp(x, *sorted([-sign * bias * LN2, sign * (bias + 1.25) * LN2]))
    n, power = _steps(x, sign * LN2)
    high, low = coefficients("ln2", x.dtype)
    return fma(n, -sign * low, fma(n, -sign * high, x)), power


def _finite(power: Expr) -> Expr:
    """The first power of two that overflows has finite multiples, and the greatest float is as good as it."""
    return apply("min", power, FORMATS[power.dtype].greatest)


def _small_expm1(r: Expr) -> Expr:
    return fma(r * r, fitted("expm1", r), r)


def exp(x: Expr) -> Expr:
    r, power = _reduce(x)
    return polynomial(r, (1, *coefficients("exp", x.dtype))) * _finite(power)


def exp2(x: Expr) -> Expr:
    form = FORMATS[x.dtype]
    x = select(x >= form.bias + 1, form.bias + 1.25, apply("max", x, -form.bias))
    shifted = x + form.biased_magic
    r = x - (shifted - form.biased_magic)
    return polynomial(r, (1, *coefficients("exp2", x.dtype))) * _finite(power_of_two(shifted))


def expm1(x: Expr) -> Expr:
    r, power = _reduce(x)
    power = _finite(power)
    return copysign(fma(power, _small_expm1(r), power - 1), x)


def logistic(x: Expr) -> Expr:
    """exp(-r) is (c - r) / (c + r) for c = r coth(r / 2): a short series, and the division is due anyway."""
    r, power = _reduce(x, -1)
    z = r * r
    c = fma(z, fitted("coth", z), 2)
    return (c + r) / fma(power, c - r, c + r)


def tanh(x: Expr) -> Expr:
    """expm1(2a) / (expm1(2a) + 2), where expm1(2r) is 2r / w for w = r coth r - r."""
    a = apply("min", abs(x), 10 if x.dtype is F32 else 20)
    n, power = _steps(a, LN2 / 2)
    r = fma(n, -LN2 / 2, a)  # the rounding of ln 2 grows with n, but its effect fades much faster
    z = r * r
    terms = [term * 2 * 4**i for i, term in enumerate(coefficients("coth", x.dtype))]
    w = fma(z, polynomial(z, terms), 1 - r)
    numerator = fma(w, fma(power, 0.5, -0.5), power * r)
    return copysign(numerator / (numerator + w), x)


def erf(x: Expr) -> Expr:
    """-expm1(-y), where y = -log(erfc(a)) is smooth and needs less accuracy the larger it gets."""
    a = apply("min", abs(x), 4 if x.dtype is F32 else 6)
    first, *rest = coefficients("erf", x.dtype)
    y = fma(a, fma(a, polynomial(a, rest), first), a)
    n, power = _steps(y, -LN2)
    return copysign(fma(power, _small_expm1(fma(n, -LN2, -y)), power - 1), x)


def erfc(x: Expr) -> Expr:
    """exp(-a**2) (1 + p) / (1 + 2a), where p is small and smooth in a / (a + k)."""
    a = apply("min", abs(x), math.sqrt(FORMATS[x.dtype].bias * LN2))
    n, power = _steps(a * a, -LN2)
    high, low = coefficients("ln2", x.dtype)
    e = _small_expm1(fma(n, -low, fma(-a, a, n * -high)))  # the square must not be rounded
    q = a / (a + (2 if x.dtype is F32 else 4))
    p = q * fitted("erfc", fma(q, 2, -1))  # centred, since powers of q itself would cancel
    tail = (fma(e, p, e) + p + 1) / fma(a, 2, 1) * power
    return select(x < 0, 2 - tail, tail)
