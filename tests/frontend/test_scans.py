"""A differentiated scan stacks nothing invariant, and sums no weight's gradient trip by trip."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from cinnjax.jax_ir import jaxprs
from tests.frontend.helpers import partition_of
from tests.support import assert_equal, run_natively, whole_numbers

W, XS = whole_numbers(72, 72) % 2, whole_numbers(7, 3, 72) % 3


def scans(fn, *args):
    """Those that are left. The results must be `jax.jit`'s."""
    assert_equal(run_natively(fn, *args), jax.jit(fn)(*args))
    return [e for e in jaxprs.walk(partition_of(fn, *args).jaxpr.eqns) if e.primitive.name == "scan"]


def products(loops):
    return sum(eqn.primitive.name == "dot_general" for eqn in jaxprs.walk(loops))


def test_a_stack_of_an_invariant_is_a_broadcast_and_the_next_scan_reads_it_once():
    def fn(w, xs):
        _, (ws, hs) = lax.scan(
            lambda h, x: (h * (u := jnp.concatenate([w[0, :9], w[1, 9:]])) + x, (u, h)), xs[0], xs
        )
        return lax.scan(lambda g, pair: (g * pair[0] - pair[1], g), xs[1], (ws, hs), reverse=True), ws

    assert (7, 72) not in {x.aval.shape for eqn in scans(fn, W, XS) for x in (*eqn.invars, *eqn.outvars)}


DRAWS = {
    "random": lambda w: lax.rng_uniform(w, w + 1, ()),
    "random, of constants": lambda w: w + lax.rng_uniform(0.0, 1.0, ()),
    "random, in a loop": lambda w: lax.fori_loop(0, 2, lambda _, x: x + lax.rng_uniform(w, w + 1, ()), w),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_from_xlas_own_generator_is_made_on_every_trip(name):
    fn = lambda w, xs: lax.scan(lambda h, x: (h * 2 + x, DRAWS[name](w)), xs[0], xs)
    assert len({*run_natively(fn, W[0, 0], XS)[1].tolist()}) == len(XS)


def recurrence(u, w, xs):
    def step(h, x):
        a, b = jnp.split(h @ jnp.concatenate([u, w], 1), 2, -1)
        return jnp.clip(a - b + x, -1.5, 1.5), h

    return lax.scan(step, xs[0], xs)[1].sum()


@pytest.mark.parametrize("batched", [False, True])
def test_a_weights_gradient_is_one_product_after_the_loop(batched):
    fn = jax.grad(recurrence, (0, 1))
    args = jnp.eye(72) + jnp.eye(72, k=5), jnp.eye(72, k=-3), XS
    if batched:
        fn, args = jax.vmap(fn), [jnp.stack([x, -x]) for x in args]
    assert products(scans(fn, *args)) == 2


SUMS = {
    "alone": (lambda s, p: (s + p, None), 0),
    "turned": (lambda s, p: (p.T + s, None), 0),
    "read as it grows": (lambda s, p: (s + p, s[0]), 1),
    "whose terms are kept": (lambda s, p: (s + p, p[0]), 1),
    "that is stacked": (lambda s, p: (s + p, s + p), 1),
    "of squares": (lambda s, p: (s + p * p, None), 1),
    "that decays": (lambda s, p: (s / 2 + p, None), 1),
}


@pytest.mark.parametrize("name", SUMS)
def test_only_a_sum_that_nothing_else_sees_leaves_its_loop(name):
    add, inside = SUMS[name]

    def fn(w, xs):
        def step(carry, x):
            total, kept = add(carry[0], carry[1].T @ x)
            return (total, carry[1] - x), kept

        return lax.scan(step, (w, xs[0]), xs, reverse=True)

    assert products(scans(fn, W, XS)) == inside


def test_a_loop_that_reads_no_stack_gains_none():
    fn = lambda w, h: lax.scan(lambda c, _: ((c[0] + c[1].T @ c[1], c[1] + 1), None), (w, h), length=9)[0]
    assert products(scans(fn, W, XS[0])) == 1
