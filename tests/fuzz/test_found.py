"""Faults that the fuzzer and JAX's harnesses have found, each cut down to a few lines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.fuzz.check import check, data
from tests.support import SPECIAL, assert_equal, assert_same, normal, run_natively


def agrees(program, *inputs, **options):
    options = {"x64": False, "vector_bits": 256, "threads": 2, "guard": True} | options
    assert "all" in check(program, list(inputs), backend="native", **options)


def floats(*shape, seed=0):
    return data(shape, "float32", 9, seed)


def integers(*shape, seed=0):
    return data(shape, "int32", 9, seed)


def test_a_donated_input_that_becomes_no_output_is_not_written():
    agrees(lambda x, at: x.at[at].add(1).max(0), floats(40, 30), integers(5), donate=(0,))


def test_a_tile_serves_the_blocks_of_a_loop_inside_it():
    def item(x):
        return lax.fori_loop(0, 32, lambda i, c: c.at[i].max(c[i - 1] + 1), x.min(1))

    agrees(jax.vmap(item), floats(32, 32, 32), l2_bytes=1 << 14)


def test_a_bitcast_of_booleans():
    agrees(lambda x: lax.bitcast_convert_type(x > 0, jnp.bool_), floats(3))


def test_a_gather_that_moves_out_of_a_loop_takes_its_indices_along():
    def item(x, weights):
        return x[x[0] % 32] * weights

    agrees(jax.vmap(item, (1, None)), integers(32, 279), integers(7), vector_bits=128)


def test_a_group_whose_results_are_the_whole_state_of_xlas_loop():
    step = lambda state: (lax.optimization_barrier(state[0]) * 2, state[1] + 1)
    program = lambda x: lax.while_loop(lambda state: state[1] < 3, step, (x, jnp.int32(0)))

    assert_equal(run_natively(program, floats(5), deny=["optimization_barrier"]), (floats(5) * 8, 3))


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "uint8", "float32"])
@pytest.mark.parametrize("size", [12, 240])
def test_a_table_of_constants(size, dtype):
    numbers = np.r_[SPECIAL, normal(size - len(SPECIAL)) * 100].reshape(3, -1)
    table = numbers > 0 if dtype == "bool" else np.asarray(jnp.asarray(numbers).astype(dtype))

    assert_same(run_natively(lambda at: jnp.asarray(table)[at], np.arange(3)), table)
