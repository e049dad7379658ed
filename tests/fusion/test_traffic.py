"""The shape of the code that the back half promises: passes over memory, temporaries and shared code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cinnjax.ir.buffers import loads
from cinnjax.ir.loops import Dependence, loops, statements
from cinnjax.policy.cpu.cost import CostModel
from cinnjax.report.kernels import scratch_bytes
from tests.support import (
    assert_equal,
    compiled,
    cpu_with,
    left_to_xla,
    lower_natively,
    normal,
    run_natively,
    whole_numbers,
)


def readers(group, position):
    reads = lambda kernel: any(group.program.inputs[position] in stmt.reads for stmt in kernel)
    return sum(map(reads, group.passes["allocate"].kernels))


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain


def cross_entropy(x, gain):
    labels = jax.nn.one_hot(jnp.arange(len(x)) % x.shape[1], x.shape[1])
    return -(labels * jax.nn.log_softmax(x * gain)).sum(-1)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fn", [lambda x, gain: jax.nn.softmax(x * gain), layer_norm, cross_entropy])
def test_a_row_program_reads_its_input_once_and_stores_nothing_like_it(fn, backward):
    x, gain = normal(4096, 777), normal(777)
    group = compiled(jax.value_and_grad(lambda *a: (fn(*a) ** 2).sum(), (0, 1)) if backward else fn, x, gain)

    assert readers(group, 0) == 1
    assert scratch_bytes(group) < x.nbytes / 16


def test_a_cheap_value_is_computed_again_rather_than_kept_between_kernels():
    x = normal(8192, 300)
    fn = jax.grad(lambda x: jnp.tanh((x - x.mean(0)) * lax.rsqrt(x.var(0))).sum())

    assert scratch_bytes(compiled(fn, x)) < 1.25 * x.nbytes


def test_pairwise_distances_never_exist():
    points = normal(3000, 3)
    group = compiled(lambda p: jnp.exp(-((p[:, None] - p) ** 2).sum(-1)).sum(1), points)

    assert scratch_bytes(group) < 3000 * 3000 * 4 / 100


@pytest.mark.parametrize("trips", [6, 7])
@pytest.mark.parametrize("batched", [False, True])
def test_a_stencil_loop_never_copies_its_grid(trips, batched):
    def relax(u):
        return lax.fori_loop(0, trips, lambda _, u: u.at[1:-1].set(u[2:] - u[:-2] + jnp.roll(u, 3)[1:-1]), u)

    fn, u = (jax.vmap(relax), whole_numbers(5, 700)) if batched else (relax, whole_numbers(700))
    body = compiled(fn, u).passes["allocate"].body
    loop = next(loop for loop in loops(body) if loop.dependence is Dependence.SERIAL)

    assert len([s for s in statements(loop.body) if s.targets]) == 1
    assert_equal(run_natively(fn, u, whole=True), fn(u))


def test_a_small_write_to_a_large_carry_costs_the_write_also_under_grad():
    def work(length):
        def loss(values):
            step = lambda i, buffer: buffer.at[i].set(buffer[i - 1] * values[i] + 1)
            return lax.fori_loop(0, length, step, jnp.zeros(length)).sum()

        group = compiled(jax.grad(loss), normal(length))
        return CostModel(256).cost(group.passes["allocate"].body)

    assert work(100_000) < 11 * work(10_000)


def test_gradients_of_small_reads_add_up_in_place_also_where_they_repeat():
    def loss(table, scale, places):
        step = lambda table, at: (table.at[at].add(table[at[::-1]] * scale), table[at[0]])
        table, seen = lax.scan(step, table, places)
        return (table**2).sum() + seen.sum()

    places = np.random.default_rng(0).integers(-3, 40, (12, 3), dtype=np.int32)
    fn, args = jax.grad(loss, (0, 1)), (whole_numbers(37), np.float32(-1), places)
    with jax.disable_jit():
        expected = fn(*map(jnp.asarray, args))

    assert_equal(run_natively(fn, *args, whole=True), expected)


def test_a_branch_changes_its_operand_in_place():
    def fn(x, signs):
        step = lambda x, sign: (lax.cond(sign > 0, lambda: x.at[3].add(sign), lambda: x * -1), None)
        return lax.scan(step, x, signs)[0]

    args = whole_numbers(50_000), whole_numbers(40)

    assert scratch_bytes(compiled(fn, *args)) == 0
    assert_equal(run_natively(fn, *args, whole=True), fn(*args))


def test_a_map_of_large_items_keeps_one_in_memory_at_a_time():
    def fn(gains, signal):
        filtered = lambda gain: lax.scan(lambda c, y: (c * gain + y, c), 0.0, signal)[1]
        return lax.map(lambda gain: filtered(gain)[::-1].cumsum().std(), gains)

    gains, signal = np.ones(64, np.float32), np.ones(10**6, np.float32)
    lowered = lower_natively(fn, gains, signal)
    assert not left_to_xla(lowered)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 3 * signal.nbytes


def test_a_stencil_is_stored_before_its_elements_are_gathered():
    def fn(x, at):
        return (x + jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0) + jnp.roll(x, 1, 1) + jnp.roll(x, -1, 1)).ravel()[
            at
        ]

    args = whole_numbers(300, 300), np.random.default_rng(0).integers(0, 90_000, 90_000, np.int32)
    body = compiled(fn, *args).passes["allocate"].body
    gathers = {x for stmt in statements(body) for x in stmt.nodes if x.op == "load" and loads(x.args)}

    assert len(gathers) == 1
    assert_equal(run_natively(fn, *args), jax.jit(fn)(*args))


def test_a_thin_product_goes_over_its_large_operand_once():
    x, w = whole_numbers(512, 7348), whole_numbers(7348, 2)
    group = compiled(jnp.dot, x, w, target=cpu_with(threads=2, l2_bytes=512 << 10))

    assert [loop.trips for loop in group.passes["nest"].body if group.program.inputs[0] in loop.reads] == [
        512
    ]


def test_temporaries_lodge_in_an_output_until_it_is_written():
    def fn(x):
        a = x.cumsum(0)
        b = (a + a[::-1]).cumsum(0)
        total = (a * b[::-1]).sum() % 5
        return jnp.concatenate([x, x, x]) + total

    x = whole_numbers(60, 100, dtype=np.int32)
    assert scratch_bytes(compiled(fn, x)) < x.nbytes
    assert_equal(run_natively(fn, x, whole=True), fn(x))


def test_a_large_transpose_is_stored_only_if_it_is_read_many_times():
    x = jax.ShapeDtypeStruct((85, 4096), np.float32)
    pooled = lambda taps: lambda x: lax.reduce_window(x.T, -np.inf, lax.max, (1, taps), (1, 1), "VALID")
    assert [len(compiled(pooled(taps), x).passes["remove copies"].steps) for taps in (2, 15)] == [1, 2]
