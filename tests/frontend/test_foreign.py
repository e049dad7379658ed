"""Other libraries' primitives are opened, and sparse and integer products run in kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import mlir

import cinnjax
from tests.frontend.helpers import partition_of, reasons
from tests.fuzz.guard import guarded
from tests.support import assert_close, assert_equal, run_natively, whole_numbers

X = whole_numbers(64, 64)


def primitive_of(function, platform=None):
    primitive = Primitive("library_step")
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x, **_: x + 1, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False), platform)
    return primitive


def around_a_transform(x, *, gain):
    return jnp.fft.fft(x * gain + X).real.cumsum(0)


def test_the_insides_are_grouped_with_their_neighbours_around_what_xla_keeps():
    step = primitive_of(around_a_transform, "cpu")
    fn = lambda x: lax.fori_loop(0, 2, lambda _, x: abs(step.bind(x - 1, gain=2.0)), x)

    before, after = partition_of(fn, X, backend="native").groups

    assert {"sub", "mul"} <= set(before.primitives) and {"cumsum", "abs"} <= set(after.primitives)
    assert_close(run_natively(fn, X), jax.jit(fn)(X), 1e-5, 10)


def test_equal_primitives_with_other_parameters_have_other_insides():
    step = primitive_of(lambda x, gain: x * gain)
    assert_equal(run_natively(lambda x: step.bind(step.bind(x, gain=2), gain=3), X, whole=True), 6 * X)


def test_a_primitive_that_an_option_names_stays_whole():
    fn = lambda x: primitive_of(jnp.sin).bind(x)
    assert [*reasons(partition_of(fn, X, deny=["library_step"]))] == ["library_step"]
    (group,) = partition_of(fn, X, backend="native", allow=["library_step"]).groups
    assert group.primitives == ("library_step",)


def test_a_rule_that_fails_gives_its_own_error():
    def broken(x):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        cinnjax.fuse(lambda x: primitive_of(broken).bind(x))(X)


def test_a_solver_of_lineax_is_one_group():
    lineax = pytest.importorskip("lineax", exc_type=ImportError)
    solve = lambda a, b: (
        lineax.linear_solve(lineax.MatrixLinearOperator(a), b, lineax.QR(), throw=False).value
    )
    fn, a = jax.vmap(solve), X.reshape(64, 16, 4)[:9]
    assert_close(run_natively(fn, a, a.sum(2), whole=True), np.ones((9, 4)), 1e-5)


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_sparse_products_and_their_gradients(kind):
    dense = X * (X > 5) * (np.arange(64) % 3 > 0)[:, None]
    matrix = kind.fromdense(dense, nse=1000)

    def fn(matrix, x):
        return matrix @ x[0], matrix @ x, jax.grad(lambda v: (matrix @ v) @ x[1])(x[0])

    with guarded():
        assert_equal(run_natively(fn, matrix, X, whole=True), (dense @ X[0], dense @ X, X[1] @ dense))


def sparse_matvec(kind):
    n, array = 20_000, jax.ShapeDtypeStruct
    indices = [(25 * n, 2)] if kind is sparse.BCOO else [(25 * n,), (n + 1,)]
    fn = lambda x, *parts: kind(parts, shape=(n, n)) @ x
    return fn, array((n,), "float32"), array((25 * n,), "float32"), *(array(s, "int32") for s in indices)


@pytest.mark.parametrize(
    "program",
    [
        sparse_matvec(sparse.BCOO),
        sparse_matvec(sparse.BCSR),
        (lambda x: x @ x, np.zeros((256, 256), np.int16)),
    ],
    ids=["BCOO", "BCSR", "int16"],
)
def test_products_for_which_xla_is_slow_are_taken(program):
    partition = partition_of(*program)
    assert not partition.refusals and [group.estimate("cpu").pays for group in partition.groups] == [True]


def test_a_compressed_matrix_times_a_wide_one_stays_with_xla():
    fn, x, *parts = sparse_matvec(sparse.BCSR)
    groups = partition_of(fn, jax.ShapeDtypeStruct((*x.shape, 16), x.dtype), *parts).groups
    assert not any(group.estimate("cpu").pays for group in groups)
