"""The options of `fuse`, and what it says about wrong ones."""

import gc
import traceback
import weakref

import jax
import jax.numpy as jnp
import pytest

import cinnjax
from cinnjax import api
from cinnjax.frontend import hook
from cinnjax.options import Options
from tests.frontend.helpers import partition_of, reasons
from tests.support import assert_same, normal, run_python


def chain(x):
    return jnp.sin(jnp.exp(jnp.cos(x)))


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"backend": "fast"}, ValueError, "backend must be 'auto', 'native' or 'xla', not 'fast'"),
        ({"backend": ["xla"]}, ValueError, "backend must be"),
        ({"deny": ["epx"]}, ValueError, "deny: there is no primitive named 'epx'. Did you mean 'exp'"),
        ({"allow": ["sum"]}, ValueError, "allow: .*'reduce_sum'"),
        ({"deny": [jnp.exp]}, TypeError, "deny takes names of primitives"),
        ({"allow": 3}, TypeError, "allow takes names of primitives"),
        ({"static_argname": "n"}, TypeError, "no option 'static_argname'.*static_argnames"),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        cinnjax.fuse(**options)


@pytest.mark.parametrize("value", [None, 3, "xla"])
def test_only_functions_are_fused(value):
    with pytest.raises(TypeError, match="Expected a callable"):
        cinnjax.fuse(value)


@pytest.mark.parametrize("deny", ["exp", ["exp"], iter(["exp"])], ids=type)
def test_deny_splits_a_group(deny):
    partition = partition_of(chain, normal(4), deny=deny)
    assert [group.primitives for group in partition.groups] == [("cos",), ("sin",)]
    assert reasons(partition) == {"exp": "denied by the deny option"}


def test_deny_wins_over_allow():
    partition = partition_of(chain, normal(4), allow=["exp", "sin"], deny=["sin"])
    assert [group.primitives for group in partition.groups] == [("exp",)]
    assert reasons(partition) == {"cos": "not listed in the allow option", "sin": "denied by the deny option"}


def test_an_empty_allow_list_allows_nothing():
    assert partition_of(chain, normal(4), allow=[]).groups == ()


def test_a_nested_function_keeps_its_own_options():
    inner = cinnjax.fuse(chain, deny=["exp"])
    partition = partition_of(lambda x: jnp.exp(inner(x)), normal(4))
    assert [group.primitives for group in partition.groups] == [("cos",), ("sin",), ("exp",)]


def test_nested_functions_with_equal_options_share_groups():
    inner = cinnjax.fuse(chain)
    assert len(partition_of(lambda x: inner(x) + inner(2 * x), normal(4)).groups) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_platform_as_backend_means_what_it_does_to_jit():
    fused = cinnjax.fuse(chain, backend="cpu")
    assert api.origin(fused).jit_options == {"backend": "cpu"}
    assert_same(fused(normal(4)), jax.jit(chain)(normal(4)))


def test_the_origin_of_a_function():
    fused = cinnjax.fuse(chain, backend="xla", donate_argnums=0)
    assert api.origin(fused) == api.Origin(chain, Options("xla"), {"donate_argnums": 0})
    for wrapped in (jax.grad(fused), jax.jit(fused)):
        assert api.origin(wrapped) == api.Origin(wrapped, Options(), {})


def test_the_environment_can_disable_fusion(monkeypatch):
    monkeypatch.setenv("CINNJAX_DISABLE", "1")
    x = normal(4)
    assert cinnjax.fuse(chain, backend="xla").lower(x).as_text() == jax.jit(chain).lower(x).as_text()
    monkeypatch.setenv("CINNJAX_DISABLE", "maybe")
    with pytest.raises(ValueError, match="CINNJAX_DISABLE must be"):
        cinnjax.fuse(chain)


def test_a_wrong_thread_count_is_an_error_and_no_fallback(monkeypatch):
    monkeypatch.setenv("CINNJAX_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="CINNJAX_NUM_THREADS"):
        cinnjax.fuse(lambda x: chain(x))(normal(300, 300))


def test_errors_in_the_function_keep_their_type_and_traceback():
    def faulty(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        cinnjax.fuse(faulty)(1.0)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "faulty"


def test_a_tracing_error_names_the_function_and_argument():
    def branchy(value):
        return 1 if value else 2

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"branchy at \S*test_options(.|\n)*value"):
        cinnjax.fuse(branchy)(1.0)


def test_fusing_one_function_again_does_not_lower_it_again(monkeypatch):
    fn, lowered, fused = lambda x: x + 1, [], hook._lower_fused
    monkeypatch.setattr(hook, "_lower_fused", lambda *args: lowered.append(1) or fused(*args))
    for _ in range(3):
        cinnjax.fuse(fn)(1.0)
        gc.collect()
    assert len(lowered) == 1


def test_a_function_lives_exactly_as_long_as_its_fused_form():
    fn = lambda x: x + 1
    fused, alive = cinnjax.fuse(fn, backend="xla"), weakref.ref(fn)
    del fn
    gc.collect()
    assert fused(1.0) == 2
    del fused
    gc.collect()
    assert alive() is None


def test_importing_loads_no_compiler():
    script = """
        import sys, cinnjax
        print([m for m in sys.modules if m.startswith(("llvmlite", "matplotlib", "rich", "cinnjax.runtime"))])
    """
    assert run_python(script) == "['cinnjax.runtime', 'cinnjax.runtime.ffi']"  # for serialised executables
