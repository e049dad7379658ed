"""A group is judged in its place, so that it takes from XLA no more than it gives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

import cinnjax
from cinnjax.frontend import rewrite
from cinnjax.jax_ir import compat
from cinnjax.policy.estimate import Estimate
from tests.frontend.helpers import partition_of
from tests.support import assert_close, assert_equal, assert_same, normal, run_natively, whole_numbers


@pytest.fixture
def every_group_pays(monkeypatch):
    """These tests are about what a group holds, whatever the rates say of it."""
    monkeypatch.setattr(Estimate, "pays", True)


def groups_in(caller, fn, *args):
    """The groups that become calls when `caller(fuse(fn), *args)` is jitted, and the lowered program."""
    groups, fused = [], cinnjax.fuse(lambda *args: fn(*args))
    with rewrite.observed(lambda group, rule: groups.append(group) or rule):
        return groups, jax.jit(lambda *args: caller(fused, *args)).lower(*args)


def plainly(caller, fn, *args):
    return jax.jit(lambda *args: caller(fn, *args))(*args)


def repeat(trips, step, x):
    return lax.fori_loop(0, trips, lambda _, x: step(x), x)


def damped(w, x):
    return jnp.sin(x) * jnp.tanh(w.T).mean(1) + x.mean()


LOOPS = {
    "scan": lambda f, w, x: repeat(3, lambda x: f(w, x), x),
    "while": lambda f, w, x: repeat((x[0] < 99) + 2, lambda x: f(w, x), x),
    "through a jit": lambda f, w, x: repeat(3, lambda x: jax.jit(lambda w: f(w * 2, x))(w), x),
}
STEPS = {
    "plain": damped,
    "in its own scan": lambda w, x: lax.scan(lambda x, y: (damped(w, x) + y, None), x, w[:2])[0],
    "in its own nest": lambda w, x: repeat(
        (x[0] < 99) + 1, lambda x: repeat(2, lambda x: damped(w, x), x), x
    ),
}


@pytest.mark.parametrize(
    "loop, step", [*((loop, "plain") for loop in LOOPS), *(("scan", s) for s in [*STEPS][1:])]
)
def test_work_that_is_the_same_on_every_trip_of_a_callers_loop_is_left_to_xla(loop, step, every_group_pays):
    args = normal(50, 64), normal(64)

    (group,), lowered = groups_in(LOOPS[loop], STEPS[step], *args)

    assert "sin" in group.primitives and "tanh" not in group.primitives
    assert_close(lowered.compile()(*args), plainly(LOOPS[loop], STEPS[step], *args), atol=1e-6)


def test_a_function_that_is_called_in_two_places_is_judged_in_each(every_group_pays):
    caller = lambda f, w, x: LOOPS["scan"](f, w, f(w, x))
    groups, _ = groups_in(caller, damped, normal(50, 64), normal(64))
    assert sorted("tanh" in group.primitives for group in groups) == [False, True]


def test_a_callers_carry_is_overwritten_unless_the_caller_reads_it_too(every_group_pays):
    x, step = whole_numbers(64, 64), lambda x: x * 2 + 1
    alone = lambda f, x: repeat(3, f, x)
    shared = lambda f, x: repeat(2, lambda x: f(x) @ (x > 0), x)

    for caller, is_overwritten in (alone, True), (shared, False):
        (group,), lowered = groups_in(caller, step, x)
        assert group.donated == (is_overwritten,)
        argument = jnp.array(x)
        assert_same((lowered.compile()(argument), argument), (plainly(caller, step, x), x))


@pytest.mark.parametrize(
    "name",
    "call closed_call cond copy custom_linear_solve device_put eval_jaxpr jit name remat2 reshape".split()
    + "scan shard_map stop_gradient while".split(),
)
def test_another_librarys_primitive_is_not_taken_for_a_call_or_a_loop(name, every_group_pays):
    """Some of these names are JAX's in only one of its versions."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x[::-1] * 3, multiple_results=False))
    fn = lambda w, x: primitive.bind(x + w) + 1
    caller = lambda f, w, x: repeat(2, lambda x: primitive.bind(f(w, x)), x)
    args = whole_numbers(8), whole_numbers(8, 8)

    groups, lowered = groups_in(caller, fn, *args)

    assert groups and not compat.is_jaxs_own(primitive)
    assert_same(lowered.compile()(*args), plainly(caller, fn, *args))


def test_a_name_is_ours_though_another_library_registered_it_first(monkeypatch):
    from jax._src.interpreters import mlir as private_mlir

    ours, foreign = compat.primitive_named("resize"), core.Primitive("resize")
    monkeypatch.setattr(private_mlir, "_lowerings", {foreign: None, **private_mlir._lowerings})

    assert compat.primitive_named("resize") is ours is not None
    assert not compat.is_jaxs_own(foreign)


X = jax.ShapeDtypeStruct((1000, 1000), np.float32)
NEIGHBOURS = {
    "none": (lambda f, x: f(x), []),
    "before": (lambda f, x: f(x * 2), ["mul"]),
    "both, in calls": (lambda f, x: jnp.where(x > 0, f(jnp.clip(x, 0, 1)), x), ["gt", "min", "select_n"]),
    "mostly unread": (lambda f, x: f(x)[:2], ["slice"]),
    "a reduction": (lambda f, x: f(x).ravel().sum(), ["reduce_sum"]),
    "products": (lambda f, x: f((x @ x).reshape(20, -1)).reshape(x.shape) @ x, []),
    "read elsewhere too": (lambda f, x: (y := x * 2, y @ y, z := f(y), z + 1), ["mul", "add"]),
    "between two calls": (lambda f, x: f(f(x) - 1), ["sub"]),
    "a gradient": (lambda f, x: jax.grad(lambda x: ((f(x) - 1) ** 2).sum())(x), ["sub", "mul"]),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_call_takes_in_what_xla_would_have_fused_with_it(name, every_group_pays):
    (caller, taken), x = NEIGHBOURS[name], whole_numbers(10, 10) % 3
    (group,), lowered = groups_in(caller, jnp.square, x)
    assert {*taken} <= {*group.primitives} and "dot_general" not in group.primitives
    assert group.neighbours.cut_bytes == 0
    assert_equal(lowered.compile()(x), plainly(caller, jnp.square, x))


def test_calls_stay_apart_where_xlas_work_or_an_effect_lies_between_them(every_group_pays):
    seen, x = [], whole_numbers(10, 10) % 3

    def caller(f, x):
        jax.debug.callback(lambda y: seen.append(y[0, 0]), y := f(x) + 1, ordered=True)
        z = f(y @ y) * y
        jax.debug.callback(lambda x: seen.append(x[0, 0]), x, ordered=True)
        return z

    groups, lowered = groups_in(caller, jnp.square, x)
    result = lowered.compile()(x)
    jax.effects_barrier()
    assert [group.primitives for group in groups] == [("square", "add"), ("square", "mul")]
    assert seen == [x[0, 0] ** 2 + 1, x[0, 0]]
    assert_equal(result, plainly(caller, jnp.square, x))


def test_a_group_pays_for_the_arrays_that_xla_would_not_store(every_group_pays):
    (group,), _ = groups_in(lambda f, x: lax.map(f, jnp.stack([x, x])), lambda x: jnp.tanh(x) * x, X)
    assert group.neighbours.cut_bytes == 2 * 4 * X.size


def newton(a):
    return lax.while_loop(lambda x: (abs(x * x - a) > 1e-3).any(), lambda x: (x + a / x) / 2, a)


@pytest.mark.parametrize(
    "caller, fn, shape",
    [
        (lambda f, x: f(x * 2 + 1) * 3, lambda x: x * x, X.shape),
        (lambda f, x: repeat(100, lambda x: f(x) + 1, x), newton, (4,)),
    ],
    ids=["a tie between element-wise steps", "tiny in a small loop"],
)
def test_xla_gets_the_callers_own_program_where_a_call_would_cost_more(caller, fn, shape):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    jitted = jax.jit(lambda *args: fn(*args))

    _, lowered = groups_in(caller, fn, x)

    assert lowered.as_text() == jax.jit(lambda *args: caller(jitted, *args)).lower(x).as_text()


def test_a_large_gain_is_worth_its_neighbours():
    caller = lambda f, x: repeat(3, lambda x: f(x * 2) + 1, x)
    assert groups_in(caller, lambda x: x.cumsum(0).cumsum(1), X)[0]


def large_copies(compiled, x):
    """The copies of matrices that XLA has added, fused or not."""
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", compiled.as_text())
    return [shape for shape in shapes if np.prod(list(map(int, shape.split(",")))) >= x.size]


ROUTINES = {
    "qr": lambda a: jnp.linalg.qr(a)[0],
    "solve": lambda a: lax.linalg.triangular_solve(a[:, :5] * 2, a),
    "svd": lambda a: jnp.linalg.svd(a, compute_uv=False)[:, None] * jnp.ones_like(a),
}


@pytest.mark.parametrize("rows", [5, 9], ids=["square", "tall"])
@pytest.mark.parametrize("name", ROUTINES)
def test_no_matrix_is_copied_between_a_group_and_lapack(name, rows):
    fn = lambda x: ROUTINES[name](x * 2 + 32 * jnp.eye(rows, 5)) * 4
    x = whole_numbers(3, rows, 5)

    fused = cinnjax.fuse(fn, backend="native", deny=["qr", "svd", "triangular_solve"]).lower(x)

    assert fused.as_text().count("custom_call @cinnjax") == 2
    assert not large_copies(fused.compile(), x)
    assert_same(fused.compile()(x), jax.jit(fn)(x))


def test_a_square_matrix_is_not_overwritten_in_another_layout():
    def fn(x):
        q = jnp.linalg.qr(y := x * 2 + 32 * jnp.eye(6))[0]
        return q * 2, y

    x = whole_numbers(6, 6)
    assert_same(run_natively(fn, jnp.array(x), deny=["qr"], donate_argnums=0), jax.jit(fn)(x))


def test_the_mask_of_a_batched_loop_that_xla_keeps_joins_the_group_in_it(every_group_pays):
    def fn(x, trips, key):
        def step(carry):
            i, x, key = carry
            return i + 1, lax.optimization_barrier(x) * 2 + 1, jax.random.fold_in(key, i)

        _, x, key = lax.while_loop(lambda carry: carry[0] < trips, step, (0, x, key))
        return x, jax.random.key_data(key)

    args = whole_numbers(4, 64), np.int32([0, 3, 1, 2]), jax.random.split(jax.random.key(0), 4)
    options = {"deny": ["optimization_barrier"]}

    groups = partition_of(jax.vmap(fn), *args, **options).groups

    assert any({"mul", "select_n"} <= set(group.primitives) for group in groups)
    assert_equal(run_natively(jax.vmap(fn), *args, backend="auto", **options), jax.vmap(fn)(*args))


def test_a_whole_program_that_xla_would_hide_behind_its_dispatch_stays_with_xla():
    fn, x = lambda x: x / abs(x).sum(1, keepdims=True), normal(64, 64)
    (alone,), (beside,) = (partition_of(f, x).groups for f in (fn, lambda x: jnp.fft.fft(fn(x))))

    assert beside.estimate("cpu").pays and not alone.estimate("cpu").pays
