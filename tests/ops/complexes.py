"""Complex numbers, which kernels hold as two real arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.ops.case import case, indices
from tests.support import INF, NAN, all_pairs, assert_same, normal, whole_numbers


def joined(real, imag):
    z = np.empty(real.shape, np.result_type(real, np.complex64))
    z.real, z.imag = real, imag
    return z


def whole(*shape, seed=0, dtype=np.float32):
    return joined(*whole_numbers(2, *shape, seed=seed, dtype=dtype))


def within_ulps(ulps):
    """Of the whole number's size: a part that is far smaller than the other may have cancelled."""

    def compare(got, want):
        got = np.asarray(got)
        assert got.shape == want.shape
        assert np.all(abs(got - want) <= ulps * np.finfo(got.dtype).eps * abs(want))

    return compare


def alike_in_kind(got, want):
    """The same NaNs, infinities and zeros, and the same signs."""
    for part in (np.real, np.imag):
        actual, expected = part(np.asarray(got)), part(np.asarray(want))
        assert_same(*(np.where(np.isinf(x), x, np.sign(x)) for x in (actual, expected)))


def _functions():
    formulas = {
        "product": lambda xp, z, w: z * w,
        "quotient": lambda xp, z, w: z / w,
        "square": lambda xp, z, w: xp.square(z),
        "size": lambda xp, z, w: abs(z),
        "logarithm": lambda xp, z, w: xp.log(z),
        "root": lambda xp, z, w: xp.sqrt(z),
        "exponential": lambda xp, z, w: xp.exp(w),
    }
    for dtype in (np.float32, np.float64):
        sizes = np.logspace(-15, 15, 500).astype(dtype)
        near_one = np.exp(joined(*normal(2, 200, dtype=dtype)) * np.logspace(-4, 0, 200).astype(dtype))
        z = np.r_[joined(*normal(2, 500, dtype=dtype) * sizes), near_one]
        w = joined(*normal(2, 700, seed=1, dtype=dtype) * 9)
        for name, f in formulas.items():
            exact = lambda *args, f=f: f(np, *(x.astype(np.clongdouble) for x in args))
            ours = lambda *args, f=f: f(jnp, *args)
            yield case(f"{z.dtype} {name}", ours, z, w, compare=within_ulps(4), reference=exact)
        # The error of an angle grows with the power.
        yield case(
            f"{z.dtype} power",
            lax.pow,
            w[:200],
            near_one / abs(near_one),
            compare=within_ulps(8),
            reference=lambda z, w: z.astype(np.clongdouble) ** w,
        )


def _special_values():
    z = joined(*all_pairs(np.float32([NAN, INF, -INF, 0.0, -0.0, 1, -2, 128])))
    for fn in lax.abs, lax.log, lax.sqrt, lax.square, lax.sin, lax.conj:
        yield case(f"special complex {fn.__name__}", fn, z, compare=alike_in_kind)
    bases, powers = np.complex64([0, 1, INF, NAN, 2 + 1j, -3j]), np.complex64([0, 1.5, -2.5, NAN, 0.3 + 1j])
    yield case("special complex pow", lax.pow, np.repeat(bases, 5), np.tile(powers, 6), compare=alike_in_kind)
    for fn in lax.mul, lax.div:
        yield case(f"special complex {fn.__name__}", fn, *all_pairs(z), compare=alike_in_kind)
    yield case("special complex comparisons", lambda z, w: (z == w, z != w, z.astype(bool)), *all_pairs(z))
    has_no_angle = np.isinf(z.real) & ~np.isfinite(z.imag)  # JAX's versions disagree on these
    yield case("special complex exp", lax.exp, z[~has_no_angle], compare=alike_in_kind)
    limit = lambda z: joined(np.exp(z.real), np.where(z.real > 0, NAN, 0).astype(np.float32))
    yield case("exp with no angle", lax.exp, z[has_no_angle], reference=limit)
    huge = np.complex64([3e38 + 1e38j, 1e-30 - 2e-30j])
    for fn, exact in (lax.abs, abs), (lax.sqrt, np.sqrt), (lax.log, np.log):
        wide = lambda z, exact=exact: exact(z.astype(np.complex128))
        yield case(f"{fn.__name__} does not overflow", fn, huge, compare=within_ulps(4), reference=wide)
    wide = lambda z: np.exp(z.astype(np.complex128))
    yield case(
        "exp does not overflow", lax.exp, np.complex64([89 + 0.8j]), compare=within_ulps(4), reference=wide
    )


def _recurrence(gain, items):
    def step(state, item):
        state = lax.cond(item[0].real > 0, lambda: state * gain + item, lambda: state.conj() - 1j)
        return state, state[::-1]

    return lax.scan(step, items[0], items)


def _escape(c):
    test = lambda state: (state[0] < 9) & (abs(state[1].real) < 99)
    return lax.while_loop(test, lambda state: (state[0] + 1, state[1] * 1j + c + state[1]), (0, c))


def _arrays():
    z, at, units = whole(37, 21), indices(-3, 40, 50), 1j ** indices(0, 4, 19, 301).astype(np.complex64)
    units = units.round()
    table = np.r_[whole(200), np.complex64([complex(NAN, -0.0), complex(INF, 1e-3)])]
    yield case("complex constants", lambda at: [jnp.asarray(table[k:])[at] for k in (0, 170)], at)
    yield case("complex arithmetic", lambda z: (z * z[::-1] - 2j * z.conj()) ** 2 + z.imag, z)
    yield case("to and from reals", lambda x: (lax.complex(x, -x), x + 0j, (x * 1j).imag), z.real)
    yield case("complex iota", lambda z: z + lax.iota(z.dtype, 21), z)
    yield case("complex widths", lambda z: z.astype(np.complex64) * 2, whole(9, dtype=np.float64))
    yield case("complex scalars", lambda z, w: z * w, whole(), whole(seed=1))
    yield case("no complex elements", lambda z, w: (z[:0] * 2, z + w.sum()), z, whole(0, 3))
    yield case("complex views", lambda z: jnp.pad(jnp.roll(z.T, 3, 0)[1::2], 2, constant_values=1 - 2j), z)
    yield case("complex pieces", lambda z: jnp.where(z.real > 0, z, jnp.r_[z[5:], -z[:5]]), z)
    yield case("complex gather", lambda z, at: z.at[at].get(mode="fill", fill_value=3j), z, at)
    yield case(
        "complex scatter", lambda z, at: z.at[at].add(z[0]).at[2].set(1j).at[at, 3].subtract(2j), z, at
    )
    yield case("complex sums", lambda z: (z.sum(), z.sum(0), z.sum(1), jnp.cumsum(z, 1)), z)
    yield case("complex products", lambda z: (z.prod(), z.prod(0), z.prod(1), jnp.cumprod(z, 1)), units)
    yield case("complex matrix products", lambda z: (z @ z.T.conj(), z @ z[0], z @ z[:3].T), whole(41, 37))
    yield case("complex convolution", lambda z, taps: jnp.correlate(z, taps), whole(131), whole(5, seed=1))
    yield case("complex recurrence", _recurrence, units[0, :21], z)
    yield case("batched complex while", jax.vmap(_escape), z[0])
    yield case("complex gradient", jax.grad(lambda z: (z * z[::-1].conj()).imag[:9].sum()), z)


FAMILIES = {
    "complex functions": list(_functions()),
    "complex special values": list(_special_values()),
    "complex arrays": list(_arrays()),
}
