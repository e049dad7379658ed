"""Whatever works with `jax.jit` works with `fuse`. Each scenario takes the one or the other as `jit`."""

import copy
import dataclasses
import functools
import inspect
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, io_callback
from jax.experimental.layout import Format, Layout
from jax.experimental.xla_metadata import set_xla_metadata

import cinnjax
from cinnjax.frontend import rewrite
from tests.support import assert_close, normal, run_python

X = normal(3, 4)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def new_loss():
    return lambda x: (jnp.sin(x) * jax.nn.softmax(x)).sum()


@scenario
def static_arguments(jit):
    fn = jit(lambda x, n, *, how: getattr(jnp, how)(x[:n]), static_argnums=1, static_argnames=iter(["how"]))
    return fn(X, 2, how="sin"), fn(X, 1, how="cos")


@scenario
def decorator_with_keywords(jit):
    @jit(static_argnames="n")
    def fn(x, n=2, self=1.0):
        return x**n * self

    return fn(X), fn(X, 3), fn(x=X, n=4, self=2.0)


@scenario
def pytrees(jit):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Pair:
        left: object
        right: object

    result = jit(lambda d: {"b": [Pair(d["p"].right * 2, None)], "a": d["p"].left})({"p": Pair(X, 3)})
    return result["a"], result["b"][0].left


@scenario
def weak_types(jit):
    return jit(lambda a, b: (a * 2, a * b, 3))(2.0, X.astype(np.float16))


@scenario
def methods(jit):
    class Scaler:
        factor = 3.0

        @jit(static_argnums=0)
        def scale(self, x):
            return x * self.factor

        def __call__(self, x):
            return x + self.factor

    return Scaler().scale(X), jit(Scaler())(X), jit(Scaler().__call__)(X)


@scenario
def other_callables(jit):
    fns = (
        functools.partial(lambda k, x: k * x, 2),
        jax.jit(new_loss()),
        jit(new_loss()),
        jnp.sin,
        operator.neg,
    )
    return [jit(fn)(X) for fn in fns], copy.deepcopy(jit(new_loss()))(X)


@scenario
def donation(jit):
    x, y = jnp.array(X), jnp.array(X)
    result = jit(lambda x, y: x.at[1].set(y[0]) * 2, donate_argnames="x")(x, y)
    return result, x.is_deleted(), y.is_deleted()


@scenario
def typed_keys(jit):
    keys, noise = jit(lambda key: (jax.random.split(key, 3), jax.random.uniform(key, (5,))))(
        jax.random.key(7)
    )
    return jax.random.key_data(keys), noise


@scenario
def stages(jit):
    fn = jit(new_loss())
    assert fn.eval_shape(X).shape == fn.trace(X).out_info.shape == ()
    result = fn.lower(jax.ShapeDtypeStruct(X.shape, X.dtype)).compile()(X)
    fn.clear_cache()
    return result, fn(X)


@scenario
def unused_arguments(jit):
    return [jit(lambda x, y: x * 2, keep_unused=keep)(X, X) for keep in (False, True)]


@scenario
def jvp_and_vjp(jit):
    fn = jit(new_loss())
    return jax.jvp(fn, (X,), (X,)), jax.vjp(fn, X)[1](2.0), jit(jax.grad(fn))(X)


@scenario
def hessian(jit):
    return jax.hessian(jit(new_loss()))(X[0]), jit(jax.hessian(new_loss()))(X[0])


@scenario
def vmap_and_outer_jit(jit):
    fn = jit(new_loss(), inline=True)
    return jax.vmap(fn, 1)(X), jax.jit(jax.vmap(jax.grad(fn)))(X), lax.map(fn, X)


@scenario
def checkpoints(jit):
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    named = lambda x: new_loss()(checkpoint_name(jnp.cos(x), "kept"))
    return jit(jax.grad(jax.checkpoint(named, policy=policy)))(X), jax.grad(jax.checkpoint(jit(named)))(X)


@scenario
def custom_derivatives(jit):
    clipped = jax.custom_vjp(lambda x: x * 2)
    clipped.defvjp(lambda x: (x * 2, x), lambda x, g: (jnp.clip(g * x, -0.1, 0.1),))
    steep = jax.custom_jvp(lambda x: jnp.sin(x))
    steep.defjvps(lambda t, _, x: 5 * t)
    loss = lambda x: steep(clipped(x)).sum()
    return jit(loss)(X), jax.grad(jit(loss))(X), jit(jax.grad(loss))(X)


@scenario
def custom_batching(jit):
    double = jax.custom_batching.sequential_vmap(lambda x: x * 2)
    return jit(double)(X), jax.vmap(jit(double))(X)


@scenario
def iterative_solvers(jit):
    matrix = X.T @ X + np.eye(4, dtype=X.dtype)
    loss = lambda b: jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b, tol=1e-8)[0].sum()
    scaled = jax.custom_batching.sequential_vmap(lambda x: jnp.ldexp(*jnp.frexp(x)))
    return jit(jax.value_and_grad(loss))(X[0]), jit(scaled)(X)


@scenario
def refs(jit):
    captured, passed = jax.new_ref(jnp.zeros(4)), jax.new_ref(jnp.array(X))

    @jit
    def fn(ref, x):
        local = jax.new_ref(x * 2)
        local[0] += 1
        captured[...] += ref[1] * local[0]
        ref[...] = jnp.sin(ref[...])
        return local[...]

    return fn(passed, X), fn(passed, X), captured[...], passed[...]


@scenario
def ordered_callbacks(jit):
    log = []

    def fn(x):
        for i in range(3):
            # Each callback is ready before the one that it must follow.
            value = x
            for _ in range(3 - i):
                value = lax.optimization_barrier(value + 1)
            io_callback(lambda v: log.append(float(v)), None, value, ordered=True)
        jax.debug.callback(lambda: log.append(0.0), ordered=True)

    jit(fn)(1.0)
    jax.effects_barrier()
    return log


@scenario
def checkified(jit):
    def fn(x, i):
        checkify.check(i < 9, "too large")
        return jnp.log(x[i])

    errors = checkify.all_checks
    checked = checkify.checkify(jit(fn), errors), jit(checkify.checkify(fn, errors))
    return [len(str(f(abs(X), i)[0].get()).split("(")[0]) for f in checked for i in (1, 5, 9)]


@scenario
def debug_nans(jit):
    fn = jit(lambda x: jnp.log(x) + 1)
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match=r"nan.* in log"):
            fn(-abs(X))
        return fn(abs(X))


@scenario
def disable_jit(jit):
    fn = jit(lambda x: x * 2 if isinstance(x, jax.core.Tracer) else x * 3)
    with jax.disable_jit():
        eager = fn(X)
    return eager, fn(X)


@scenario
def numpy_inputs_in_any_order_or_stride(jit):
    big, fn = normal(6, 8), jit(lambda x: x * jnp.arange(4.0) + x.sum(0))
    return [
        fn(x) for x in (np.asfortranarray(X), big[::2, ::-2], big.T[:3, :4], np.broadcast_to(X[0], (3, 4)))
    ]


@scenario
def sixty_four_bits(jit):
    with jax.enable_x64(True):
        result = jit(lambda x: jnp.cumsum(x) / 3)(X.astype(np.float64))
        return result.dtype == np.float64, np.asarray(result, np.float32)


@scenario
def platform_dependent_code(jit):
    return jit(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos))(X)


@scenario
def xla_metadata(jit):
    @jit
    def fn(x):
        with set_xla_metadata(tag="kept"):
            y = jnp.sin(x)
        return y * 2

    return fn(X), 'tag = "kept"' in fn.lower(X).as_text()


def mixed(key, x):
    """It has a loop, keys, a scatter and each decomposition."""
    noisy = lax.fori_loop(0, 9, lambda i, y: y.at[i % 3].add(jnp.sin(y[0])), jax.random.normal(key, x.shape))
    square = x @ x.T + jnp.eye(3)
    solved = jnp.linalg.solve(square, jnp.linalg.cholesky(square) @ noisy)
    return jax.image.resize(solved, (5, 7), "cubic"), jax.random.bits(jax.random.key(1), (5,)) >> 8


@scenario
def strict_settings(jit):
    key, x = jax.random.key(0), jnp.asarray(X)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_checks(True),
        jax.checking_leaks(),
        jax.debug_nans(True),
    ):
        return jit(lambda *args: mixed(*args))(key, x)


@scenario
def other_settings(jit):
    key, x = jax.random.key(0), jnp.asarray(X)
    with (
        jax.threefry_partitionable(False),
        jax.default_matmul_precision("highest"),
        jax.transfer_guard_device_to_host("disallow"),
    ):
        return jit(lambda *args: mixed(*args))(key, x)


@scenario
def named_axes(jit):
    fn = jit(lambda x: jnp.sin(x) / lax.psum(jnp.exp(x), "i"))
    return jax.vmap(fn, axis_name="i")(X), jax.pmap(fn, "i")(X[:1])


@scenario
def layouts(jit):
    by_columns = Format(Layout((1, 0)), jnp.asarray(X).sharding)
    x = jax.device_put(X, by_columns)
    fn = lambda x: x * jnp.arange(4.0) + x.sum(0)
    return jit(fn)(x), jit(fn, in_shardings=by_columns, out_shardings=by_columns)(x)


@scenario
def large_constants_inside_loops(jit):
    def total(table):
        look_up = jax.jit(lambda i: jnp.asarray(table)[i * 7])
        return jit(lambda x: lax.fori_loop(0, 99, lambda i, c: c + look_up(i), x))(X)

    return [total(normal(5000, seed=seed)) for seed in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, back_half, monkeypatch):
    decisions, decide = [], rewrite.decide
    monkeypatch.setattr(rewrite, "decide", lambda *args: decisions.append(decide(*args)) or decisions[-1])
    got, want = (SCENARIOS[name](jit) for jit in (functools.partial(cinnjax.fuse, backend="native"), jax.jit))
    assert decisions and all(decision.code for decision in decisions), "a group was not compiled"
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, rtol=1e-5, atol=1e-6)


def test_a_fused_function_looks_like_a_jitted_one():
    def fn(x, scale=2):
        """Its documentation."""

    fn.tag = "mine"
    fused = cinnjax.fuse(fn)
    assert type(fused) is type(jax.jit(fn))
    assert (fused.__wrapped__, fused.__name__, fused.__doc__, fused.tag) == (fn, "fn", fn.__doc__, "mine")
    assert inspect.signature(fused) == inspect.signature(fn)


@pytest.mark.parametrize("shape", ["3, 4", "rows, columns"])
def test_an_export_is_portable(shape):
    fused = cinnjax.fuse(new_loss(), backend="native")
    fused(X)
    exported = jax.export.export(fused)(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32))
    assert "@cinnjax" not in exported.mlir_module()
    assert_close(exported.call(X), new_loss()(X))
    assert_close(jax.jit(jax.grad(exported.call))(X), jax.grad(new_loss())(X), atol=1e-6)


def test_other_programs_lower_as_they_did_without_cinnjax():
    script = """
        import jax, numpy as np
        def text():
            inner = jax.jit(jax.nn.softmax)
            fn = lambda x: jax.lax.map(inner, jax.numpy.linalg.inv(x))
            return jax.jit(fn).lower(np.eye(3, dtype="f")).as_text()
        before = text()
        import cinnjax
        cinnjax.fuse(lambda x: jax.numpy.linalg.inv(x), backend="native").lower(np.eye(3, dtype="f"))
        jax.clear_caches()
        print(text() == before)
    """
    assert run_python(script) == "True"
