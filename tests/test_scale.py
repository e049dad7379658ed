"""Long programs, and arrays and index spaces beyond 2^31 elements."""

import cProfile
import gc
import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cinnjax
from cinnjax.ir.expr import Expr
from tests.support import assert_equal, lower_natively, run_natively, run_python, whole_numbers

X = whole_numbers(16, 64, dtype=np.int32)


def chain(xp, x, equations):
    y = x
    for k in range(equations // 2):
        y = y * x + k
    return y


def reductions(xp, x, equations):
    for k in range(equations // 5):
        x = (x - x.max(k % 2, keepdims=True)) * 3 + k
    return x


def lowering_cost(program, equations):
    """In function calls, which unlike seconds are the same in every run."""
    fused = cinnjax.fuse(lambda x: program(jnp, x, equations), backend="native")
    traced = fused.trace(X)
    with cProfile.Profile() as profile:
        lowered = traced.lower()
    assert "@cinnjax" in lowered.as_text()
    assert_equal(lowered.compile()(X), program(np, X, equations))
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("program, equations", [(chain, 400), (reductions, 100)])
def test_ten_times_the_equations_take_ten_times_the_work_and_no_recursion(program, equations):
    lowering_cost(program, 10)  # imports the compiler
    assert lowering_cost(program, 10 * equations) < 12 * lowering_cost(program, equations)


def peak_bytes(equations):
    tracemalloc.start()
    try:
        assert "@cinnjax" in lower_natively(lambda x: chain(jnp, x, equations), X[1:]).as_text()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_compilers_memory_grows_linearly():
    # In a process of its own: a table that earlier work filled counts in full whenever it is resized.
    script = "from tests.test_scale import peak_bytes; print(*map(peak_bytes, (10, 300, 3000)))"
    _, short, long = map(int, run_python(script).split())
    assert long < 12 * short


def test_a_compile_leaves_no_expression_behind():
    def program(x, k):
        y = jax.nn.softmax(x[:, ::-1] / k, axis=0)[x[0] % 16]
        return jnp.cumsum(jnp.pad(y, 1).T, 1), lax.scan(lambda c, row: (c * k + row, c), x[0], x), y @ y.T

    def expressions_after(k):
        assert "@cinnjax" in lower_natively(lambda x: program(x, k), X).as_text()
        while gc.collect():
            pass
        return {id(x) for x in gc.get_objects() if type(x) is Expr}

    before = expressions_after(3)
    assert expressions_after(5) <= before


def test_an_index_space_beyond_32_bits():
    a, b = whole_numbers(70_001, dtype=np.int32), whole_numbers(65_537, seed=1, dtype=np.int32)

    def fn(a, b):
        flat = (a[:, None] * b).reshape(-1)
        return flat.sum(), flat[2**32 + 5 :: 1001], flat.reshape(len(b), len(a))[-1]

    total, strided, last = run_natively(fn, a, b, whole=True)

    at = np.arange(2**32 + 5, len(a) * len(b), 1001)
    assert_equal((total, strided), (a.sum() * b.sum(), a[at // len(b)] * b[at % len(b)]))
    assert_equal(last, np.outer(a[-2:], b).ravel()[-len(a) :])


@pytest.mark.linux
def test_an_array_beyond_2_to_the_31_elements():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30:
        pytest.skip("needs 12 GiB of memory")
    a, b = whole_numbers(33_001, dtype=np.uint8), whole_numbers(65_537, seed=1, dtype=np.uint8)
    rows, columns = np.int32([0, 32_767, 32_768, 33_000]), np.int32([5, 65_536, 0, 65_536])

    def read(x, rows, columns):
        sums = x.sum(0, dtype=np.uint8), x.sum(1, dtype=np.uint8)
        return *sums, x[rows, columns], x[rows], x[:, -1], lax.dynamic_index_in_dim(x, rows[-1], 0, False)

    x = run_natively(lambda a, b: a[:, None] * b, a, b)
    assert x.size > 2**31
    got = run_natively(read, x, rows, columns, whole=True)
    sums = a.sum(dtype=np.uint8) * b, a * b.sum(dtype=np.uint8)
    assert_equal(got, (*sums, a[rows] * b[columns], a[rows, None] * b, a * b[-1], a[-1] * b))

    x = run_natively(lambda x, *at: x.at[at].add(1), x, rows, columns, donate_argnums=0)
    assert_equal(np.asarray(jax.device_get(x))[rows, columns], a[rows] * b[columns] + 1)
