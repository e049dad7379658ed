"""Rows, segments and windows keep their meaning when their loops run in lanes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cinnjax.ir.loops import Binding, Dependence, For, loops
from tests.support import (
    VECTOR_BITS,
    assert_close,
    assert_equal,
    compiled,
    cpu_with,
    host_with,
    run_natively,
    whole_numbers,
)


def test_short_rows_that_a_loop_only_reads_are_transposed_once():
    def fn(points):
        step = lambda nearest, _: (jnp.minimum(nearest, abs(points - points[nearest.argmax()]).sum(1)), None)
        return lax.scan(step, jnp.full(len(points), 99.0), length=9)[0]

    points = jnp.asarray(whole_numbers(1001, 3))

    program = compiled(fn, points).program
    (trips,) = [
        loop for loop in program.body if isinstance(loop, For) and loop.dependence is Dependence.SERIAL
    ]

    assert not any(offset.axes for offset in trips.reads[program.inputs[0]])  # only the one point
    assert_equal(run_natively(fn, points, whole=True), fn(points))


@pytest.mark.parametrize("vector_bits", VECTOR_BITS)
@pytest.mark.parametrize("length", [2, 3, 5, 6, 7, 10, 12, 15, 16, 24, 37])
def test_rows_of_any_length_pass_through_tiles_and_back(length, vector_bits):
    x = whole_numbers(203, length)
    with host_with(vector_bits):
        assert_equal(run_natively(lambda x: x.cumsum(1), x, whole=True), x.cumsum(1))


@pytest.mark.parametrize("order", [np.sort, lambda owners: owners])
def test_segments_sum_alike_whether_or_not_they_are_sorted(order):
    owners = order(np.random.default_rng(0).integers(-2, 60, 5003, dtype=np.int32))
    fn = lambda x, owners: jax.ops.segment_sum(jnp.exp2(x % 3), owners, 57)
    x = whole_numbers(5003)

    assert_equal(run_natively(fn, x, owners, whole=True), fn(x, owners))


def test_overlapping_windows_of_a_scatter_are_written_in_order():
    def fn(x, a, b, starts):
        windows = jnp.stack([a * a + 1, abs(b) * 3], 1)
        return lax.scatter(x, starts[:, None], windows, lax.ScatterDimensionNumbers((1,), (), (0,)))

    args = whole_numbers(70), whole_numbers(64), whole_numbers(64, seed=2), np.arange(64, dtype=np.int32)

    assert_equal(run_natively(fn, *args, whole=True), fn(*args))


def test_a_rank_one_update_has_lanes_along_its_rows_though_its_factors_are_costly():
    def fn(matrix, x, y):
        factors = jnp.exp(x) * jnp.tanh(x)
        return matrix + factors[:, None] * y, factors + 1

    args = whole_numbers(64, 64), whole_numbers(64) / 9, whole_numbers(64, seed=1)
    made = compiled(fn, *args, target=cpu_with(256, threads=2))

    assert 1 in made.plan.distribute
    assert not any(loop.binding is Binding.TRANSPOSE for loop in loops(made.program.body))
    assert_close(run_natively(fn, *args, whole=True), jax.jit(fn)(*args), 1e-5, 1e-5)


def test_without_mask_registers_only_the_tail_of_a_long_body_is_masked():
    fn, x = lambda x: (y := jnp.sin(x) * jnp.cos(x), y > 0, y.sum()), whole_numbers(1003)
    avx2 = replace(cpu_with(256, threads=1), features="+avx,+avx2,+fma")

    (call,) = compiled(fn, x, target=avx2).calls

    assert "masked.store" not in call.llvm
