"""Matrix products and convolutions run in blocks, with their neighbours fused in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cinnjax.codegen import llvm
from cinnjax.ir.loops import Binding, loops
from cinnjax.policy.plan import Plan
from cinnjax.report.kernels import scratch_bytes
from tests.codegen.sweep import HOSTS
from tests.support import (
    VECTOR_BITS,
    assert_close,
    assert_equal,
    compiled,
    cpu_with,
    host_with,
    normal,
    run_natively,
    whole_numbers,
)


def bindings(group):
    return {loop.binding for loop in loops(group.passes["allocate"].body)}


def test_attention_never_stores_its_scores():
    q, k, v = (normal(1, 1024, 8, 32, seed=seed) for seed in range(3))
    attend = lambda *a: jax.nn.dot_product_attention(*a, is_causal=True)
    group = compiled(attend, q, k, v)

    assert Binding.PRODUCT in bindings(group)
    assert scratch_bytes(group) < 1024 * 1024 * 4 / 2
    assert_close(run_natively(attend, q, k, v, whole=True), attend(q, k, v), rtol=0, atol=1e-5)


@pytest.mark.parametrize("vector_bits", VECTOR_BITS)
@pytest.mark.parametrize(
    "formula, sizes",
    [
        ("mk,kn->mn", {"m": 131, "k": 300, "n": 77}),
        ("km,kn->mn", {"m": 23, "k": 1009, "n": 40}),
        ("bmk,bnk->bnm", {"b": 3, "m": 70, "k": 16, "n": 35}),
        ("mk,kn->mn", {"m": 200, "k": 100, "n": 3}),
        ("bmk,bk->bm", {"b": 200, "m": 24, "k": 24}),
    ],
)
def test_products_of_awkward_shapes_are_exact(formula, sizes, vector_bits):
    a, b = (
        whole_numbers(*map(sizes.get, axes), seed=len(axes)) for axes in formula.split("->")[0].split(",")
    )
    with host_with(vector_bits):
        result = run_natively(lambda a, b: jnp.einsum(formula, a + 1, b) * 2, a, b, whole=True)

    assert_equal(result, np.einsum(formula, a + 1, b) * 2)


def test_a_convolution_and_its_gradients_run_in_register_tiles():
    def loss(x, w):
        y = lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (y * jnp.arange(24)).sum() + y.max()

    fn, args = jax.value_and_grad(loss, (0, 1)), (whole_numbers(3, 11, 13, 10), whole_numbers(3, 3, 10, 24))

    assert Binding.PRODUCT in bindings(compiled(fn, *args))
    assert_close(run_natively(fn, *args, whole=True), fn(*args), rtol=1e-6)


@pytest.mark.parametrize("m, k, n", [(129, 16, 24), (9, 257, 10), (9, 16, 257)])
def test_a_product_may_leave_one_row_or_column_after_its_blocks(m, k, n):
    a, b = whole_numbers(3, m, k), whole_numbers(3, k, n)

    assert_equal(run_natively(lambda a, b: ((a @ b) ** 2).max(1), a, b, whole=True), ((a @ b) ** 2).max(1))


def widened(x, w):
    return lax.dot(
        x, w.astype(x.dtype), preferred_element_type="int32" if x.dtype.kind in "iu" else "float32"
    )


LAYOUTS = {
    "plain": (widened, "mk", "kn"),
    "right turned": (lambda x, w: widened(x, w.T), "mk", "nk"),
    "left turned": (lambda x, w: widened(x.T, w), "km", "kn"),
    "scaled": (
        lambda x, w: widened(x, w.astype(x.dtype) * (1 + jnp.arange(w.shape[1], dtype=x.dtype) % 2)),
        "mk",
        "kn",
    ),
}


@pytest.mark.parametrize(
    "layout, types, sizes, vector_bits",
    [
        ("plain", ("float32", "float32"), (211, 301, 331), 512),
        ("plain", ("bfloat16", "int8"), (5, 1031, 203), 256),
        ("right turned", ("float32", "float16"), (37, 509, 1003), 256),
        ("right turned", ("float32", "float32"), (4, 523, 257), 512),
        ("left turned", ("float32", "float32"), (307, 263, 150), 128),
        ("left turned", ("bfloat16", "bfloat16"), (263, 400, 129), 256),
        ("scaled", ("float32", "int8"), (67, 200, 401), 256),
    ],
)
def test_operands_beyond_the_cache_are_packed_in_panels(layout, types, sizes, vector_bits):
    (fn, *axes), extents = LAYOUTS[layout], dict(zip("mkn", sizes, strict=True))
    x, w = (whole_numbers(*map(extents.get, a)).astype(t) for a, t in zip(axes, types, strict=True))
    with host_with(vector_bits, l2_bytes=64 << 10):
        assert_equal(run_natively(fn, x, w, whole=True), fn(x.astype("float32"), w.astype("float32")))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [2, 37, 700])
def test_no_large_operand_is_copied_whole(layout, rows):
    (fn, *axes), extents = LAYOUTS[layout], {"m": rows, "k": 4099, "n": 8195}
    x, w = (jax.ShapeDtypeStruct([*map(extents.get, a)], jnp.bfloat16) for a in axes)
    assert scratch_bytes(compiled(fn, x, w, target=cpu_with(threads=2, l2_bytes=1 << 20))) < w.size / 8


def test_rows_that_no_block_divides_still_fuse_with_their_neighbours():
    def layer(x, w):
        y = jnp.maximum(2 * x + 1, 0) @ w
        return y - y.max(1, keepdims=True), y.sum(0)

    x, w = whole_numbers(4099, 24), whole_numbers(24, 40)
    assert scratch_bytes(compiled(layer, x, w)) < x.nbytes / 4
    assert_equal(run_natively(layer, x, w, whole=True), layer(x, w))


@pytest.mark.parametrize("dot", [None, 1])
@pytest.mark.parametrize(
    "layout, types",
    [
        ("plain", ("int8", "int8")),
        ("right turned", ("int8", "int8")),
        ("left turned", ("uint8", "uint8")),
        ("plain", ("bfloat16", "bfloat16")),
        ("right turned", ("bfloat16", "int8")),
    ],
)
def test_dot_instructions_and_their_stand_ins_are_exact_over_a_bytes_whole_range(layout, types, dot):
    (fn, *axes), extents, rng = LAYOUTS[layout], {"m": 23, "k": 44, "n": 37}, np.random.default_rng(0)
    x, w = (
        rng.integers(-128, 128, [*map(extents.get, a)]).astype(t) for a, t in zip(axes, types, strict=True)
    )
    x[0], w[0], plan = x.min(), w.min(), Plan(dot=(dot,), pack_in_panels=(1,), panel_depth=(16,))

    assert dot is None or compiled(fn, x, w, plan=plan).plan.dot == (dot,)
    result = run_natively(fn, x, w, whole=True, plan=plan)
    assert_equal(result, fn(x.astype("float32"), w.astype("float32")).astype(result.dtype))


@pytest.mark.parametrize(
    "host, dtype, instruction",
    [
        ("znver4", "bfloat16", "vdpbf16ps"),
        ("znver4", "int8", "vpdpbusd"),
        ("alderlake", "int8", "{vex}\tvpdpbusd"),
        ("haswell", "int8", "vpmaddwd"),
    ],
)
def test_a_host_gets_its_dot_instructions(host, dtype, instruction):
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(8, 64), (64, 100)])
    (call,) = compiled(widened, x, w, target=HOSTS[host]).calls
    assert instruction in "".join(llvm.emit_assembly(call.llvm, HOSTS[host]).values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_vector_times_a_large_matrix_reads_several_rows_at_once(dtype):
    fn, x, w = (
        lambda x, w: (x + 1) @ w.astype(x.dtype) * 2,
        whole_numbers(523),
        whole_numbers(523, 203).astype(dtype),
    )
    with host_with(l2_bytes=64 << 10):
        assert Binding.PRODUCT in bindings(compiled(fn, x, w))
        assert_equal(run_natively(fn, x, w, whole=True), fn(x, w))


def test_a_product_of_booleans_is_tiled_in_vectors_of_bytes():
    a, b = whole_numbers(16, 20) > 2, whole_numbers(20, 256) > 2
    assert_equal(run_natively(jnp.matmul, a, b, whole=True), a @ b)


@pytest.mark.parametrize("ahead", [2, 3])
def test_a_constant_operand_is_right_whatever_the_plan_prefetches(ahead):
    x, w = whole_numbers(80, 16), whole_numbers(16, 9)
    plan = Plan(prefetch=(ahead,), innermost_axis=(0,))
    assert_equal(run_natively(lambda x: x @ w, x, whole=True, plan=plan), x @ w)
