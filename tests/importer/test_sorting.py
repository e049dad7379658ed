"""Sorts and selections that run in our kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cinnjax
from cinnjax import libraries
from cinnjax.policy.plan import Plan
from cinnjax.policy.sorting import Method
from tests.frontend.helpers import partition_of, reasons
from tests.fuzz.guard import guarded
from tests.support import (
    SPECIAL,
    bf16,
    compiles,
    f32,
    f64,
    i32,
    left_to_xla,
    lower_natively,
    normal,
    run_natively,
    run_on_threads,
    whole_numbers,
)


def hard(*shape, dtype=f32, seed=0):
    """Many ties, the type's extremes, and neighbours that differ in their last bit."""
    rng = np.random.default_rng(seed)
    if dtype is bool:
        return rng.random(shape) < 0.5
    unsigned = f"uint{8 * np.dtype(dtype).itemsize}"
    anything = rng.integers(0, np.iinfo(unsigned).max, shape, unsigned, endpoint=True)
    if jnp.issubdtype(dtype, jnp.floating):
        few = np.concatenate([SPECIAL, -SPECIAL]).astype(dtype)
        # XLA keeps the payloads of only these types' NaNs.
        anything = anything if dtype in (f32, f64) else normal(*shape, dtype=dtype).view(unsigned)
    else:
        few = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    close = np.asarray(5, dtype).view(unsigned) + rng.integers(0, 4, shape, unsigned)
    kinds = [anything, close, rng.choice(few.view(unsigned), shape)]
    return np.choose(rng.integers(0, 3, shape), kinds).view(dtype)


def assert_same_bits(fn, *args, method=None):
    """Compares with XLA, between guard pages. Returns the methods taken, and the C functions called."""
    with jax.enable_x64(), compiles() as made, guarded():
        plan = Plan(sort_method=(method,))
        got = jax.block_until_ready(run_natively(fn, *args, whole=True, plan=plan))
        want = jax.jit(fn)(*args)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(*(np.asarray(x).reshape(-1).view(np.uint8) for x in (ours, theirs)))
    methods = [Method(answer) for compiled in made for answer in compiled.plan.sort_method]
    assert method is None or method in methods
    return methods, {symbol for compiled in made for symbol in compiled.calls[0].imports}


@pytest.mark.parametrize(
    "dtype", [f32, f64, bf16, np.float16, i32, np.uint32, np.int64, np.uint64, np.int8, bool]
)
def test_long_rows_of_any_type_come_in_jaxs_order(dtype):
    fn = lambda x: (jnp.sort(x), jnp.argsort(x), lax.top_k(x, 700), lax.top_k(x, 500)[0])
    methods, _ = assert_same_bits(fn, hard(2, 4100, dtype=dtype))
    assert methods[:2] == [Method.LIBRARY] * 2


def test_floats_alone_are_sorted_in_words_of_their_own_size():
    assert assert_same_bits(jnp.sort, hard(9, 300))[1] == {"numpy_sort_int32"}


@pytest.mark.parametrize("method", [Method.RANKS, Method.LIBRARY])
def test_several_keys_and_payloads_along_a_middle_axis(method):
    types = bool, f64, np.int16, np.uint64, f32
    arrays = [hard(2, 70, 3, dtype=dtype, seed=n) for n, dtype in enumerate(types)]
    assert_same_bits(lambda *xs: lax.sort(xs, 1, num_keys=4), *arrays, method=method)


def test_complex_numbers_are_ordered_by_their_real_parts_first():
    z = (whole_numbers(3, 200) + 1j * whole_numbers(3, 200, seed=1)).astype(np.complex64)
    assert_same_bits(lambda z: (jnp.sort(z), lax.sort_key_val(z.real, z)), z)


def test_an_unstable_sort_keeps_equal_keys_in_order_too():
    x = whole_numbers(3, 500)
    got = run_natively(lambda x: jnp.argsort(x, stable=False), x, whole=True)
    np.testing.assert_array_equal(got, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("method", Method)
def test_each_method_finds_a_head_and_a_tail(method):
    fn = lambda x, y: (lax.top_k(x, 5), jnp.argsort(x)[:, -3:], jnp.sort(y)[:, 1:4])
    x = hard(3, 403)
    x[1], x[2, :400] = np.nan, -np.inf
    assert_same_bits(fn, x, hard(3, 403, dtype=np.uint16), method=method)


PARTS = {
    "head": lambda x: jnp.argsort(x)[:, :20],
    "descending head": lambda x: (-jnp.sort(-x)[:, :9], jnp.argsort(x, descending=True)[:, :9]),
    "both ends": lambda x: (jnp.sort(x)[:, :30], jnp.sort(x)[:, -30:]),
    "median": lambda x: jnp.median(jnp.nan_to_num(x, posinf=1, neginf=1), -1),
    "quantiles": lambda x: jnp.quantile(jnp.nan_to_num(x), f32([0.05, 0.5, 0.95]), -1, method="higher"),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_sort_of_which_little_is_read_selects(name):
    methods, _ = assert_same_bits(PARTS[name], hard(3, 5001))
    assert methods[0] in (Method.GROUPS, Method.SELECTION)


def test_a_rank_that_the_data_choose_needs_the_whole_sort():
    methods, _ = assert_same_bits(lambda x, n: jnp.sort(x)[n], hard(5001), i32(4321))
    assert methods == [Method.LIBRARY]


def test_selection_withstands_rows_that_defeat_its_pivots():
    n = np.arange(6400, dtype=i32)
    rows = np.stack([n, -n, n * 0, n % 2, n % 64, np.where(n % 64, n, -n), abs(n - 3200), i32(n == 7)])
    assert_same_bits(lambda x: jnp.sort(x)[:, 100::1500], rows, method=Method.SELECTION)


def test_ranks_need_one_sort():
    fn = lambda x: (jnp.argsort(jnp.argsort(x, 0), 0), jnp.argsort(jnp.argsort(x, descending=True)))
    assert len(assert_same_bits(fn, hard(50, 60))[0]) == 2


def test_a_permutation_along_another_axis_is_sorted_like_any_array():
    assert len(assert_same_bits(lambda x: jnp.argsort(jnp.argsort(x, 0), 1), hard(40, 40))[0]) == 2


def test_sorts_run_inside_loops_branches_and_gradients():
    def item(x, trips):
        step = lambda c, n: (
            lax.cond(n % 2, jnp.sort, lambda c: c * 2, jnp.roll(c, 3) - c),
            jnp.argsort(c)[:2],
        )
        x, heads = lax.scan(step, x, jnp.arange(7))
        return heads, lax.fori_loop(0, trips, lambda _, c: jnp.sort(c[::-1] % 7 - c), x)

    def fn(x, trips):
        return jax.vmap(item)(x, trips), jax.grad(lambda x: (jnp.sort(x) * x).sum())(x)

    assert assert_same_bits(fn, whole_numbers(9, 130), np.arange(9) % 3)[1]


def long_rows():
    fn = lambda x, y, z: (jnp.sort(x), jnp.argsort(y), jnp.sort(z))
    return sorted(assert_same_bits(fn, hard(70_001), hard(12_289), hard(8193, dtype=np.int64))[1])


def test_one_long_row_is_shared_by_any_number_of_threads():
    assert "cinnjax_sort_i32" in long_rows()
    assert "cinnjax_sort_i64" in run_on_threads(long_rows, threads=7)


def test_a_gpu_leaves_a_long_sort_to_xla():
    refused = reasons(partition_of(lambda x: jnp.sort(x), normal(5000), platform="cuda", backend="native"))
    assert "long axis" in refused["sort"]


def test_without_numpys_sort_long_rows_stay_with_xla(monkeypatch):
    x = normal(3, 5000)
    monkeypatch.setattr(libraries, "address", lambda symbol: None)
    assert "sort" in left_to_xla(lower_natively(lambda x: jnp.sort(x * x), x))
    np.testing.assert_array_equal(run_natively(jnp.sort, x[:, :99], whole=True), np.sort(x[:, :99]))


def test_a_cached_kernel_whose_function_has_gone_is_not_run(monkeypatch):
    x, fused = normal(500, 301), lambda: cinnjax.fuse(lambda x: jnp.sort(x), backend="native")
    assert "numpy_sort_int32" in fused().lower(x).as_text()
    monkeypatch.setattr(libraries, "address", lambda symbol: None)
    assert "numpy_sort_int32" not in fused().lower(x).as_text()
    np.testing.assert_array_equal(fused()(x), np.sort(x))
