"""`enable` fuses every jit in the process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import cinnjax
from cinnjax import switch
from cinnjax.frontend import hook, rewrite
from cinnjax.runtime import load
from tests.support import assert_close, normal, run_python

X = normal(200, 300)


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    cinnjax.disable()


@pytest.fixture
def loads():
    with mock.patch.object(load, "load", wraps=load.load) as mocked:
        yield mocked


def softmax():
    return jax.jit(lambda x: jax.nn.softmax(x))


def is_fused(function):
    return "custom_call @cinnjax" in function.lower(X).as_text()


def test_a_function_that_was_compiled_before_follows_the_switch(loads):
    function = softmax()
    want = function(X)
    cinnjax.enable()
    got = function(X)
    assert loads.call_count == 1 and loads.call_args.args[1] == "<lambda>_0" and is_fused(function)
    assert_close(got, want, 1e-5)
    cinnjax.disable()
    assert not is_fused(function)
    cinnjax.enable()
    function(X)
    assert loads.call_count == 1


def test_blocks_nest_and_end_on_an_error():
    function = softmax()
    with pytest.raises(ZeroDivisionError), cinnjax.enabled():
        with cinnjax.enabled(allow=[]):
            assert not is_fused(function)
        assert is_fused(function)
        raise ZeroDivisionError
    assert not is_fused(function)


def test_enable_reaches_every_thread_and_a_block_only_its_own():
    function, meeting = softmax(), threading.Barrier(4)

    def in_a_block(is_on):
        with cinnjax.enabled() if is_on else switch.off():
            meeting.wait()
            return is_fused(function)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(in_a_block, [True, False] * 2)) == [True, False] * 2
        with cinnjax.enabled():
            assert not pool.submit(is_fused, function).result()
        cinnjax.enable()
        assert pool.submit(is_fused, function).result()


@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.jit(lambda x: f(x))])
def test_a_fused_function_keeps_its_own_options(around):
    with cinnjax.enabled("native"):
        assert not is_fused(around(cinnjax.fuse(lambda x: jax.nn.softmax(x), allow=[])))
    with cinnjax.enabled(allow=[]):
        assert is_fused(around(cinnjax.fuse(lambda x: jax.nn.softmax(x))))


def test_a_fused_function_inside_a_tiny_program_is_still_fused():
    inner = cinnjax.fuse(lambda x: x + 1, backend="native")
    with cinnjax.enabled():
        assert is_fused(jax.jit(lambda x: inner(x[0, :2])))


def test_eager_operations_and_tiny_programs_are_not_even_partitioned():
    small, large = jnp.asarray(X[:20, :30]), jnp.ones((1100, 1000))
    with mock.patch.object(hook.Program, "partition", side_effect=AssertionError), cinnjax.enabled():
        jnp.std(small), jnp.median(small), jnp.searchsorted(small[0], small[1]), jnp.exp(large)
        jax.random.gamma(jax.random.key(0), 2.0, (5,))
        jax.jit(lambda x: jnp.tanh(x).sum())(small)


def test_an_eager_loop_and_a_large_eager_function_are_fused(loads):
    swing = lambda: lax.fori_loop(0, 1000, lambda _, x: x - 0.01 * jnp.sin(x), X[0])
    want = swing()
    with cinnjax.enabled():
        assert_close(swing(), want, 1e-4)
        jnp.std(jnp.ones((1100, 1000)), 1)
    assert loads.call_count == 2


def test_a_function_of_jaxs_is_no_eager_operation_if_the_user_compiles_it():
    with cinnjax.enabled():
        assert is_fused(jax.jit(jax.nn.softmax))
        assert "@cinnjax" in jax.pmap(lambda x: jax.nn.softmax(x)).lower(X[None]).as_text()


def test_an_export_stays_portable():
    with cinnjax.enabled("native"):
        assert "cinnjax" not in jax.export.export(softmax())(X).mlir_module().split("#loc")[0]


def test_a_failure_leads_back_to_the_users_program(monkeypatch):
    monkeypatch.setattr(rewrite, "rewrite", mock.Mock(side_effect=KeyError("oops")))
    with cinnjax.enabled(), pytest.warns(cinnjax.FallbackWarning, match="fuse <lambda> .*oops"):
        assert not is_fused(softmax())
    with cinnjax.enabled("native"), pytest.raises(cinnjax.CompileError):
        is_fused(softmax())


def test_the_tools_compare_with_xla_and_take_the_options(loads):
    with cinnjax.enabled("native", deny=["exp"]):
        assert cinnjax.explain(jax.nn.softmax, X).refusals[0].primitive == "exp"
        assert cinnjax.benchmark(jax.nn.softmax, X, seconds=0.01).groups == loads.call_count == 2


@pytest.mark.parametrize("turn_on", [cinnjax.enable, cinnjax.enabled])
def test_a_wrong_value_names_the_valid_ones(turn_on):
    with pytest.raises(ValueError, match="'auto', 'native' or 'xla', not 'fast'"):
        turn_on("fast")
    with pytest.raises(ValueError, match="Did you mean 'exp'"):
        turn_on(deny=["expp"])
    assert switch.current() is None


def test_cinnjax_disable_wins(monkeypatch):
    monkeypatch.setenv("CINNJAX_DISABLE", "1")
    cinnjax.enable()
    with cinnjax.enabled():
        assert not is_fused(softmax())
    assert not is_fused(softmax())


def test_the_environment_enables_on_import_and_eager_work_loads_no_compiler():
    script = """
        import os, sys, jax, jax.numpy as jnp
        try:
            import cinnjax
        except ValueError as error:
            print(error)
        os.environ["CINNJAX_ENABLE"] = "1"
        import cinnjax
        jnp.std(jnp.arange(100.0))
        print("llvmlite" in sys.modules or "cinnjax.frontend.partition" in sys.modules)
        print("@cinnjax" in jax.jit(lambda x: jax.nn.softmax(x)).lower(jnp.ones((200, 300))).as_text())
    """
    assert run_python(script, CINNJAX_ENABLE="yes").splitlines() == [
        "CINNJAX_ENABLE must be 1, 0, true or false, not 'yes'",
        "False",
        "True",
    ]
