"""Equal layers become equal pieces, which compile once, where the cuts between them cost next to nothing."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import programs
from cinnjax import pipeline
from cinnjax.frontend.repeats import repeats
from cinnjax.policy import partition as limits
from tests.frontend.helpers import partition_of
from tests.support import assert_close, normal, run_natively


@given(st.integers(0, 30), st.integers(9, 40), st.integers(2, 6), st.integers(0, 30))
def test_a_repeat_is_found_between_other_items(before, period, times, after):
    items = [*range(100, 100 + before), *[*range(period)] * times, *range(200, 200 + after)]
    best = repeats(items)[0]
    assert (best.start, best.stop, best.period) == (before, before + period * times, period)


def test_nothing_is_found_where_equal_runs_are_not_neighbours():
    assert not repeats([*range(20), *range(100, 150), *range(20)]) and not repeats([])


def layers(x, weights):
    mask = jnp.arange(x.shape[1]) % 3 > 0
    for up, down in weights:
        h = jax.nn.gelu(jax.nn.standardize(x) @ up)
        x = x + jnp.where(mask, jax.nn.softmax(h) @ down, 0)
    return x.sum(0)


def shapes(rows, width, depth):
    array = lambda *shape: jax.ShapeDtypeStruct(shape, np.float32)
    return array(rows, width), [(array(width, width), array(width, width))] * depth


def test_twelve_layers_compile_hardly_more_than_four():
    def compiled_equations(depth):
        groups = partition_of(layers, *shapes(256, 1024, depth)).groups
        distinct = {group.module().operation.get_asm(): len(group.equations) for group in groups}
        assert len(groups) >= depth
        return sum(distinct.values())

    assert compiled_equations(12) == compiled_equations(4) < 12 * 30 / 2


@pytest.mark.parametrize("rows, width", [(4, 8), (100_000, 8)], ids=["tiny", "bound by memory"])
def test_layers_stay_together_where_a_cut_would_show(rows, width):
    assert len(partition_of(layers, *shapes(rows, width, 6), backend="native").groups) == 1


def test_pieces_that_share_code_each_get_their_own_arrays(monkeypatch):
    monkeypatch.setattr(limits, "_REPEAT_SHARE", 100)
    args = normal(6, 8), [(normal(8, 8, seed=n), normal(8, 8, seed=n + 9)) for n in range(7)]

    with mock.patch.object(pipeline, "compile", wraps=pipeline.compile) as compile:
        result = run_natively(layers, *args)

    assert 0 < compile.call_count <= 4 < len(partition_of(layers, *args, backend="native").groups)
    assert_close(result, jax.jit(layers)(*args), rtol=1e-5, atol=1e-5)


def test_a_step_over_equal_arrays_is_not_cut_where_pieces_would_read_them_again():
    with programs.built(*programs.names(["pointwise/adam_update"])) as (fn, args):
        groups = partition_of(fn, *args).groups
    arrays = [var for group in groups for var in (*group.inputs, *group.outputs) if var.aval.ndim]
    assert len(arrays) == len(set(arrays)) > 0
