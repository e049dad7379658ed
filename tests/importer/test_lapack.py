"""Factorisations and solves that kernels hand to LAPACK."""

import ctypes
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.linalg import cython_blas, cython_lapack

import cinnjax
from cinnjax import libraries
from cinnjax.frontend.decompose import signs
from cinnjax.ir.loops import Binding, loops
from cinnjax.ir.routines import Array
from cinnjax.policy import lapack as policy
from tests.frontend.helpers import partition_of, reasons
from tests.fuzz.guard import guarded
from tests.support import (
    INF,
    NAN,
    assert_close,
    compiles,
    f32,
    f64,
    factorising,
    left_to_xla,
    lower_natively,
    normal,
    run_natively,
)

TYPES = [f32, f64, np.complex64, np.complex128]


@pytest.fixture(autouse=True)
def _wide_types():
    with jax.enable_x64(True):
        yield


def matrices(*shape, dtype=f64):
    real = normal(*shape, dtype=f64)
    return (real + 1j * normal(*shape, seed=1) if np.dtype(dtype).kind == "c" else real).astype(dtype)


def definite(*batch, side, dtype=f64):
    a = matrices(*batch, side, side, dtype=dtype)
    return (a @ a.conj().mT / side + np.eye(side)).astype(dtype)


def run(fn, *args, in_lapack=True):
    """The results, from between guard pages, and the program. Each call must suit its C signature."""
    with factorising(in_lapack), compiles() as made, guarded():
        results = jax.tree.map(np.asarray, run_natively(fn, *args, whole=True))
    (program,) = (compiled.program for compiled in made)
    routines = [call.routine for stmt in program.body for call in stmt.invokes]
    assert routines
    for routine in routines:
        assert_suits_its_signature(routine)
    return results, program


def assert_suits_its_signature(routine):
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[routine.symbol.removeprefix("scipy_")]
    for kind, argument in zip(re.findall(r"(\w+) \*", repr(capsule)), routine.arguments, strict=True):
        bits = 64 if kind.endswith(("_d", "double_complex")) else 32
        if isinstance(argument, Array):
            assert argument.dtype.name == f"{'i' if kind == 'int' else 'f'}{bits}"
            assert "complex" not in kind or argument.shape[-1] == 2
        else:
            assert len(argument) == {"char": 1, "int": 4}.get(kind, bits // 4)


def assert_like_jit(fn, *args, in_lapack=True):
    """To within some roundings of numbers near 1, once XLA's vectors follow our convention."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    want = jax.jit(jax.extend.core.jaxpr_as_fun(signs.followed(jaxpr)))(*args)
    got, program = run(fn, *args, in_lapack=in_lapack)
    assert_close(got, want, 0, 3e-3 if np.finfo(args[0].dtype).bits == 32 else 1e-10)
    return program


@pytest.mark.parametrize("dtype", TYPES)
def test_each_routine(dtype):
    def fn(a, tall):
        factors = lax.linalg.cholesky(a), lax.linalg.lu(tall), lax.linalg.lu(tall.mT)
        spectra = lax.linalg.eigh(a, lower=dtype is f32), lax.linalg.svd(tall, full_matrices=False)
        return factors, spectra, lax.linalg.qr(tall), lax.linalg.svd(tall.mT, compute_uv=False)

    assert_like_jit(fn, definite(2, side=30, dtype=dtype), matrices(2, 37, 28, dtype=dtype))


@pytest.mark.parametrize(
    "shape, dtype", [((1, 1), f64), ((3, 130), f64), ((100, 70), f64), ((150, 40), np.complex128)]
)
def test_the_workspaces_suit_any_shape(shape, dtype):
    fn = lambda a: (
        lax.linalg.svd(a),
        lax.linalg.svd(a.T, full_matrices=False),
        lax.linalg.eigh(a[: min(shape), : min(shape)]),
    )
    assert_like_jit(fn, matrices(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", [f32, np.complex128])
def test_triangular_solves_of_every_kind(dtype):
    def fn(a, b):
        kinds = enumerate(itertools.product([False, True], repeat=3))
        solve = lambda n, left, lower, transposed: lax.linalg.triangular_solve(
            a * 2 if n == 5 else a,
            b if left else b.mT,
            left_side=left,
            lower=lower,
            transpose_a=transposed,
            conjugate_a=n % 3 == 0,
            unit_diagonal=n == 2,
        )
        return [solve(n, *kind) for n, kind in kinds]

    assert_like_jit(
        fn, matrices(3, 7, 7, dtype=dtype) / 4 + 2 * np.eye(7, dtype=dtype), matrices(3, 7, 2, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [f32, np.complex128])
def test_a_nan_or_an_infinity_gives_nan_in_its_own_matrix(dtype):
    a = definite(4, side=40, dtype=dtype)
    a[:3, 7, 2] = NAN, INF, -INF
    a[3, 2, 7] = NAN  # which is not read

    def fn(a):
        lower = lax.linalg.cholesky(a, symmetrize_input=False)[..., 0]
        return lower, *lax.linalg.eigh(a, symmetrize_input=False), *lax.linalg.svd(jnp.tril(a))

    for result in run(fn, a)[0]:
        assert np.isnan(result[:3]).all() and np.isfinite(result[3]).all()


def test_singular_and_indefinite_matrices_fail_as_under_jit():
    a = np.stack([np.zeros((5, 5)), np.ones((5, 5)), -np.eye(5), np.eye(5)])
    fn = lambda a: (lax.linalg.cholesky(a), lax.linalg.lu(a), jnp.isfinite(jnp.linalg.inv(a)).all((1, 2)))
    assert_like_jit(fn, a)


def test_a_loop_stays_whole_around_large_factorisations():
    def fn(a):
        def step(a, scale):
            values, vectors = jnp.linalg.eigh(a)
            grown = lambda: jnp.linalg.solve(a + jnp.eye(70), a) + jnp.eye(70)
            return lax.cond(scale > 1, grown, lambda: vectors * jnp.sqrt(values) @ vectors.T), values[0]

        return lax.scan(step, a, jnp.arange(6) % 3)

    a = definite(side=70)
    assert not partition_of(fn, a).refusals
    assert_like_jit(fn, a, in_lapack=None)


def test_gradients():
    def loss(a):
        return jnp.sin(jnp.linalg.cholesky(a) + jnp.linalg.eigvalsh(a)).sum()

    fn, a = jax.vmap(jax.grad(loss)), definite(3, side=9)
    assert_close(run(fn, a)[0], jax.jit(fn)(a), 0, 1e-10)


def is_shared(program):
    return any(loop.invokes for loop in loops(program.body) if loop.binding is Binding.CHUNKS)


def test_our_threads_share_a_batch_unless_the_library_shares_each_matrix(monkeypatch):
    a = definite(6, side=100, dtype=f32)
    assert is_shared(assert_like_jit(lax.linalg.cholesky, a))
    monkeypatch.setattr(policy, "_LONG_CALL", 100_000)
    assert not is_shared(assert_like_jit(lax.linalg.cholesky, a))


@pytest.mark.parametrize("dtype, left", [(f32, True), (np.complex64, False)])
def test_our_threads_share_the_right_hand_sides_of_one_solve(dtype, left):
    b = matrices(90, 301, dtype=dtype)
    fn = lambda a, b: lax.linalg.triangular_solve(a, b, left_side=left, lower=True)
    assert is_shared(assert_like_jit(fn, definite(side=90, dtype=dtype), b if left else b.T))


def test_openblas_gets_its_threads_back():
    if not (found := libraries.openblas_threads()):
        pytest.skip("SciPy has another BLAS")
    threads, set_threads = (
        ctypes.CFUNCTYPE(ctypes.c_int)(found[0]),
        ctypes.CFUNCTYPE(None, ctypes.c_int)(found[1]),
    )
    a, before = definite(64, side=100, dtype=f32), threads()
    with factorising(in_lapack=True):
        fused = lower_natively(lax.linalg.cholesky, a).compile()
    set_threads(3)
    try:
        with ThreadPoolExecutor(3) as pool:
            calls, seen = [pool.submit(lambda: np.asarray(fused(a))) for _ in range(30)], set()
            while not all(call.done() for call in calls):
                seen.add(threads())
        assert 1 in seen and threads() == 3
    finally:
        set_threads(before)


def test_a_lone_large_factorisation_stays_with_xla():
    assert "cinnjax" not in cinnjax.fuse(lambda a: jnp.linalg.qr(a)).lower(normal(300, 300)).as_text()


def test_a_gpu_calls_no_library():
    a = jax.ShapeDtypeStruct((200, 200), f32)
    (group,) = partition_of(lax.linalg.cholesky, a, platform="cuda", backend="native").groups
    assert "lapack" not in str(group.module())
    refused = reasons(partition_of(lambda a: jnp.linalg.eigh(a * 1j), a, platform="cuda", backend="native"))
    assert "complex" in refused["eigh"]


def test_without_the_routine_xla_runs_the_factorisation(monkeypatch):
    a = definite(side=90)
    monkeypatch.setattr(libraries, "address", lambda symbol: None)
    lowered = lower_natively(lax.linalg.cholesky, a)
    assert "lapack_dpotrf_ffi" in left_to_xla(lowered)
    assert_close(lowered.compile()(a), np.linalg.cholesky(a), 0, 1e-12)
