"""Jobs whose time goes to one routine: sorts, factorisations, sparse and integer products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse

from benchmarks.programs.common import normal, program, scaled, uniform


@program
def minibatch_by_permutation(rng, size):
    """A minibatch drawn without replacement: the head of a random permutation."""

    def fn(key, table):
        return table[jax.random.permutation(key, len(table))[:256]].mean(0)

    return fn, (rng.integers(0, 2**32, 2, dtype=np.uint32), normal(rng, scaled(20_000, size), 8))


@program
def quantile_bands(rng, size):
    """Three quantiles of each long row."""
    return lambda x: jnp.quantile(x, jnp.array([0.05, 0.5, 0.95]), axis=-1), (
        normal(rng, scaled(64, size), 2000),
    )


@program
def neighbours_by_argsort(rng, size):
    """Twenty nearest points, as the head of a full argsort."""

    def fn(queries, points):
        return jnp.argsort((points * points).sum(1) - 2 * queries @ points.T, 1)[:, :20]

    return fn, (normal(rng, scaled(32, size), 16), normal(rng, 4000, 16))


@program
def batched_thin_qr(rng, size):
    return lambda a: tuple(jnp.linalg.qr(a)), (normal(rng, scaled(2000, size), 16, 4),)


@program
def batched_svd_3x3(rng, size):
    """The rotation nearest to each of many deformation gradients."""

    def fn(f):
        u, s, vt = jnp.linalg.svd(f)
        return u @ vt, s

    return fn, (np.eye(3, dtype=np.float32) + 0.2 * normal(rng, scaled(5000, size), 3, 3),)


@program
def tridiagonal_solve_columns(rng, size):
    """An implicit step of vertical diffusion in each of many columns."""

    def fn(k, heat):
        low, high = (-k).at[:, 0].set(0), (-k).at[:, -1].set(0)
        return lax.linalg.tridiagonal_solve(low, 1 + 2 * k, high, heat[..., None])[..., 0]

    n = scaled(4096, size)
    return fn, (uniform(rng, 0.1, 1, n, 64), normal(rng, n, 64))


def _csr(rng, n, per_row):
    columns = np.sort(rng.integers(0, n, (n, per_row), dtype=np.int32), 1).ravel()
    values = (rng.standard_normal(n * per_row) / per_row**0.5).astype(np.float32)
    return values, columns, np.arange(n + 1, dtype=np.int32) * per_row


@program
def bcsr_matvec(rng, size):
    def fn(values, columns, starts, x):
        return sparse.BCSR((values, columns, starts), shape=(len(x), len(x))) @ x

    n = scaled(20_000, size)
    return fn, (*_csr(rng, n, 25), normal(rng, n))


def _coo(rng, n, per_row):
    values, columns, _ = _csr(rng, n, per_row)
    return values, np.stack([np.repeat(np.arange(n, dtype=np.int32), per_row), columns], 1)


@program
def bcoo_matvec(rng, size):
    n = scaled(20_000, size)
    return lambda v, at, x: sparse.BCOO((v, at), shape=(n, n)) @ x, (*_coo(rng, n, 25), normal(rng, n))


@program
def int16_matmul(rng, size):
    shapes = (scaled(512, size), 256), (256, 256)
    return jnp.matmul, tuple(rng.integers(-9, 10, s, dtype=np.int16) for s in shapes)


@program
def long_sort(rng, size):
    return jnp.sort, (normal(rng, scaled(500_000, size)),)


@program
def rank_correlation(rng, size):
    def fn(a, b):
        ranks = [jnp.argsort(jnp.argsort(x, -1), -1).astype(jnp.float32) for x in (a, b)]
        return (jax.nn.standardize(ranks[0]) * jax.nn.standardize(ranks[1])).mean(-1)

    return fn, tuple(normal(rng, scaled(48, size), 1500) for _ in range(2))


@program
def nucleus_sampling(rng, size):
    """The cut is soft, so that a rounding in the running sum cannot move it."""

    def fn(logits):
        ordered = jax.nn.softmax(-jnp.sort(-logits, -1))
        kept = ordered * jax.nn.sigmoid(50 * (0.9 - jnp.cumsum(ordered, -1)))
        return kept / kept.sum(-1, keepdims=True)

    return fn, (4 * normal(rng, scaled(4, size), 32_000),)


@program
def principal_stresses(rng, size):
    """The positive part of many symmetric 3 x 3 tensors."""

    def fn(a):
        values, vectors = jnp.linalg.eigh(a + a.mT)
        return (vectors * jnp.maximum(values, 0)[:, None]) @ vectors.mT

    return fn, (normal(rng, scaled(5000, size), 3, 3),)


@program
def mass_matrix_solves(rng, size):
    a = normal(rng, scaled(1024, size), 27, 27)
    solve = lambda a, b: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), b)
    return jax.vmap(solve), (a @ a.mT + 27 * np.eye(27, dtype=np.float32), a[:, 0])


@program
def kalman_20_channels_f64(rng, size):
    def fn(h, observations):
        def step(carry, y):
            mean, cov = carry
            s = h @ cov @ h.T + jnp.eye(len(h))
            gain = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(s), h @ cov).T
            mean, cov = mean + gain @ (y - h @ mean), cov - gain @ s @ gain.T
            return (0.9 * mean, 0.81 * cov + 0.1 * jnp.eye(8)), mean

        return lax.scan(step, (jnp.zeros(8), jnp.eye(8)), observations)[1]

    return fn, (rng.standard_normal((20, 8)), rng.standard_normal((scaled(1000, size), 20)))
