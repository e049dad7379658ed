"""Each decomposition against what JAX computes with LAPACK, jaxlib or dense products."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.frontend.helpers import calls, partition_of, reasons
from tests.support import INF, NAN, assert_close, lower_natively, normal

pytestmark = pytest.mark.usefixtures("back_half")


def run_whole(fn, *args):
    assert reasons(partition_of(fn, *args, backend="native")) == {}
    lowered = lower_natively(fn, *args)
    assert calls(lowered) == 1
    return lowered.compile()(*args)


def assert_like_jax(fn, *args, rtol=2e-5, atol=2e-5):
    assert_close(run_whole(fn, *args), jax.jit(fn)(*args), rtol, atol)


def definite(*shape, dtype=np.float32):
    a = normal(*shape, shape[-1], dtype=dtype)
    return a @ a.mT + shape[-1] * np.eye(shape[-1], dtype=dtype)


@pytest.mark.parametrize("shape", [(1,), (3,), (16,), (5, 2, 4)])
def test_cholesky(shape):
    assert_like_jax(jnp.linalg.cholesky, definite(*shape))


def test_the_bare_cholesky_primitive_keeps_the_upper_triangle():
    assert_like_jax(lax.linalg.cholesky_p.bind, definite(5, 4))


def test_cholesky_of_matrices_that_are_not_positive_definite():
    a = definite(7, 3)
    a[0], a[1, 2, 2], a[2], a[3, 0, 0], a[4, 0, 2] = 0, -1, 1, NAN, NAN
    assert_like_jax(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), a)


@pytest.mark.parametrize("left_side, lower", list(itertools.product([False, True], repeat=2)))
def test_triangular_solve_reads_only_its_triangle(left_side, lower):
    a = np.where(np.tri(4, dtype=bool), definite(2, 4), np.float32(NAN))

    def fn(a, b):
        options = itertools.product([False, True], repeat=2)
        solve = lambda transpose, unit: lax.linalg.triangular_solve(
            a, b, left_side=left_side, lower=lower, transpose_a=transpose, unit_diagonal=unit
        )
        return [solve(*option) for option in options]

    assert_like_jax(fn, a if lower else a.mT, normal(2, 4, 3) if left_side else normal(2, 3, 4))


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (16, 16), (3, 5), (5, 3), (2, 3, 3, 3), (0, 0)])
def test_lu(shape):
    assert_like_jax(lax.linalg.lu, normal(*shape))


SINGULAR = np.float32(
    [
        np.zeros((3, 3)),
        np.ones((3, 3)),
        [[0, 1, 2], [0, 4, 2], [0, 2, 3]],
        [[1, 2, 4], [2, 4, 8], [1, 0, 1]],
        [[1, 1, 0], [-1, 1, 0], [1, -1, 0]],
    ]
)


def test_singular_matrices():
    assert_like_jax(lambda a: (lax.linalg.lu(a), jnp.linalg.slogdet(a)), SINGULAR)
    for fn in jnp.linalg.inv, lambda a: jnp.linalg.solve(a, jnp.ones(3)):
        assert not np.isfinite(run_whole(fn, SINGULAR)).reshape(len(SINGULAR), -1).all(1).any()


def test_pivots_to_permutation():
    pivots = np.int32([[2, 2, 4], [0, 1, 2], [4, 0, 1]])
    assert_like_jax(lambda p: lax.linalg.lu_pivots_to_permutation(p, 5), pivots)


def test_solves_under_grad_and_vmap_in_a_loop():
    def loss(a, b):
        def step(x, _):
            x = jnp.linalg.solve(a, x) + jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), b)
            return x, jnp.linalg.det(a / 4) * (jnp.linalg.inv(a) @ x)

        return lax.scan(step, b, length=3)[1].sum()

    with jax.enable_x64(True):
        arguments = definite(5, 4, dtype=np.float64), normal(5, 4, dtype=np.float64)
        assert_like_jax(jax.vmap(jax.value_and_grad(loss, (0, 1))), *arguments, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", ["gammaln", "digamma", "erfc", "erfinv", "i0e", "ndtri"])
def test_special_functions(name):
    x = np.float32([NAN, INF, 0, -1, -2.5, 1e-3, 0.3, 0.9, 1, 2, 7.5, 1e4])
    assert_like_jax(getattr(jax.scipy.special, name), x, atol=2e-6)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic", "lanczos3", "lanczos5"])
def test_resize(method, antialias):
    fn = lambda x: jax.image.resize(x, (2, 130, 17, 3), method, antialias)
    x = normal(2, 50, 60, 3)
    assert "dot_general" not in str(partition_of(fn, x).groups[0].module())
    assert_like_jax(fn, x)


def there_and_back(x):
    return jax.image.resize(jax.image.resize(x, (70, 41), "cubic"), x.shape, "linear")


def test_resize_under_grad_and_vmap():
    assert_like_jax(jax.vmap(jax.grad(lambda x: jnp.sin(there_and_back(x)).sum())), normal(3, 50, 60))


def test_resize_in_a_loop():
    assert_like_jax(lambda x: lax.fori_loop(0, 2, lambda _, x: there_and_back(x), x), normal(50, 60))


def test_resize_of_narrow_floats():
    fn = lambda x: jax.image.resize(x, (9, 4), "linear")
    assert_like_jax(fn, normal(6, 4, dtype=jnp.bfloat16), rtol=2**-7)


def test_resize_spreads_a_nan_only_to_its_taps():
    x = np.ones((40, 40), np.float32)
    x[0, 0] = NAN
    nans = np.isnan(run_whole(lambda x: jax.image.resize(x, (80, 80), "linear"), x))
    assert nans[:3, :3].all() and nans.sum() == 9


def test_a_function_of_the_users_named_resize_keeps_its_product():
    def _resize(x):
        return jnp.eye(3) @ x

    assert np.isnan(run_whole(jax.jit(_resize), np.float32([[NAN], [1], [1]]))).all()


@pytest.mark.parametrize(
    "fn", [jnp.linalg.cholesky, jnp.linalg.inv, lambda a: jax.image.resize(a, (9, 11), "bilinear")]
)
def test_float64_for_one_step_only(fn):
    def program(a):
        with jax.enable_x64(True):
            return fn(a.astype(np.float64)).astype(np.float32)

    a = np.eye(6, dtype=np.float32) + 0.5
    assert_close(run_whole(program, a), jax.jit(program)(a))


def test_a_matrix_with_a_nan_is_not_positive_definite():
    factor = run_whole(jnp.linalg.cholesky, np.float32([[1, 0], [0, NAN]]))
    assert np.isnan(factor[np.tril_indices(2)]).all()
