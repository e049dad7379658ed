"""What XLA would drop or share is gone before groups are formed, and nothing else is."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

import cinnjax
from cinnjax.frontend.cleanup import clean_up
from cinnjax.frontend.flatten import flatten
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.options import Options
from tests.frontend.helpers import partition_of
from tests.support import assert_same, run_natively, whole_numbers

X = whole_numbers(6, 8)


def operations(fn, *args):
    """How often each primitive is left. Their results must be `jax.jit`'s."""
    assert_same(run_natively(fn, *args), jax.jit(fn)(*args))
    eqns = partition_of(fn, *args).jaxpr.eqns
    return collections.Counter(eqn.primitive.name for eqn in jaxprs.walk(eqns))


READS = {
    "slice": lambda a, b: jnp.concatenate([a, b], 1)[1:, 1:7:2],
    "two of three": lambda a, b: jnp.concatenate([b, a, -a])[7:15],
    "split": lambda a, b: jnp.split(jnp.concatenate([b, a]), [7])[1],
    "unstack": lambda a, b: jnp.unstack(jnp.stack([b, a], 1), axis=1)[1],
    "index": lambda a, b: jnp.stack([a, b], -1)[..., 0],
    "constant index": lambda a, b: jnp.stack([b, a])[jnp.int32(-1)],
    "clamped": lambda a, b: lax.dynamic_slice(jnp.concatenate([b, a]), (99, 0), (3, 8)),
    "transposed": lambda a, b: jnp.concatenate([a, b]).T[:, :6],
    "reversed": lambda a, b: jnp.concatenate([b, a])[::-1][:5],
    "nested": lambda a, b: jnp.stack([jnp.concatenate([b, a]), jnp.tile(b, (2, 1))])[0][None][:, 6:],
    "inside padding": lambda a, b: jnp.pad(jnp.concatenate([a, b]), 2)[2:8, 3:-2],
    "only padding": lambda a, b: lax.pad(b, a[0, 0], [(2, 0, 0), (0, 0, 0)])[:2],
    "known choice": lambda a, b: jnp.where(jnp.int32(2) > 1, a, b),
    "known branch": lambda a, b: lax.switch(jnp.int32(7), [lambda: b, lambda: a]),
}


@pytest.mark.parametrize("name", READS)
def test_a_piece_that_nothing_reads_is_not_computed(name):
    assert "cumsum" not in operations(lambda x: READS[name](x * 2, x.cumsum(0)) + 1, X)


def test_the_head_of_a_partition_needs_no_sort_of_its_tail():
    assert operations(lambda x: jnp.partition(x * x, 2, 0)[:2], X)["top_k"] == 1


def random_views(seed, x):
    rng, values = np.random.default_rng(seed), [x]
    for _ in range(12):
        x = values[-1] if rng.random() < 0.8 else values[rng.integers(len(values))]
        axis = int(rng.integers(x.ndim))
        start, stop = sorted(map(int, rng.choice(x.shape[axis] + 1, 2, replace=False)))
        edges = [
            (int(rng.integers(1 - n, 3)), int(rng.integers(3)), int(rng.random() < 0.1)) for n in x.shape
        ]
        steps = [
            lax.concatenate([x, lax.slice_in_dim(x, start, start, axis=axis), x + 100, x - 100], axis),
            jnp.stack([x + 200, x, x - 200], axis) if x.ndim < 4 else x,
            lax.pad(x, np.int32(-7), edges),
            lax.transpose(x, rng.permutation(x.ndim)),
            lax.rev(x, [axis]),
            jnp.expand_dims(jnp.squeeze(x), 0),
            lax.slice_in_dim(x, start, stop, int(rng.integers(1, 4)), axis),
            lax.slice_in_dim(x, start, start + 1, axis=axis),
            lax.dynamic_slice_in_dim(x, jnp.int32(rng.integers(-9, 9)), stop - start, axis),
            jnp.split(x, [start, stop], axis)[1],
            jnp.unstack(x, axis=axis)[start] if x.ndim > 1 else x,
        ]
        values.append(steps[rng.integers(len(steps))])
    return values


@pytest.mark.parametrize("seed", range(20))
def test_random_views_of_joins_keep_their_elements_and_types(seed):
    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    before = jax.make_jaxpr(lambda x: random_views(seed, x))(x)

    after = clean_up(flatten(before, Options(), "cpu"))

    jax.extend.core.check_jaxpr(compat.opened(after)[0])
    assert after.out_avals == before.out_avals
    assert_same(*(jax.jit(core.jaxpr_as_fun(jaxpr))(x) for jaxpr in (after, before)))


def test_a_weak_piece_of_a_strong_array_is_strong():
    fn = lambda x: lax.concatenate([jnp.full(3, 2.0), x[0]], 0)[:3]
    before = jax.make_jaxpr(fn)(X)
    assert clean_up(flatten(before, Options(), "cpu")).out_avals == before.out_avals


def test_keys_are_sliced_and_merged_like_any_array():
    def fn(key):
        keys = jnp.stack([jax.random.fold_in(key, 1), jax.random.fold_in(key, 2), key])
        return jax.random.bits(keys[0], (9,)), jax.random.bits(jax.random.fold_in(key, 1), (9,)) + 1

    found = operations(fn, jax.random.key(0))
    assert found["random_fold_in"] == found["random_bits"] == 1


def step(carry):
    """The first needs the second only by way of a later trip. Nothing needs the third."""
    i, first, second, third = carry
    return i + 1, first + second, second * 2, third.cumsum(0) + first


DEAD = {
    "while": lambda x: lax.while_loop(lambda c: c[0] < 3, step, (0, x, x + 1, x.cumsum(1))),
    "batched while": jax.vmap(lambda x: lax.while_loop(lambda c: c[0] < x[0], step, (0.0, x, x, x))),
    "scan": lambda x: lax.scan(lambda c, y: (step(c), y.cumsum()), (0, x, x + 1, x), x)[0],
    "branch": lambda x: lax.cond(x[0, 0] > 0, step, lambda c: c, (0, x, x, x.cumsum(1))),
    "branch in a loop": lambda x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: lax.cond(c[0] > 0, step, lambda c: (1, *c[1:]), c), (0, x, x, x)
    ),
    "sort": lambda x: lax.sort((x, x * 2, x.cumsum(0))),
}


@pytest.mark.parametrize("name", DEAD)
def test_results_that_only_a_dead_piece_needs_are_dropped_inside_their_operation(name):
    def fn(x):
        results = DEAD[name](x)
        return jnp.stack([results[1], results[-1]])[0]

    assert "cumsum" not in operations(fn, X)


def test_a_loop_with_an_effect_keeps_it_and_what_it_shows():
    shown = []

    def body(carry):
        jax.debug.callback(lambda x: shown.append(float(x)), carry[2].sum(), ordered=True)
        return step(carry)

    def fn(x):
        lax.while_loop(lambda c: c[0] < 2, body, (0, x, x, x))
        return x * 2

    assert "cumsum" not in operations(fn, X)
    jax.effects_barrier()
    assert shown == [X.sum(), 2 * X.sum()] * 2


def test_one_search_serves_all_tables():
    knots = np.arange(-9, 10, dtype=np.float32)
    one, three = (
        operations(lambda x, n=n: [jnp.interp(x, knots.copy(), k * knots) for k in range(n)], X)
        for n in (1, 3)
    )
    assert one["scan"] + one["while"] == three["scan"] + three["while"] == 1


def test_loops_are_merged_if_they_differ_only_in_dead_carries():
    def fn(x):
        loop = lambda third: lax.while_loop(lambda c: c[0] < 3, step, (0, x, x, third))[1]
        return loop(x) + loop(-x)

    assert operations(fn, X)["while"] == 1


@pytest.mark.parametrize(
    "one, other",
    [(0.0, -0.0), (2.0, 3.0), (np.float32([1] * 7 + [0.0]), np.float32([1] * 7 + [-0.0]))],
    ids=["zeros", "literals", "constants"],
)
def test_loops_that_differ_in_one_number_are_not_merged(one, other):
    fn = lambda x: [lax.fori_loop(0, 3, lambda _, x, k=k: x * k, x) for k in (one, other)]
    assert operations(fn, X)["scan"] == 2


def test_work_after_equal_library_calls_is_merged():
    found = operations(lambda x: [jnp.fft.ifft(x).real.max(0) + k for k in range(2)], X)
    assert found["fft"] == found["reduce_max"] == 1


@pytest.mark.parametrize("prevent_cse, times", [(True, 2), (False, 1)])
def test_a_checkpoint_is_recomputed_if_it_asks_to_be(prevent_cse, times):
    f = jax.checkpoint(lambda x: (x.cumsum(0) ** 2).sum(), prevent_cse=prevent_cse)
    eqns = partition_of(jax.value_and_grad(f), X).jaxpr.eqns
    assert sum(e.primitive.name == "cumsum" and not e.params["reverse"] for e in eqns) == times


def test_what_may_have_a_hidden_effect_runs_as_often_as_it_is_written():
    calls = []
    count = lambda x: jax.pure_callback(lambda x: calls.append(1) or x, x, x)
    hidden = core.Primitive("hidden")
    hidden.def_abstract_eval(lambda x: x)
    mlir.register_lowering(
        hidden, functools.partial(mlir.lower_fun(count, multiple_results=False))
    )  # which cannot be opened
    draw = lambda: lax.rng_uniform(0.0, 1.0, X.shape)
    fn = lambda x: (hidden.bind(x) + hidden.bind(x), draw() - draw())

    names = [eqn.primitive.name for eqn in partition_of(fn, X).jaxpr.eqns]

    assert names.count("hidden") == names.count("rng_uniform") == 2
    assert cinnjax.fuse(fn, backend="native")(X)[1].any()
