"""Items leave a loop one by one where a carried mask proves that they may, and tables stay shared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cinnjax.ir.graph import Compute
from cinnjax.ir.loops import While, loops, statements
from tests.support import assert_equal, compiled, run_natively, whole_numbers

X = abs(whole_numbers(37, 5, dtype=np.int32)) + 1


def small(x):
    return x[:, 0] < 500


def masked_loop(first=small, following=small, test=small, returns_count=False):
    """As Equinox writes a `while` under `vmap`."""

    def fn(x):
        def step(state):
            count, mask, x = state
            new = x * 2 + x.sum(1, keepdims=True) % 3 + count
            return count + 1, mask & following(new), jnp.where(mask[:, None], new, x)

        count, _, x = lax.while_loop(lambda s: test(s[2]).any() & (s[0] < 7), step, (0, first(x), x))
        return (x, count) if returns_count else x

    return fn


def runs_item_by_item(fn, *args):
    body = compiled(fn, *args).passes["nest"].body
    return any(
        isinstance(s, While) for loop in loops(body) if loop.trips == len(X) for s in statements(loop.body)
    )


LOOPS = {
    "the mask is the condition": (masked_loop(), True),
    "the mask is stricter": (masked_loop(following=lambda x: small(x) & (x[:, 1] < 99)), True),
    "the mask starts too wide": (masked_loop(*[lambda x: x[:, 0] > 0], *[lambda x: x[:, 0] < 5] * 2), False),
    "the mask outlasts the condition": (
        masked_loop(lambda x: x[:, 0] < 9, small, lambda x: x[:, 0] < 9),
        False,
    ),
    "the condition is a neighbour's": (masked_loop(*[lambda x: jnp.roll(small(x), 1)] * 3), False),
    "the count is read": (masked_loop(returns_count=True), False),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_a_mask_of_its_own(name):
    fn, may_leave = LOOPS[name]
    assert runs_item_by_item(fn, X) == may_leave
    assert_equal(run_natively(fn, X, whole=True), jax.jit(fn)(X))


def test_indices_that_every_item_shares_are_computed_once():
    def fn(x, table):
        shared = jnp.broadcast_to(table, (len(x), len(table)))
        return jnp.take_along_axis(x, jnp.where(shared > 4, shared - 5, shared * 2 % 5), 1)

    table = np.arange(9, dtype=np.int32)
    nodes = compiled(fn, X, table).passes["simplify"].nodes

    large = [
        node.body.op for node in nodes if isinstance(node, Compute) and node.results[0].size > len(table)
    ]
    assert large.count("select") <= 1 and set(large) <= {"load", "select", "const"}
    assert_equal(run_natively(fn, X, table, whole=True), jax.jit(fn)(X, table))
