"""Element-wise operations, in every dtype that has them."""

import functools

import jax.numpy as jnp
import jax.scipy.special as jsp
import numpy as np
import scipy.special
from jax import lax

from tests.ops.case import case, within
from tests.support import SPECIAL, all_pairs, assert_same, bf16, f32, f64, whole_numbers

FLOATS = tuple(map(np.dtype, (np.float16, bf16, f32, f64)))
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
BOOL = np.dtype(bool)
DTYPES = (BOOL, *INTEGERS, *FLOATS)

_ANY = lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min
_NUMBERS = lax.add, lax.sub, lax.mul, lax.div, lax.rem
_BITS = lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor
_SHIFTS = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic

# Ours, with the function of NumPy or SciPy that judges it in float64.
_ELEMENTARY = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.log: np.log,
    lax.log1p: np.log1p,
    lax.sin: np.sin,
    lax.cos: np.cos,
    lax.tan: np.tan,
    lax.tanh: np.tanh,
    lax.erf: scipy.special.erf,
    lax.cbrt: np.cbrt,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
}
# What JAX expands itself, with a range on which it is well conditioned.
_EXPANDED = {
    lax.logistic: (-9, 9),
    lax.exp2: (-9, 9),
    lax.asin: (-0.9, 0.9),
    lax.acos: (-0.9, 0.9),
    lax.atan: (-9, 9),
    lax.sinh: (-9, 9),
    lax.cosh: (-9, 9),
    lax.asinh: (-9, 9),
    lax.acosh: (1.1, 9),
    lax.atanh: (-0.9, 0.9),
    lax.erfc: (-3, 3),
    lax.erf_inv: (-0.9, 0.9),
    lax.lgamma: (3, 40),
    lax.digamma: (3, 40),
    lax.bessel_i0e: (-12, 12),
    lax.bessel_i1e: (-12, 12),
    jsp.ndtri: (0.55, 0.95),
    jsp.log_ndtr: (-9, 0),
}


def values(dtype):
    """The ends of the type's range and some ordinary values. No result of two of them is subnormal."""
    if dtype == BOOL:
        return np.array([False, True, True, False, True])
    if dtype in FLOATS:
        return np.r_[SPECIAL, 1.5, 2.5, -3.5, 0.3, -7.7, 21.1].astype(dtype)
    info = np.iinfo(dtype)
    ordinary = np.array([0, 1, -1, 2, 7, -7, 77, info.bits - 1, info.bits, info.bits + 1]).astype(dtype)
    return np.concatenate([ordinary, np.array([info.min, info.max, info.max // 3], dtype)])


def _exact(dtype):
    a, b = all_pairs(values(dtype))
    binary, unary = [*_ANY], []
    if dtype != BOOL:
        binary += _NUMBERS
        unary += [lax.neg, lax.sign, jnp.abs, lax.square]
    if dtype in FLOATS:
        unary += [lax.floor, lax.ceil, lax.round, jnp.rint, lax.sqrt, lax.is_finite, jnp.signbit]
        binary += [jnp.copysign]
    else:
        binary += _BITS
        unary += [lax.bitwise_not]
    if dtype in INTEGERS:
        binary += [*_SHIFTS, jnp.floor_divide, jnp.mod]
        unary += [lax.population_count, lax.clz]
    exact = functools.partial(case, compare=assert_same)
    yield from (exact(f"{fn.__name__} {dtype}", fn, a, b) for fn in binary)
    yield from (exact(f"{fn.__name__} {dtype}", fn, a) for fn in unary)
    yield exact(f"select {dtype}", lambda a, b: lax.select(a < b, b, a), a, b)
    yield exact(f"select_n {dtype}", lambda a, b: lax.select_n(jnp.arange(a.size) % 3, a, b, a[::-1]), a, b)
    if dtype != BOOL:
        yield exact(f"clamp {dtype}", lambda a, b: lax.clamp(a, b, jnp.full_like(a, 2)), a, b)


def _casts(dtype):
    x = np.tile(values(dtype), 3)
    if dtype in FLOATS:
        x = np.concatenate([x, np.array([127.9, -129, 255.5, 300, 4e4, -4e4], dtype)])
    for narrow in (True, False):
        targets = [target for target in DTYPES if (target.itemsize < 8) == narrow]
        # The unused argument is what turns on x64.
        flag = f32(0) if narrow else f64(0)
        cast = lambda x, _, targets=targets: [x.astype(target) for target in targets]
        yield case(f"{dtype} to {targets[0]} and on", cast, x, flag, compare=assert_same)


def _elementary(dtype):
    x = np.r_[SPECIAL, np.linspace(-9, 9, 58)].astype(dtype)
    info = jnp.finfo(dtype)
    # Four units in the last place for us, and one for the judge.
    near = within(5 * float(info.eps), float(info.tiny))
    judged = lambda judge: lambda *args: judge(*(arg.astype(f64) for arg in args)).astype(dtype)
    for fn, judge in _ELEMENTARY.items():
        yield case(f"{fn.__name__} {dtype}", fn, x, compare=near, reference=judged(judge))
    a, b = all_pairs(np.r_[SPECIAL, 2, -3, 0.3, 3.7].astype(dtype))
    for fn, judge in ((lax.pow, np.power), (lax.atan2, np.arctan2)):
        yield case(f"{fn.__name__} {dtype}", fn, a, b, compare=near, reference=judged(judge))


def _expanded(dtype):
    near = within(128 * float(jnp.finfo(dtype).eps))
    for fn, (low, high) in _EXPANDED.items():
        yield case(f"{fn.__name__} {dtype}", fn, np.linspace(low, high, 38, dtype=dtype), compare=near)
    a, x = all_pairs(np.array([1.5, 2, 2.5, 3.25, 4], dtype))
    for fn in (lax.igamma, lax.igammac, lax.zeta, jnp.hypot, jnp.logaddexp):
        yield case(f"{fn.__name__} {dtype}", fn, a, x, compare=near)
    if np.dtype(dtype).itemsize < 8:  # float64 has a test of its own
        yield case(f"betainc {dtype}", lambda a, x: lax.betainc(a, x, x / 5), a, x, compare=near)
    yield case(f"polygamma {dtype}", lambda x: jsp.polygamma(1, x), x, compare=near)
    yield case(f"integer_pow {dtype}", lambda x: (x**3, x**-2, x**0), x, compare=near)
    yield case(f"nextafter {dtype}", lax.nextafter, a, x)
    yield case(f"frexp, ldexp {dtype}", lambda x: (jnp.frexp(x), jnp.ldexp(x, 3)), x, compare=near)


def _bit_patterns():
    x = whole_numbers(7, 4) / 7
    bitcast = lax.bitcast_convert_type
    yield case("bitcast", lambda x: bitcast(bitcast(x, np.int32) + 1, f32), x + 5)
    yield case("bitcast to narrower", lambda x: bitcast(x * 2, np.uint8) + 1, x)
    yield case("bitcast to wider", lambda x: bitcast(x + 1, np.int32), whole_numbers(7, 4, dtype=np.int8))
    yield case(
        "reduce_precision", lambda x: lax.reduce_precision(x, 5, 4), np.r_[SPECIAL, x.ravel(), f32(7e4)]
    )
    yield case("integer power", lambda a: a ** (a % 5), whole_numbers(37, dtype=np.int32))


FAMILIES = {
    "exact": [entry for dtype in DTYPES for entry in _exact(dtype)],
    "casts": [entry for dtype in DTYPES for entry in _casts(dtype)],
    "elementary": [entry for dtype in FLOATS for entry in _elementary(dtype)],
    "special": [entry for dtype in FLOATS[2:] for entry in _expanded(dtype)],
    "bits": list(_bit_patterns()),
}
