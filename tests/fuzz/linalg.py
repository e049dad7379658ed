"""Factorisations, each in an identity that is exact once it is rounded, and sparse products."""

from tests.fuzz.operations import operation
from tests.fuzz.scope import SMALL, require

_IDENTITIES = {
    "qr": "(lambda q, r: q @ r)(*jnp.linalg.qr(x, {mode!r}))",
    "svd": "(lambda u, s, vt: u * s[..., None, :] @ vt)(*jnp.linalg.svd(x, False))",
    "eigh": "(lambda w, v: v * w[..., None, :] @ v.mT)(*jnp.linalg.eigh(a + a.mT))",
    "cholesky": "jnp.linalg.cholesky(jnp.tril(a) @ jnp.tril(a).mT)",
    "lu": "jnp.linalg.solve(a[..., ::-1, :], a[..., ::-1, :] @ x)",
    "complex lu": "jnp.linalg.solve(a * 1j + a.mT, (a * 1j + a.mT) @ x).real",
    "complex qr": "(lambda q, r: q @ r)(*jnp.linalg.qr(x + 1j * x[..., ::-1], {mode!r})).imag",
    "complex svd": "(lambda u, s, vt: u * s[..., None, :] @ vt)(*jnp.linalg.svd(x + 1j, False)).real",
    "complex eigh": "(lambda w, v: v * w[..., None, :] @ v.conj().mT)(*jnp.linalg.eigh(2j * a)).imag",
    "triangular": "lax.linalg.triangular_solve(a, x.mT @ jnp.triu(a))",
    "tridiagonal": (
        "lax.linalg.tridiagonal_solve(x[..., 0], x[..., 0] * 0 + 32, x[..., -1], 32 * x"
        " + x[..., :1] * jnp.roll(x, 1, -2).at[..., 0, :].set(0)"
        " + x[..., -1:] * jnp.roll(x, -1, -2).at[..., -1, :].set(0))"
    ),
}


@operation(2)
def factorisation(s, x):
    """`a` is square, and its diagonal outweighs the rest."""
    require(x.rank >= 2 and x.size and max(x.shape[-2:]) <= 40 and x.size * s.repeats <= 50_000)
    x, n = s.within(s.cast(x, s.dtypes[0]), SMALL), x.shape[-2]
    x = s.let(f"jnp.where(jnp.isfinite({x}), {x}, 0)", x.bound)
    a = f"jnp.sign({x} @ {x}.mT)[..., ::-1] + {2 * n} * jnp.eye({n}, dtype={x.dtype!r})"
    text = s.choose(*_IDENTITIES.values()).format(mode=s.choose("reduced", "complete"))
    return s.let(f"jnp.round((lambda x, a: {text})({x}, {a}))", 4 * n + SMALL)


@operation(2, linear=True)
def sparse_product(s, x):
    """Rows of any length, with repeated columns, and a padding of entries that belong to none."""
    require(x.rank in (1, 2) and x.size)
    rows, count = s.extent(300) or 1, s.choose(1, 7, 150)
    x = s.summable(s.cast(x, s.dtypes[0]), count * SMALL)
    require(not s.special_floats and count * x.size * s.repeats <= 10_000_000)
    values, shape = s.input((count,), x.dtype), (rows, x.shape[0])
    columns, at = (f"abs({s.input((count,), 'int32', 5000, wild=False)}) % {n}" for n in (shape[1], rows + 1))
    starts = f"({at} < jnp.arange({rows + 1})[:, None]).sum(1, 'int32')"
    matrix = s.choose(
        f"BCOO(({values}, jnp.stack([{at}, {columns}], 1))", f"BCSR(({values}, {columns}, {starts})"
    )
    return s.let(f"sparse.{matrix}, shape={shape}) @ {x}", count * SMALL * x.bound)
