"""Logarithms: x = (1 + f) 2**e with 1 + f near 1, so that log x = e ln 2 + log1p(f).

Zeros and negative numbers are common under a `where`, so nothing here branches. Special values enter
through e, which is ready long before the polynomial.
"""

from __future__ import annotations

import math

from cinnjax.codegen.elementary.exponential import LN2
from cinnjax.codegen.elementary.toolkit import FORMATS, bits, bits_of, equal, fitted, split
from cinnjax.ir.dtypes import F32
from cinnjax.ir.expr import Expr, bitcast, fma, select

ROOT_HALF = math.sqrt(0.5)


def _small_log1p(f: Expr) -> Expr:
    if f.dtype is F32:
        return fma(f * f, fitted("log", f), f)
    s = f / fma(f, 0.5, 1)  # log1p(f) = 2 atanh(s / 2), whose series has a third of the terms
    z = s * s
    return fma(s * z, fitted("log", z), s)


def _with_special_values(x: Expr, e: Expr) -> Expr:
    e = select(x < math.inf, e, x)
    return select(x < 0, math.nan, select(equal(x, 0), -math.inf, e))


def log(x: Expr, *, subnormals: bool = True) -> Expr:
    m, e = split(x, ROOT_HALF, subnormals=subnormals)
    return fma(_with_special_values(x, e), LN2, _small_log1p(m - 1))


def log_without_subnormals(x: Expr) -> Expr:
    return log(x, subnormals=False)


def log1p(x: Expr) -> Expr:
    """The rounded 1 + x only gives e. Then f = x 2**-e - (1 - 2**-e) loses nothing of x."""
    dtype, total = x.dtype, x + 1
    _, e = split(total, ROOT_HALF, subnormals=False)
    exponent = bits(total) - bits_of(ROOT_HALF, dtype) & -1 << FORMATS[dtype].fraction
    four_over_power = bitcast(bits_of(4, dtype) - exponent, dtype)  # 2**-e itself can underflow
    f = bitcast(bits(x) - exponent, dtype) - fma(four_over_power, -0.25, 1)
    # Written so that e = 0 adds -0, which keeps the sign of a zero.
    return fma(0 - _with_special_values(total, e), -LN2, _small_log1p(f))
