"""Programs that between them meet every question of a plan, and are right whatever the answers."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from cinnjax.policy.plan import Plan
from cinnjax.target import Gpu
from tests import plans
from tests.support import assert_equal, compiled, compiles, host_with, run_natively, whole_numbers


def rows(x):
    centred = x - x.max(1, keepdims=True)
    return centred.sum(0), centred * centred.min(1, keepdims=True), x.cumsum(1)


def pieces(x):
    joined = jnp.concatenate([x[5:], x[:5] * 2])
    return jnp.roll(x, 3) + joined, x.reshape(-1, 3).sum(1), x.at[:40].set(1) * 2, x.sum()


def orders(x):
    return lax.top_k(x[:90], 2), x.cumsum()


def short_loop(x):
    return lax.fori_loop(0, 3, lambda _, x: x * 2 - x[::-1], x)


def products(a, b):
    return (a @ b).T + 1


def wide_products(x, w):
    bytes_product = lax.dot(x[:8].astype("int8"), w[:, :16].astype("int8"), preferred_element_type="int32")
    return (x.reshape(3, 7, -1)[:, 1:] @ w).sum(1), bytes_product


def stencil(u):
    return lax.fori_loop(0, 21, lambda _, u: u[:, ::-1] + u.clip(-2, 1), u).sum(1)


def grid(u):
    return lax.fori_loop(0, 21, lambda _, u: u[::-1] + u.clip(-2, 1), u)


def nearest(points):
    step = lambda best, _: (jnp.minimum(best, abs(points - points[best.argmax()]).sum(1)), None)
    return lax.scan(step, jnp.full(len(points), 99.0), length=21)[0]


def updates(x):
    step = lambda i, x: x + jnp.zeros_like(x).at[i].add(x[i + 1])
    return lax.fori_loop(0, 20, step, x), lax.map(lambda row: row * row.sum(), x.reshape(20, -1))


def repeats(x):
    return lax.fori_loop(0, 9, lambda i, x: lax.fori_loop(0, i % 3, lambda _, x: x[::-1] + 1, x), x)


def segments(x):
    return jax.ops.segment_sum(x, abs(x[:, 0]).astype(int) * 5, 50)


PROGRAMS = {
    rows: [(70, 40)],
    pieces: [(1200,)],
    orders: [(1100,)],
    short_loop: [(9,)],
    products: [(40, 32), (32, 48)],
    wide_products: [(21, 96), (96, 200)],
    stencil: [(20, 70)],
    grid: [(3000,)],
    nearest: [(70, 3)],
    updates: [(200,)],
    repeats: [(70,)],
    segments: [(90, 16)],
}
PLANS = {
    "three chunks": Plan(
        threads=(1,), chunks=(3,), owners=(3,), block_rows=(8,), block_columns=(16,), panel_depth=(8,)
    ),
    "owners": Plan(threads=(1,), chunks=(1,), lanes=(1,), owners=(3,)),
    "no": Plan(**dict.fromkeys(plans.QUESTIONS, (0,))),
    "yes": Plan(**dict.fromkeys(plans.QUESTIONS, (1,))),
    "drawn": None,
}


def arguments(fn):
    return [whole_numbers(*shape, seed=seed) for seed, shape in enumerate(PROGRAMS[fn])]


def plan_for(fn, name):
    return PLANS[name] or Plan(**plans.draw(random.Random(fn.__name__)))


@functools.cache
def run(fn, name):
    """The results on our kernels, and the decisions that were taken."""
    with host_with(vector_bits=256, threads=2, l2_bytes=128 << 10), compiles() as made:
        results = run_natively(fn, *arguments(fn), whole=True, plan=plan_for(fn, name))
    return results, {word for group in made for word in plans.decisions(group.plan)}


@pytest.mark.parametrize("fn", PROGRAMS)
def test_any_plan_gives_the_same_results(fn):
    want = jax.jit(fn)(*arguments(fn))
    for name in PLANS:
        assert_equal(run(fn, name)[0], want)


def test_each_question_for_a_cpu_gets_two_answers():
    words = {word for fn in PROGRAMS for name in PLANS for word in run(fn, name)[1]}

    assert plans.unreached(words, [q for q in plans.QUESTIONS if q not in plans.GPU_ONLY]) == []


def test_each_question_for_a_gpu_gets_two_answers():
    fn = lambda x: (x - x.max(1, keepdims=True)).cumsum(1)[:, ::-1] * x.sum()
    answers = [Plan(team=(team,), join=(yes,), shared_memory=(yes,)) for team, yes in ((32, 0), (64, 1))]

    made = [compiled(fn, whole_numbers(8, 200), plan=plan, target=Gpu()) for plan in answers]

    assert plans.unreached({word for x in made for word in plans.decisions(x.plan)}, plans.GPU_ONLY) == []
