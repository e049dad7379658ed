"""What becomes a group, what stays with XLA, and why."""

import functools
import importlib
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

import cinnjax
from cinnjax import importer
from cinnjax.jax_ir import catalogue, compat
from cinnjax.runtime import machine
from tests.codegen.sweep import HOSTS
from tests.frontend.helpers import partition_of, reasons
from tests.support import assert_close, normal, run_natively, whole_numbers


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def convolve(groups=1):
    return lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)


def callback(x):
    return jax.pure_callback(np.sin, array(*x.shape), x)


MATRIX = array(1024, 1024)

TAKEN = {
    "matrix-vector": (jnp.matmul, array(999, 999), array(999)),
    "vector-matrix": (jnp.matmul, array(999), array(999, 999)),
    "small product": (jnp.matmul, array(16, 16), array(16, 16)),
    "batched small product": (jnp.matmul, array(9999, 8, 8), array(9999, 8, 8)),
    "outer product": (jnp.matmul, array(999, 1), array(1, 999)),
    "depthwise": (convolve(64), array(8, 64, 56, 56), array(64, 1, 7, 7)),
    "depthwise gradient": (
        jax.grad(lambda w, x: jnp.sin(convolve(64)(x, w)).sum()),
        array(64, 1, 3, 3),
        array(8, 64, 56, 56),
    ),
    "few taps": (convolve(), array(8, 1, 99, 99), array(4, 1, 3, 3)),
    "short sort": (jnp.argsort, array(999, 160)),
    "short first axis": (lambda x: jnp.sort(x, 0), array(5, 999)),
    "short top_k": (lambda x: lax.top_k(x, 3), array(999, 64)),
    "long sort": (jnp.sort, array(9, 40_000)),
    "long top_k": (lambda x: lax.top_k(x, 300), array(2, 9999)),
    "unstable sort": (lambda x: jnp.argsort(x, stable=False), array(99, 99)),
    "long prefix": (jnp.cumsum, array(10**6)),
    "keys": (lambda key: (jax.random.split(key), jax.random.normal(key)), jax.random.key(0)),
    "rejection sampler": (lambda key, a: jax.random.gamma(key, a), jax.random.key(0), array(9)),
    "solve": (jnp.linalg.solve, array(16, 16), array(16)),
    "normal distribution": (jax.scipy.stats.norm.cdf, array(9)),
    "rank 0": (lambda x: jnp.exp(x).sum(), array()),
    "loops": (lambda x: lax.fori_loop(0, 9, lambda i, c: lax.cond(i > 2, jnp.sin, jnp.cos, c), x), array(3)),
    "custom derivative": (jax.grad(lambda x: jax.nn.relu(x).sum()), array(3)),
}


@pytest.mark.parametrize("name", TAKEN)
def test_taken_whole(name):
    partition = partition_of(*TAKEN[name])
    assert (len(partition.groups), reasons(partition)) == (1, {})


REFUSED = {
    "product": ("dot_general", "large matrix product", jnp.matmul, MATRIX, MATRIX),
    "convolution": (
        "conv_general_dilated",
        "large conv",
        convolve(),
        array(8, 512, 28, 28),
        array(512, 512, 3, 3),
    ),
    "eigh": ("eigh", "a large matrix", lax.linalg.eigh, array(64, 100, 100)),
    "fft": ("fft", "library call", jnp.fft.fft, array(8)),
    "callback": ("pure_callback", "callback", callback, array(3)),
    "complex": ("tanh", "complex numbers", jnp.tanh, array(3, dtype=np.complex64)),
    "small complex write": ("scatter", "in place", lambda z: z.at[1].set(0), array(9999, dtype=np.complex64)),
    "float8": ("neg", "float8", lax.neg, array(3, dtype=jnp.float8_e4m3fn)),
    "int4": ("neg", "int4", lax.neg, array(3, dtype=jnp.int4)),
    "other keys": ("random_bits", "key<rbg>", jax.random.bits, jax.random.key(0, impl="rbg")),
    "barrier": ("optimization_barrier", "barrier", lax.optimization_barrier, array(3)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_a_reason(name, slow_products):
    primitive, reason, *program = REFUSED[name]
    assert reason in reasons(partition_of(*program))[primitive]


def test_a_large_product_joins_its_neighbours_unless_only_xla_has_a_matrix_unit():
    fn, x = lambda x, w: jnp.tanh(jnp.exp(x) @ w), array(1024, 1024, dtype=jnp.bfloat16)
    for features, is_ours in ("+avx512bf16", True), ("+avx512bf16,+amx-bf16", False):
        with mock.patch.object(machine, "detect", return_value=replace(HOSTS["znver4"], features=features)):
            assert ("dot_general" not in reasons(partition_of(fn, x, x))) == is_ours


def test_the_catalogue_holds_only_real_primitives():
    importlib.import_module("jax.experimental.sparse")
    partition_of(jnp.sin, array())
    newer = set() if hasattr(lax, "log2") else {"log2"}
    assert set(catalogue.SUPPORTED) - newer <= compat.primitive_names()


@pytest.mark.parametrize(
    "kind, fn",
    [
        ("element-wise", lambda x: jnp.exp(x) + 1),
        ("broadcast", lambda x: x + jnp.arange(3.0)),
        ("injective", lambda x: x[::-1] + 1),
        ("reduction", jax.nn.softmax),
        ("loop", lambda x: lax.fori_loop(0, 3, lambda _, c: c + 1, x)),
    ],
)
def test_kinds(kind, fn):
    assert [group.kind for group in partition_of(fn, array(3)).groups] == [kind]


def test_a_loop_names_what_stopped_it_and_has_its_body_grouped():
    def step(_, x):
        return jnp.cos(callback(jnp.exp(x)))

    partition = partition_of(lambda x: lax.fori_loop(0, 3, step, x), array(3))
    loop, inner = partition.refusals
    assert (loop.primitive, loop.cause.equation) == ("scan", inner.equation)
    assert f"pure_callback at {__file__}:{callback.__code__.co_firstlineno + 1}" in loop.reason
    assert [group.primitives[-1] for group in partition.groups] == ["exp", "cos"]


def test_lines_are_those_of_this_call_of_a_jax_function():
    first = lambda x: jax.nn.softplus(x)
    second = lambda x: jax.nn.softplus(x)
    for fn in first, second:
        (group,) = partition_of(fn, array(3)).groups
        assert [source[:2] for source in group.sources] == [(__file__, fn.__code__.co_firstlineno)]


def test_rematerialisation_keeps_its_barrier():
    partition = partition_of(
        jax.value_and_grad(lambda x: jnp.cos(jax.checkpoint(jnp.exp)(x)).sum()), array(3)
    )
    assert list(reasons(partition)) == ["optimization_barrier"]
    assert [group.primitives.count("exp") for group in partition.groups] == [1, 1]


def test_masks_and_broadcasts_follow_their_consumers(slow_products):
    def fn(x, bias):
        mask, wide = jnp.tri(1024, dtype=bool), jnp.broadcast_to(bias, x.shape)
        y = jnp.where(mask, x, wide)
        return jnp.where(mask, y @ y, wide)

    partition = partition_of(fn, MATRIX, array(1024))
    assert [(len(group.inputs), len(group.outputs)) for group in partition.groups] == [(2, 1), (2, 1)]
    assert all("iota" in group.primitives for group in partition.groups)
    assert len(partition.steps) == 3


def test_a_float_product_is_computed_once_so_that_it_has_one_value():
    def fn(x):
        ramp = jnp.arange(9.0) * 0.1
        return ramp - callback(ramp + x)

    assert [group.primitives.count("mul") for group in partition_of(fn, array(9)).groups] == [1, 0]


def test_views_that_xla_needs_are_not_outputs():
    def fn(x):
        y = jnp.exp(x)
        return callback(jnp.broadcast_to(y, (9, 6))), callback(y.reshape(2, 3))

    (group,) = partition_of(fn, array(6)).groups
    assert group.primitives == ("exp",)


def test_transposes_and_casts_beside_a_product_stay_with_it(slow_products):
    fn = lambda x, w: jnp.tanh((jnp.exp(x).T @ w.astype(np.float32)).T)
    partition = partition_of(fn, MATRIX, array(1024, 1024, dtype=np.float16))
    assert [group.primitives for group in partition.groups] == [("exp",), ("tanh",)]


def test_cheap_arithmetic_beside_a_map_of_xlas_stays_with_it():
    cheap = lambda x, y: abs(jnp.tanh(lax.complex(x * y, x + y))) * 2 + 1
    costly = lambda x, y: jax.nn.softmax(cheap(x, y))
    assert partition_of(cheap, MATRIX, MATRIX).groups == ()
    assert [group.primitives[:2] for group in partition_of(costly, MATRIX, MATRIX).groups] == [("abs", "mul")]


def test_work_sinks_to_the_group_that_uses_it():
    partition = partition_of(lambda x, y: jnp.sin(y) * callback(jnp.exp(x)), array(9), array(9))
    assert [group.primitives for group in partition.groups] == [("exp",), ("sin", "mul")]


def test_large_constants_are_inputs_and_small_ones_are_not():
    large, small = normal(40, 40), normal(40)
    (group,) = partition_of(lambda x: x * large + small, array(40, 40)).groups
    assert [var.aval.shape for var in group.inputs] == [(40, 40), (40, 40)]
    assert len(str(group.module())) < large.size


def test_work_on_large_constants_alone_is_left_to_xla_if_it_folds_that():
    large = normal(40, 40)
    fn, x = lambda x: x * jnp.exp(large), array(40, 40)
    is_folded = "exponential" not in jax.jit(fn).lower(x).compile().as_text()
    assert ("folds" in reasons(partition_of(fn, x)).get("exp", "")) == is_folded


def test_equal_groups_have_equal_modules():
    def first(logits):
        return jax.nn.softmax(lax.fori_loop(0, 3, lambda _, c: jnp.sin(c), logits))

    def second(x):
        with jax.named_scope("elsewhere"):
            return jax.nn.softmax(lax.fori_loop(0, 3, jax.jit(lambda _, y: jnp.sin(y)), x))

    one, other = (str(partition_of(fn, array(3, 4)).groups[0].module()) for fn in (first, second))
    assert one == other
    assert "loc(" not in one


def test_a_group_runs_as_a_function_of_its_own():
    table, x = normal(5), normal(5, seed=1)
    fn = lambda x: jnp.tanh(x * table)
    (group,) = partition_of(fn, x).groups
    assert_close(jax.jit(core.jaxpr_as_fun(group.jaxpr))(x), fn(x))


def test_a_mesh_of_one_device_does_not_break_up_a_gradient():
    place = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P())
    step = lambda c, x: (jnp.linalg.solve(c + 9 * jnp.eye(4), x), None)
    fn = jax.grad(lambda xs: lax.scan(step, jnp.eye(4), xs)[0].sum())
    xs = jax.device_put(normal(9, 4, 4), place)

    assert_close(run_natively(fn, xs), fn(xs), 1e-4, 1e-7)
    assert reasons(partition_of(fn, xs)) == {}


def test_partitioning_needs_no_device():
    assert len(partition_of(jax.nn.softmax, MATRIX, platform="cuda").groups) == 1


def test_only_the_cpu_takes_a_product_with_one_small_matrix():
    args = jnp.matmul, array(4096, 64), array(64, 64)
    assert [list(reasons(partition_of(*args, platform=p))) for p in ("cpu", "cuda")] == [[], ["dot_general"]]


def test_a_function_that_computes_nothing_has_no_groups():
    assert partition_of(lambda x: None, array(3)).groups == ()


def foreign_primitive(name, lowering):
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(
        primitive, functools.partial(mlir.lower_fun(lowering, multiple_results=False))
    )  # which cannot be opened
    return primitive


def test_a_foreign_primitive_is_judged_once_by_its_lowering(monkeypatch):
    seen, judge = [], importer.unsupported
    monkeypatch.setattr(importer, "unsupported", lambda *args: seen.append(str(args[0])) or judge(*args))
    twice = foreign_primitive("twice", lambda x: x + x)
    partition = partition_of(lambda x: twice.bind(twice.bind(x)), array(3))
    assert [group.primitives for group in partition.groups] == [("twice", "twice")]
    assert ["stablehlo.add" in text for text in seen] == [True]
    assert partition_of(twice.bind, array(3), deny=["twice"]).groups == ()


@pytest.mark.parametrize("name", ["foreign", "tanh"])
@pytest.mark.parametrize("lowering", [callback, lambda x: x @ x, lambda x: jnp.fft.fft(x).real])
def test_a_foreign_primitive_cannot_hide_what_we_refuse(name, lowering):
    primitive = foreign_primitive(name, lowering)
    assert list(reasons(partition_of(primitive.bind, MATRIX))) == [name]
    x = whole_numbers(128, 128)
    assert_close(cinnjax.fuse(primitive.bind, backend="native")(x), jax.jit(lowering)(x))


def flags(*program, **options):
    return [group.donated for group in partition_of(*program, **options).groups]


def test_only_donated_arguments_may_be_overwritten():
    assert flags(lambda x, y: x * y, array(3), array(3), donate_argnums=1) == [(False, True)]


def test_an_intermediate_may_be_overwritten_by_its_last_reader():
    def fn(x):
        y = callback(x)
        return y * callback(jnp.exp(y))

    assert flags(fn, array(3)) == [(False,), (True, True)]


@pytest.mark.parametrize(
    "other", [lambda y: y, callback, lambda y: y.reshape(3, 1)], ids=["result", "unordered reader", "view"]
)
def test_a_value_that_is_still_needed_is_not_overwritten(other):
    def fn(x):
        y = callback(x)
        return jnp.exp(y), other(y)

    assert flags(fn, array(3)) == [(False,)]


def test_an_argument_behind_a_barrier_is_still_the_callers():
    assert flags(lambda x: jnp.exp(lax.optimization_barrier(x)), array(3)) == [(False,)]


def test_carries_may_be_overwritten_but_not_constants_or_slices():
    def scanned(k, c, xs):
        return lax.scan(lambda c, x: (callback(k * c + x), None), c, xs)[0]

    def looped(k, c):
        return lax.while_loop(lambda c: c[0] > 0, lambda c: callback(k * c), c)

    assert flags(scanned, array(3), array(3), array(5, 3)) == [(False, True, False)]
    assert flags(looped, array(3), array(3)) == [(False,), (False, True)]


@pytest.mark.parametrize(
    "fn, size, pays",
    [
        (jax.nn.softmax, 100, False),
        (lambda x: x + 1, 10**6, False),
        (lambda x: x[:10] * 2 + 1, 10**6, False),
        (jax.nn.softmax, 10**5, True),
        (jnp.sin, 10**5, True),
        (lambda x: lax.igamma(x, x), 100, True),
        (lambda x: lax.fori_loop(0, 20, lambda _, c: c * c, x), 1, False),
        (lambda x: lax.fori_loop(0, 20_000, lambda _, c: c * 0.5 + 1, x), 3, True),
    ],
)
def test_the_estimate_of_a_group(fn, size, pays):
    (group,) = partition_of(fn, array(size)).groups
    assert group.estimate("cpu").pays == pays


def normalised(x, times):
    for k in range(times):
        x = x / jnp.linalg.norm(x) + k
    return x


def stepped(x, times):
    for _ in range(times):
        x = x + jnp.roll(x, 1) * 0.01
    return x


@pytest.mark.parametrize(
    "fn, is_ours",
    [
        (lambda x: normalised(x, 1), False),
        (lambda x: normalised(x, 4), True),
        (lambda x: normalised(x, 40), True),
        (lambda x: stepped(x, 1), False),
        (lambda x: stepped(x, 20), True),
        (lambda x: stepped(x, 250), True),
        (lambda x: jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(4), x), True),
    ],
)
def test_tiny_arrays_are_ours_where_xla_takes_many_steps(fn, is_ours):
    x, fused = np.float32([1, 2, 3, 4]), cinnjax.fuse(fn)
    assert ("custom_call @cinnjax" in fused.lower(x).as_text()) == is_ours
    assert [g.backend for g in cinnjax.explain(fused, x).groups] == ["native" if is_ours else "xla"]
    assert_close(fused(x), fn(x), rtol=1e-5)
