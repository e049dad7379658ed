"""What stays with XLA, or shares its buffers, so that XLA's own savings in a loop are not lost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

import cinnjax
from tests.frontend.helpers import partition_of, reasons
from tests.support import assert_close, assert_equal, bf16, normal, run_natively, whole_numbers

TABLE, ROWS = whole_numbers(500, 64), np.int32([3, 7, 3])


def xlas(x):
    return jnp.fft.fft(x).real


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_costly_work_that_is_the_same_on_every_trip_is_left_for_xla_to_move(loop):
    def fn(x, c):
        step = lambda _, c: xlas(jnp.sin(c * 2 * x + jnp.tanh(x * 3).sum(0)).mean(0)) / 64
        return lax.fori_loop(0, 3 if loop == "scan" else (c[0] < 99) + 2, step, c)

    x, c = normal(500, 64), normal(64)
    partition = partition_of(fn, x, c)

    moved = {refusal.primitive for refusal in partition.refusals if "out of the loop" in refusal.reason}
    assert moved == {"mul", "tanh", "reduce_sum"}
    assert any("sin" in group.primitives for group in partition.groups)
    assert_close(run_natively(fn, x, c, backend="auto"), jax.jit(fn)(x, c), atol=1e-4)


def test_one_product_on_which_xla_is_a_little_quicker_does_not_break_up_a_long_loop(slow_products):
    def fn(x, w, steps):
        def step(x, _):
            for _ in range(steps):
                x = jnp.tanh(x) + x.mean(0)
            return x @ w, None

        return lax.scan(step, x, length=9)[0]

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(2048, 2048), (2048, 2048)]]
    refused = [reasons(partition_of(functools.partial(fn, steps=steps), *shapes)) for steps in (1, 400)]

    assert "it holds dot_general" in refused[0]["scan"] and not refused[1]


WRITES = {
    "scatter": lambda x, rows: x.at[rows].add(1),
    "two in turn": lambda x, rows: lax.dynamic_update_slice(x.at[rows].max(2), x[:2], (rows[1], 0)),
    "in a branch": lambda x, rows: lax.cond(rows[0] > 0, lambda: x.at[rows].add(1), lambda: x),
    "narrow sum": lambda x, rows: x.at[rows].add(1),
    "narrow sum into zeros": lambda x, rows: x + jnp.zeros_like(x).at[rows].add(1),
    "narrow maximum": lambda x, rows: x.at[rows].max(2),
    "narrow unique sum": lambda x, rows: x.at[rows[:2]].add(1, unique_indices=True),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_small_write_in_a_callers_loop_is_in_place_and_spares_the_argument(name):
    write, table = WRITES[name], TABLE.astype(bf16 if "narrow" in name else np.float32)
    fused = cinnjax.fuse(write, backend="native")
    run = lambda step: jax.jit(lambda x: lax.fori_loop(0, 9, lambda t, x: step(x, ROWS + t), x))
    x = jnp.array(table)

    lowered = run(fused).lower(x)

    assert "output_operand_alias<" in lowered.as_text()
    assert lowered.compile().memory_analysis().temp_size_in_bytes < table.nbytes / 2
    assert_equal((run(fused)(x), fused(x, ROWS), x), (run(write)(x), write(x, ROWS), table))


@pytest.mark.parametrize("dtype", [np.float32, bf16])
def test_the_gradient_of_a_small_read_is_added_in_place(dtype):
    def fn(total, row):
        return total + jax.grad(lambda x: (x[row] * 3).sum())(total)

    table = TABLE.astype(dtype)
    (group,) = cinnjax.explain(cinnjax.fuse(fn, backend="native", donate_argnums=0), table, 7).groups

    assert sum(kernel.bytes_moved for kernel in group.kernels) < table.nbytes / 50
    assert_equal(run_natively(fn, jnp.array(table), 7, whole=True, donate_argnums=0), fn(jnp.array(table), 7))


@pytest.mark.parametrize(
    "total",
    [
        lambda x, sums: x + sums.reshape(x.shape),
        lambda x, sums: (x.ravel() + sums, sums.max()),
    ],
    ids=["reshaped", "used twice"],
)
def test_many_small_updates_are_not_lost_in_a_large_value(total):
    fn = lambda x, at, values: total(x, jax.ops.segment_sum(values, at, x.size))
    args = np.full((100, 100), 2**24, np.float32), np.zeros(2000, np.int32), np.ones(2000, np.float32)

    got = run_natively(fn, *args, whole=True)

    assert jax.tree.leaves(got)[0].max() == 2**24 + 2000
    assert_equal(got, jax.jit(fn)(*args))


@pytest.mark.parametrize(
    "fn, is_ours",
    [
        (lambda z: lax.cond(z[0].real > 0, lambda: z * 2, lambda: z), False),
        (lambda z: lax.cond(z[0].real > 0, lambda: z * 2, lambda: -z), True),
        (lambda z: lax.fori_loop(1, 9, lambda i, z: z.at[i].set(z[i - 1] * 1j), z), False),
        (lambda z: lax.fori_loop(1, len(z), lambda i, z: z.at[i].set(z[i - 1] * 1j), z), True),
    ],
)
def test_a_large_complex_array_that_hardly_changes_stays_with_xla(fn, is_ours):
    refused = reasons(partition_of(fn, np.ones(50_000, np.complex64)))
    assert refused.keys().isdisjoint({"cond", "scan"}) == is_ours


@pytest.mark.parametrize("name", ["scatter", "scatter_to_all", "dynamic_update_slice"])
def test_another_librarys_primitive_is_not_taken_for_a_write(name):
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x * 2, multiple_results=False))
    fn = lambda x: primitive.bind(x + 1) - x

    assert_equal(run_natively(fn, TABLE, whole=True), TABLE + 2)
    assert not reasons(partition_of(fn, TABLE))
