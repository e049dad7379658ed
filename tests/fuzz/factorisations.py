"""Factorisations and solves, each in an identity whose result is whole, and so exact once rounded."""

from tests.fuzz.operations import operation
from tests.fuzz.scope import SMALL, require

_IDENTITIES = {
    "qr": "(lambda q, r: q @ r)(*jnp.linalg.qr(x, {mode!r}))",
    "svd": "(lambda u, s, vt: u * s[..., None, :] @ vt)(*jnp.linalg.svd(x, False))",
    "eigh": "(lambda w, v: v * w[..., None, :] @ v.mT)(*jnp.linalg.eigh(a + a.mT))",
    "cholesky": "jnp.linalg.cholesky(jnp.tril(a) @ jnp.tril(a).mT)",
    "lu": "jnp.linalg.solve(a[..., ::-1, :], a[..., ::-1, :] @ x)",
    "complex lu": "jnp.linalg.solve(a * 1j + a.mT, (a * 1j + a.mT) @ x).real",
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
