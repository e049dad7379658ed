"""Sums with a mostly zero array keep their association, though they are done in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cinnjax.report.kernels import scratch_bytes
from tests.support import assert_equal, assert_same, bf16, compiled, f32, i32, lower_natively, run_natively

SUMS = {
    "gradient": lambda z, i, j, u: jax.grad(lambda y: u * (y[i] - y[j]))(z),
    "chain": lambda z, i, j, u: z.at[i].add(u).at[j].add(-u),
    "set_then_add": lambda z, i, j, u: z.at[i].set(u).at[j].add(-u),
    "two_sets": lambda z, i, j, u: z.at[i].set(u) + z.at[j].set(-u),
    "deep_on_the_right": lambda z, i, j, u: z.at[i].set(2) + (z.at[i].set(u) + z.at[j].set(-u)),
    "deep_on_both_sides": lambda z, i, j, u: z.at[i].set(u).at[j].add(-u) + z.at[j].set(u).at[i].add(-u),
    "windows": lambda z, i, j, u: (
        lax.dynamic_update_slice(z, jnp.full(3, u), [i]) + lax.dynamic_update_slice(z, jnp.full(4, -u), [j])
    ),
    "scatter_on_top": lambda z, i, j, u: z.at[i].set(2 * u).at[jnp.array([i, j, 9999])].add(-u),
}


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("name", SUMS)
def test_updates_that_cancel_leave_the_array_that_they_are_added_to(name, dtype):
    fn = lambda x, *rest: x + SUMS[name](jnp.zeros_like(x), *rest)
    args = jnp.ones(1003, dtype), i32(5), i32(5), jnp.asarray(2.0**27, dtype)

    assert_equal(run_natively(fn, *args, whole=True), fn(*args))


TALLIES = {
    "plain": lambda x, tally, p: x + tally,
    "in a loop": lambda x, tally, p: lax.fori_loop(0, 7, lambda _, y: y + tally, x),
    "in an arm": lambda x, tally, p: lax.cond(p, lambda: x + tally, lambda: x),
    "selected": lambda x, tally, p: x + jnp.where(p, tally, jnp.zeros_like(x)),
}


@pytest.mark.parametrize("dtype", [f32, np.float16, bf16])
@pytest.mark.parametrize("name", TALLIES)
def test_repeated_indices_are_summed_first_wherever_jit_sums_them_first(name, dtype):
    fn = lambda x, at, ones, p: TALLIES[name](x, jnp.zeros_like(x).at[at].add(ones), p)
    absorbs_one = 2 / float(jnp.finfo(dtype).eps)
    args = jnp.full(4000, absorbs_one, dtype), i32([3, 5] * 4 + [3, 3, 9999]), jnp.ones(11, dtype), np.True_

    assert_equal(run_natively(fn, *args, whole=True), jax.jit(fn)(*args))


def test_updates_that_may_meet_need_no_dense_array_in_a_batched_loop():
    def fn(x, places, u):
        step = lambda x, at: (x + SUMS["gradient"](jnp.zeros_like(x), *at, u), None)
        return lax.scan(step, x, places)[0]

    batched, rng = jax.vmap(fn, (0, 0, None)), np.random.default_rng(0)
    args = np.ones((3, 50_000), f32), rng.integers(0, 9, (3, 8, 1), i32).repeat(2, 2), f32(1e8)

    assert_equal(run_natively(batched, *args, whole=True), args[0])
    assert lower_natively(batched, *args).compile().memory_analysis().temp_size_in_bytes < 50_000


DESCENTS = {
    "minus": lambda x, g, rate: x - 0.5 * g,
    "plus a negative": lambda x, g, rate: -0.5 * g + x,
    "plus": lambda x, g, rate: x + g * 2,
    "at a given rate": lambda x, g, rate: x - rate * -(g / 4),
    "unscaled": lambda x, g, rate: x - g,
}


@pytest.mark.parametrize("name", DESCENTS)
@pytest.mark.parametrize("rate", [0.25, np.inf])
def test_a_step_of_descent_on_a_table_has_no_dense_gradient(name, rate):
    def step(x, at, u, rate):
        return DESCENTS[name](x, jax.grad(lambda x: (x[at] * u).sum())(x), rate)

    table = jnp.full((5000, 4), 2.0**24).at[:9].set(-0.0)
    args = table, i32([30, 5, 30, 30, 30, 9999, -1]), jnp.ones((7, 4)), f32(rate)

    assert scratch_bytes(compiled(step, *args)) < table.nbytes / 8
    assert_same(run_natively(step, *args, whole=True), step(*args))


@pytest.mark.parametrize(
    "rate, count, row, is_invariant, in_place",
    [
        (-0.5, 500, 1, False, True),
        (-0.5, 2000, 1, False, False),
        (-0.5, 2000, 16, False, True),
        (-0.5, 100, 1, True, True),
        (-0.5, 800, 1, True, False),
        (0.5, 100, 1, True, False),
    ],
)
def test_updates_are_not_gone_over_again_and_again_where_one_dense_pass_is_quicker(
    rate, count, row, is_invariant, in_place
):
    def fn(x, at, u):
        sparse = jnp.zeros_like(x).at[at].add(u)
        step = lambda _, x: x + rate * sparse
        return lax.fori_loop(0, 200, step, x) if is_invariant else step(0, x)

    args = np.ones((20_000, row), f32), np.zeros(count, i32), np.ones((count, row), f32)
    assert compiled(fn, *args).plan.add_in_place == (in_place,)


@pytest.mark.parametrize("name", ["minus", "plus", "gradient"])
def test_updates_are_added_to_a_constant(name):
    x, zeros = np.arange(250, dtype=f32), lambda: jnp.zeros(250)

    def fn(i, j, u):
        if name in SUMS:
            return x + SUMS[name](zeros(), i, j, u)
        return DESCENTS[name](x, zeros().at[jnp.stack([i, j])].add(u), None)

    args = i32(3), i32(7), f32(4)
    assert_equal(run_natively(fn, *args, whole=True), fn(*args))
