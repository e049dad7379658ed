"""A fused function lives, fails and dispatches as a jitted one does, and is found under any caller."""

import copy
import functools
import gc
import logging
import pickle
import re
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import cinnjax
from tests.support import assert_close, normal, run_python

X = normal(200, 300)


def softmax(x):
    return jax.nn.softmax(x)


def kernels(function, *args):
    return function.lower(*args).as_text().count("custom_call @cinnjax")


# Callers


def with_custom_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvps(lambda tangent, _, x: tangent)
    return custom


def with_custom_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return custom


def mapped(fn):
    return jax.shard_map(fn, mesh=jax.make_mesh((1,), ("i",)), in_specs=jax.P(), out_specs=jax.P())


CALLERS = {
    "jit": lambda fn: jax.jit(jax.jit(fn)),
    "grad": lambda fn: jax.grad(lambda x: fn(x)[:, 0].sum()),
    "vmap": jax.vmap,
    "scan": lambda fn: lambda x: lax.scan(lambda c, _: (fn(c), None), x, length=2)[0],
    "while": lambda fn: lambda x: lax.while_loop(lambda y: y.min() < 0, fn, x),
    "cond": lambda fn: lambda x: lax.cond(x.min() < 0, fn, jnp.sin, x),
    "platform": lambda fn: lambda x: lax.platform_dependent(x, cpu=fn, default=jnp.sin),
    "shard_map": mapped,
    "remat": lambda fn: jax.grad(jax.checkpoint(lambda x: fn(x)[:, 0].sum())),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "custom_vmap": jax.custom_batching.sequential_vmap,
    "linear_solve": lambda fn: lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, b: fn(b)),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_a_fused_function_is_found_under(caller):
    fused = jax.jit(caller(cinnjax.fuse(softmax, inline=True)))
    assert kernels(fused, X)
    assert_close(fused(X), jax.jit(caller(softmax))(X), 1e-5, 1e-7)


def test_each_call_has_its_own_options_and_the_callers_loops_have_none():
    ours, theirs = cinnjax.fuse(softmax), cinnjax.fuse(predict, backend="xla")
    text = jax.jit(functools.wraps(ours)(lambda x: lax.map(jnp.sin, ours(x) + theirs(x)))).lower(X).as_text()
    assert text.count("custom_call @cinnjax") == text.count("call @predict_0") == text.count("hlo.sine") == 1


def test_a_lowering_rule_may_call_a_fused_function():
    primitive = Primitive("library_softmax")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(cinnjax.fuse(softmax), multiple_results=False))
    assert_close(jax.jit(primitive.bind)(X), softmax(X))
    assert kernels(cinnjax.fuse(lambda x: primitive.bind(x)), X) == 1


@pytest.mark.parametrize("nested", [False, True])
def test_hoisted_constants_keep_their_order(nested):
    if not hasattr(jax.config, "jax_embedded_constants_max_bytes"):
        pytest.skip("this JAX embeds every constant")
    a, b, c = (jnp.asarray(normal(200, 300, seed=seed)) for seed in (1, 2, 3))
    inner, seen = jax.jit(lambda x: x * a), []

    def fn(x):
        y = lax.optimization_barrier(softmax(inner(x)))
        jax.debug.callback(seen.append, 1, ordered=True)
        return y * b - jax.jit(lambda: c)()

    previous = jax.config.jax_embedded_constants_max_bytes
    jax.config.update("jax_embedded_constants_max_bytes", 8)
    try:
        fused = cinnjax.fuse(fn, donate_argnums=0)
        fused = jax.jit(fused) if nested else fused
        assert kernels(fused, X)
        assert_close(fused(jnp.array(X)), fn(X), 1e-5, 1e-6)
    finally:
        jax.config.update("jax_embedded_constants_max_bytes", previous)
    jax.effects_barrier()
    assert seen == [1, 1]


# Lifetime


def test_clear_cache_traces_the_function_again():
    scale = [1.0]
    fused = cinnjax.fuse(lambda x: x * scale[0])
    assert fused(1.0) == jax.jit(lambda x: fused(x))(1.0) == 1
    scale[0] = 2.0
    fused.clear_cache()
    assert fused(1.0) == jax.jit(lambda x: fused(x))(1.0) == 2


class Model:
    def __init__(self, holder=lambda self: self.predict):
        self.weights = X[0].copy()
        self.step = cinnjax.fuse(holder(self))

    def predict(self, x):
        return softmax(x * self.weights)

    __call__ = predict


@pytest.mark.parametrize(
    "holder",
    [lambda m: m.predict, lambda m: m, lambda m: lambda x: m(x), lambda m: functools.partial(m)],
    ids=["method", "itself", "closure", "partial"],
)
def test_an_object_that_holds_its_own_fused_function_is_collected(holder):
    model = Model(holder)
    assert kernels(model.step, X)
    model.step(X).block_until_ready()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def pickled(function):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(function))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("make", [lambda: cinnjax.fuse(lambda x: softmax(x * X[0])), lambda: Model().step])
def test_a_copy_outlives_the_original(make, duplicate):
    twin = duplicate(make())
    gc.collect()
    assert_close(twin(X), softmax(X * X[0]), 1e-5)
    assert kernels(jax.jit(lambda x: twin(x)), X)


# Names


def predict(x, activation=jnp.tanh):
    return activation(x)


def with_nan_checks(fused):
    with jax.debug_nans(True):
        jax.vmap(lambda x: fused(x, jnp.log))(-abs(X))


MISTAKES = {
    "not an array": lambda jit: jit(predict)(X, jnp.tanh),
    "not an array, for a partial": lambda jit: jit(functools.partial(predict, X))(jnp.tanh),
    "unhashable": lambda jit: jit(predict, static_argnums=1)(X, []),
    "missing argument": lambda jit: jit(predict)(),
    "not a result": lambda jit: jit(predict, static_argnums=1)(X, str),
    "concrete": lambda jit: jit(predict, static_argnums=1)(X[0, 0], bool),
    "nan": lambda jit: with_nan_checks(jit(predict, static_argnums=1)),
    "compiled for others": lambda jit: jit(predict).lower(X).compile()(X[0]),
    "exported for others": lambda jit: jax.export.export(jit(predict))(X).call(X, X),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_an_error_reads_as_it_does_under_jit(mistake):
    def message(jit):
        with pytest.raises((TypeError, ValueError, FloatingPointError)) as caught:
            mistake(jit)
        return caught.type, re.sub(r"0x\w+", "", str(caught.value))

    ours, theirs = map(message, (cinnjax.fuse, jax.jit))
    assert ours == theirs


def test_the_mark_shows_nowhere(caplog):
    fused = cinnjax.fuse(lambda x: x + 1, deny=["sin"])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fused(1.0)
    assert "Compiling jit(<lambda>)" in caplog.text
    lowered = jax.jit(jax.grad(fused)).lower(1.0), fused.lower(1.0)
    texts = [x.as_text(debug_info=True) for x in lowered] + [str(jax.make_jaxpr(fused)(1.0)), repr(fused)]
    assert not re.search(r"cinnjax\[|Marked|deny", " ".join([*texts, caplog.text]))


# Dispatch


def repeated(fn, times):
    return lambda x: lax.fori_loop(0, times, lambda _, y: fn(y), x)


def settled(fn):
    return lambda x: lax.while_loop(lambda y: y[0, 0] < 0, fn, x)


@pytest.mark.parametrize(
    "make, is_long",
    [
        (lambda: cinnjax.fuse(softmax), False),
        (lambda: cinnjax.fuse(repeated(softmax, 3)), False),
        (lambda: cinnjax.fuse(repeated(softmax, 300)), True),
        (lambda: cinnjax.fuse(settled(softmax)), True),
        (lambda: jax.jit(repeated(cinnjax.fuse(softmax), 3)), False),
        (lambda: jax.jit(repeated(cinnjax.fuse(softmax), 300)), True),
        (lambda: jax.jit(settled(cinnjax.fuse(softmax))), True),
    ],
)
def test_xla_counts_enough_flops_to_dispatch_only_long_programs(make, is_long):
    function = make()
    compiled = function.lower(X).compile()
    assert kernels(function, X) == 1
    assert (compiled.cost_analysis()["flops"] >= 1000) == is_long
    # Nothing is added to a loop's body.
    text = compiled.as_text()
    assert text.count(" conditional(") == text[text.index("\nENTRY") :].count(" conditional(") == is_long


@pytest.mark.parametrize("devices", [1, 2])
def test_an_endless_call_returns_and_the_wait_for_it_yields_to_ctrl_c(devices):
    script = """
        import faulthandler, os, signal, threading, jax, jax.numpy as jnp, cinnjax

        def climb(x, top):
            return jax.lax.while_loop(lambda x: x.max() < top, lambda x: jnp.sin(x) + 1, x)

        mesh, each = jax.make_mesh((jax.device_count(),), ("i",)), jax.P("i")
        fused = cinnjax.fuse(jax.shard_map(climb, mesh=mesh, in_specs=(each, jax.P()), out_specs=each))
        x = jnp.ones(4098, device=jax.NamedSharding(mesh, each))
        assert "custom_call @cinnjax" in fused.lower(x, 0.0).as_text()
        fused(x, 0.0).block_until_ready()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.dump_traceback_later(60, exit=True)
        result = fused(x, 9.0)
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            result.block_until_ready()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            os._exit(0)
    """
    assert run_python(script, JAX_NUM_CPU_DEVICES=str(devices)) == "interrupted"
