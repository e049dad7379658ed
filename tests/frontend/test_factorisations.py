"""The factorisations are as stable as LAPACK's on hard matrices, and run between guard pages."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cinnjax
from cinnjax.frontend.decompose import jacobi
from tests.frontend.helpers import partition_of, reasons
from tests.fuzz.guard import guarded
from tests.support import INF, NAN, assert_close, assert_equal, f32, f64, factorising, normal, run_natively


@pytest.fixture(autouse=True)
def _wide_types_in_lanes():
    with jax.enable_x64(True), factorising(in_lapack=False):
        yield


def run(fn, *args):
    with guarded():
        return jax.tree.map(np.asarray, run_natively(fn, *args, whole=True))


def hard(m, n, dtype, symmetric=False):
    """Matrices that are ill-conditioned, singular, graded, huge or tiny, or have repeated values."""
    info, k = np.finfo(dtype), min(m, n)
    u, v = (np.linalg.qr(normal(side, k, seed=side + seed, dtype=f64))[0] for seed, side in enumerate((m, n)))
    spectra = [np.geomspace(1, info.eps, k), np.ones(k), 1 + info.eps * np.arange(k), np.arange(k) // 2]
    spectra += [np.arange(k) == 0, (-1) ** np.arange(k)]
    found = [u * values @ (u if symmetric else v).T for values in spectra]
    noise = normal(m, n, dtype=f64)
    found += [noise * scale for scale in (1, 0, info.max / (16 * max(m, n)), info.tiny / info.eps**2)]
    found += [
        noise * np.geomspace(1, info.eps, m)[:, None] * np.geomspace(1, info.eps, n),
        noise * (noise > 1),
    ]
    found += [np.ones((m, n)), np.eye(m, n), np.eye(m, n)[::-1], np.tri(m, n)]
    a = np.array(found)
    return (np.tril(a) + np.tril(a, -1).mT if symmetric else a).astype(dtype)


def with_faults(a):
    """The matrices, and three more with a NaN or an infinity."""
    faulty = np.ones_like(a[:3])
    faulty[:, -1, 0] = NAN, INF, -INF
    return np.concatenate([a, faulty])


def assert_product(a, *factors):
    """The largest error is a few roundings of the matrix's norm."""
    size = np.abs(a).max((1, 2), keepdims=True).astype(f64) + np.finfo(a.dtype).tiny
    product = factors[0] / size
    for factor in factors[1:]:
        product = product @ factor
    norm = np.linalg.norm(a / size, axis=(1, 2), keepdims=True)
    assert (np.abs(product - a / size) <= (4 + max(a.shape[1:])) * np.finfo(a.dtype).eps * norm).all()


def assert_orthonormal(columns):
    gram = columns.astype(f64).mT @ columns
    assert np.abs(gram - np.eye(gram.shape[-1])).max() <= (4 + columns.shape[1]) * np.finfo(columns.dtype).eps


def assert_largest_positive(rows):
    first = np.argmax(np.abs(rows) >= 0.999 * np.abs(rows).max(-1, keepdims=True), -1)
    assert (np.take_along_axis(rows, first[..., None], -1) > 0).all()


@pytest.mark.parametrize(
    "n, dtype, lower", [(1, f32, True), (3, f32, True), (7, f64, False), (20, f32, True)]
)
def test_eigh(n, dtype, lower):
    a = hard(n, n, dtype, symmetric=True)
    given = np.where(np.tri(n, dtype=bool), with_faults(a), dtype(NAN))

    fn = lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
    vectors, values = run(fn, given if lower else given.mT)

    assert np.isnan(vectors[-3:]).all() and np.isnan(values[-3:]).all()
    vectors, values = vectors[:-3], values[:-3]
    assert_product(a, vectors * values[:, None].astype(f64), vectors.mT)
    assert_orthonormal(vectors)
    assert_largest_positive(vectors.mT)
    assert (np.diff(values) >= 0).all()


@pytest.mark.parametrize(
    "m, n, dtype, full",
    [(3, 3, f32, True), (9, 5, f64, True), (2, 30, f32, False), (16, 16, f32, False), (4, 1, f32, True)],
)
def test_svd(m, n, dtype, full):
    a, k = hard(m, n, dtype), min(m, n)

    results = run(lambda a: tuple(jnp.linalg.svd(a, full)), with_faults(a))

    assert all(np.isnan(x[-3:]).all() for x in results)
    u, values, vt = (x[:-3] for x in results)
    assert_product(a, u[..., :k] * values[:, None].astype(f64), vt[:, :k])
    assert_orthonormal(u)
    assert_orthonormal(vt.mT)
    assert_largest_positive(vt if m >= n else u.mT)
    assert (np.diff(values) <= 0).all() and (values >= 0).all()


def test_the_small_values_of_a_graded_matrix_keep_their_digits():
    a = (normal(9, 4, 4, dtype=f64) + 4 * np.eye(4)) * np.geomspace(1, 1e-9, 4)
    assert_close(run(jnp.linalg.svdvals, f32(a)), np.linalg.svd(a, compute_uv=False), rtol=1e-5)


@pytest.mark.parametrize(
    "m, n, dtype, mode", [(16, 4, f32, "reduced"), (13, 10, f64, "complete"), (3, 7, f32, "reduced")]
)
def test_qr(m, n, dtype, mode):
    a, fn = hard(m, n, dtype), lambda a: tuple(jnp.linalg.qr(a, mode))

    q, r = run(fn, with_faults(a))

    assert np.isnan(q[-3:]).any((1, 2)).all() and not np.isfinite(r[-3:, 0, 0]).any()
    assert_product(
        a,
        q[:-3].astype(f64) * np.abs(a).max((1, 2), keepdims=True),
        r[:-3] / (np.abs(a).max((1, 2), keepdims=True) + np.finfo(dtype).tiny),
    )
    assert_orthonormal(q[:-3])
    # Those of full rank have one answer with LAPACK's signs.
    assert_close([x[[6, 13]] for x in (q, r)], jax.jit(fn)(a[[6, 13]]), 0, 200 * np.finfo(dtype).eps)


def test_the_parts_of_qr():
    def fn(a, c):
        packed, scales = jnp.linalg.qr(a, "raw")
        sides = itertools.product([False, True], repeat=2)
        products = [lax.linalg.ormqr(packed.mT, scales, c, left=left, transpose=t) for left, t in sides]
        return packed, scales, products, lax.linalg.householder_product(packed.mT, scales[:2])

    args = normal(8, 6), normal(8, 8, seed=1)
    assert_close(run(fn, *args), jax.jit(fn)(*args), 0, 2e-5)


def complex_normal(*shape, dtype=np.complex128):
    return (normal(*shape) + 1j * normal(*shape, seed=1)).astype(dtype)


@pytest.mark.parametrize("m, n, dtype", [(27, 27, f32), (19, 10, f64), (10, 19, f32)])
def test_lu_in_panels(m, n, dtype):
    a, k = hard(m, n, dtype), min(m, n)

    factors, swaps, order = run(lax.linalg.lu, a)

    lower = np.tril(factors[..., :k], -1) + np.eye(m, k)
    assert_product(np.take_along_axis(a, order[..., None], 1).mT, np.triu(factors[:, :k]).mT, lower.mT)
    assert np.abs(lower).max() <= 1
    assert_equal((swaps[6], order[6]), jax.jit(lax.linalg.lu)(a[6])[1:])


def test_cholesky_and_its_solves_in_panels():
    def fn(a, b):
        factor = jax.scipy.linalg.cho_factor(a)
        return factor[0], jax.scipy.linalg.cho_solve(factor, b)

    roots = hard(27, 27, f64)[[1, 2, 5, 6, 12, 13, 14, 15]]
    a, b = roots @ roots.mT + 1e-9 * np.eye(27), normal(8, 27, 2, dtype=f64)

    upper, x = run(fn, a, b)

    assert_product(a, upper.mT, upper)
    assert (
        np.abs(a @ x - b) <= 1e-14 * np.abs(a).sum(2, keepdims=True) * np.abs(x).max(1, keepdims=True)
    ).all()


@pytest.mark.parametrize(
    "shape, dtype, atol", [((9, 3, 3), np.complex64, 1e-4), ((10, 10), np.complex128, 1e-12)]
)
def test_complex_factors_and_solves(shape, dtype, atol):
    def fn(a):
        heavy = a @ a.conj().mT + 9 * jnp.eye(shape[-1], dtype=dtype)
        flags = {"conjugate_a": True}, {"transpose_a": True, "conjugate_a": True, "left_side": True}
        solved = [lax.linalg.triangular_solve(heavy, a, **options) for options in flags]
        return lax.linalg.lu(a), jnp.linalg.cholesky(heavy), solved

    a = complex_normal(*shape, dtype=dtype)
    assert_close(run(fn, a), jax.jit(fn)(a), 0, atol)


@pytest.mark.parametrize("shape, dtype", [((11, 40, 1), f64), ((1, 2), f64), ((3, 7, 3), np.complex128)])
def test_tridiagonal_solve_pivots_and_ignores_its_corners(shape, dtype):
    make = complex_normal if dtype is np.complex128 else lambda *shape: normal(*shape, dtype=f64)
    (below, diagonal, above), b = make(3, *shape[:-1]), make(*shape)
    if len(shape) > 2:
        diagonal[0, 0] = diagonal[1, 3] = below[1, 3] = above[1, 3] = 0
    want = jax.jit(lax.linalg.tridiagonal_solve)(below, diagonal, above, b)
    below[..., 0] = above[..., -1] = NAN

    got = run(lax.linalg.tridiagonal_solve, below, diagonal, above, b)

    np.testing.assert_allclose(got, want, 1e-9)


def test_gradients():
    def loss(a):
        values, vectors = jnp.linalg.eigh(a + a.T)
        u, singular, vt = jnp.linalg.svd(a, full_matrices=False)
        line = lax.linalg.tridiagonal_solve(a[0], a[1] + 5, a[2], a)
        return (
            jnp.sin(vectors * jnp.tanh(values) @ vectors.T + u @ vt + jnp.linalg.qr(a)[0] + line).sum()
            + singular[0]
        )

    fn, a = jax.vmap(jax.grad(loss)), normal(9, 3, 3, dtype=f64)
    assert_close(run_natively(fn, a, whole=True), jax.jit(fn)(a), 1e-9, 1e-9)


def spectra(a):
    step = lambda _, a: (None, (tuple(jnp.linalg.eigh(a[:, :2])), tuple(jnp.linalg.svd(a))))
    return lax.scan(step, None, a[None].repeat(2, 0))[1]


def test_check_knows_the_signs(monkeypatch):
    a = normal(9, 4, 2)
    assert cinnjax.check(cinnjax.fuse(lambda a: spectra(a), backend="native"), a).groups[0].verdict == "close"

    monkeypatch.setattr(jacobi, "_MOST_SWEEPS", 0)
    assert not cinnjax.check(cinnjax.fuse(lambda a: spectra(a), backend="native"), a)


@pytest.mark.parametrize(
    "fn, reason",
    [
        (lambda a: lax.linalg.qr(a, pivoting=True), "pivoting"),
        (lambda a: lax.linalg.svd(a, algorithm=lax.linalg.SvdAlgorithm.QR), "algorithm"),
        (lambda a: jnp.linalg.svd(a[:0]), "none"),
        (lambda a: lax.linalg.tridiagonal_solve(*a, a, perturb_singular=True), "perturb_singular"),
    ],
)
def test_what_has_no_decomposition_stays_with_xla(fn, reason):
    (found,) = reasons(partition_of(fn, normal(3, 3), backend="native")).values()
    assert reason in found
