"""Complex arithmetic on pairs of real expressions. Infinities, NaNs and zeros give what they do under XLA."""

from __future__ import annotations

import math
from collections.abc import Callable

from cinnjax.ir.expr import Expr, apply, fma, select

Pair = tuple[Expr, Expr]
Formula = Callable[..., tuple[Expr, ...]]
"""Takes the real and imaginary part of each operand, and returns those of the result, or a real result."""

FORMULAS: dict[str, Formula] = {
    "complex": lambda x, y: (x, y),
    "chlo.conj": lambda x, y: (x, -y),
    "real": lambda x, y: (x,),
    "imag": lambda x, y: (y,),
    "multiply": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
}


def _formula(name: str) -> Callable[[Formula], Formula]:
    return lambda formula: FORMULAS.setdefault(name, formula)


def _equal(x: Expr, y: Expr | float) -> Expr:
    return apply("eq", x, y)


def equal(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    return _equal(a, c) & _equal(b, d)


def _polar(x: Expr, y: Expr) -> tuple[Expr, Expr, Expr]:
    """The larger and the smaller size of the two, and the square of their ratio, which cannot overflow."""
    large, small = apply("max", abs(x), abs(y)), apply("min", abs(x), abs(y))
    ratio = select(_equal(large, small), 1, small / large)
    return large, small, ratio * ratio


@_formula("chlo.square")
def _square(x: Expr, y: Expr) -> Pair:
    cancels = (abs(x) < math.inf) & _equal(abs(x), abs(y))
    return select(cancels, 0, (x - y) * (x + y)), 2 * (x * y)


@_formula("abs")
def _abs(x: Expr, y: Expr) -> tuple[Expr]:
    large, _, square = _polar(x, y)
    return (large * apply("sqrt", 1 + square),)


@_formula("divide")
def _divide(a: Expr, b: Expr, c: Expr, d: Expr) -> Pair:
    """Smith's method. Where it gives two NaNs, the C standard's rules recover an infinity or a zero."""
    is_steep = abs(c) < abs(d)
    large, small = select(is_steep, d, c), select(is_steep, c, d)
    first, second = select(is_steep, b, a), select(is_steep, a, b)
    ratio = small / large
    scale = large + small * ratio
    x = (first + second * ratio) / scale
    y = select(is_steep, first * ratio - second, second - first * ratio) / scale

    def finite(x: Expr, y: Expr) -> Expr:
        return (abs(x) < math.inf) & (abs(y) < math.inf)

    def infinite(x: Expr, y: Expr) -> Expr:
        return _equal(abs(x), math.inf) | _equal(abs(y), math.inf)

    def limit(x: Expr) -> Expr:
        return select(_equal(abs(x), math.inf), apply("copysign", 1, x), apply("copysign", 0, x))

    by_zero = _equal(c, 0) & _equal(d, 0) & (_equal(a, a) | _equal(b, b))
    grows, vanishes = infinite(a, b) & finite(c, d), finite(a, b) & infinite(c, d)
    p, q = (select(grows, limit(part), part) for part in (a, b))
    r, s = (select(grows, part, limit(part)) for part in (c, d))
    is_lost = ~_equal(x, x) & ~_equal(y, y)

    def recovered(usual: Expr, numerator: Expr, direction: Expr) -> Expr:
        limiting = select(grows, math.inf * direction, select(vanishes, 0 * direction, usual))
        return select(is_lost, select(by_zero, apply("copysign", math.inf, c) * numerator, limiting), usual)

    return recovered(x, a, p * r + q * s), recovered(y, b, q * r - p * s)


@_formula("exponential")
def _exp(x: Expr, y: Expr) -> Pair:
    """A size that would overflow is applied as two factors, since a part of the result may still fit."""
    is_large = x > (88 if x.dtype.bits == 32 else 709)
    factor = apply("exp", select(is_large, x * 0.5, x))
    other = select(is_large, factor, 1)
    real, imag = (factor * apply(name, y) * other for name in ("cos", "sin"))
    has_no_angle = _equal(abs(x), math.inf) & ~(abs(y) < math.inf)
    is_real = _equal(y, 0) | (has_no_angle & (x < 0))
    return select(has_no_angle, factor, real), select(is_real, 0, imag)


@_formula("log")
def _log(x: Expr, y: Expr) -> Pair:
    large, small, square = _polar(x, y)
    near_one = (large > 0.5) & (large < 1.5)  # where the two logarithms would cancel
    rest = 0.5 * apply("log1p", select(near_one, fma(small, small, fma(large, large, -1)), square))
    return rest + select(near_one, 0, apply("log", large)), apply("atan2", y, x)


@_formula("log2")
def _log2(x: Expr, y: Expr) -> tuple[Expr, ...]:
    return tuple(part * math.log2(math.e) for part in _log(x, y))


@_formula("power")
def _power(a: Expr, b: Expr, c: Expr, d: Expr) -> Pair:
    """In polar form. Anything to the power of 0 is 1, as is any power of 1."""
    (size,), angle = _abs(a, b), apply("atan2", b, a)
    scale, turn = apply("pow", size, c) * apply("exp", -d * angle), c * angle + d * apply("log", size)
    is_one = (_equal(c, 0) & _equal(d, 0)) | (_equal(a, 1) & _equal(b, 0))
    is_infinite = _equal(a, math.inf) & _equal(b, 0) & _equal(d, 0)
    vanishes = (_equal(size, 0) & _equal(d, 0) & (c > 0)) | (is_infinite & (c < 0))
    grows = is_infinite & (c > 0)
    real = select(is_one, 1, select(vanishes, 0, select(grows, math.inf, scale * apply("cos", turn))))
    return real, select(is_one | vanishes | grows, 0, scale * apply("sin", turn))


@_formula("sqrt")
def _sqrt(x: Expr, y: Expr) -> Pair:
    large, _, square = _polar(x, y)
    share = select(_equal(abs(x), large), 1, abs(x) / large)
    major = apply("sqrt", large) * apply("sqrt", (share + apply("sqrt", 1 + square)) * 0.5)
    minor = select(_equal(abs(y), math.inf) | _equal(major, 0), major, abs(y) / (2 * major))
    height = select(x < 0, major, minor)
    return select(x < 0, minor, major), select(y < 0, -height, height)
