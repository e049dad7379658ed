"""`check` passes right kernels, and finds and places a fault in a broken one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cinnjax
from cinnjax.trial.difference import allowed, compare
from tests.gpu.emulated import emulated
from tests.report.broken import miscompiled
from tests.report.programs import X, broken_loop, line_of, on_xla, two_groups
from tests.support import INF, NAN, assert_same, f32, normal, run_python


def natively(fn, **options):
    return cinnjax.fuse(fn, backend="native", **options)


def test_right_kernels_pass():
    result = cinnjax.check(two_groups, X)

    assert result and result.first is None and "2 groups agree" in str(result)
    assert [(g.name, g.calls) for g in result.groups] == [("two_groups_0", 1), ("two_groups_1", 1)]
    assert 0 < max(group.error for group in result.groups) < 1e-5


@pytest.mark.parametrize(
    "right, primitive, verdicts",
    [("tanh", "tanh", ["close", "differs"]), ("exponential", "exp", ["differs", "close"])],
)
def test_a_broken_kernel_is_named_with_its_line(right, primitive, verdicts):
    with miscompiled(right, "sine"):
        result = cinnjax.check(two_groups, X)

    first, line = result.first, line_of(two_groups, f"jnp.{primitive}")
    assert not result and [group.verdict for group in result.groups] == verdicts
    assert (first.primitive, first.source.line) == (primitive, line) and first.error > 0.1
    for view in str(result), result._repr_html_():
        assert f"{first.name} differs" in view and f"programs.py:{line}" in view


def test_a_fault_in_an_imaginary_part():
    fn = lambda x: jax.lax.complex(x, jnp.tanh(x)) * 2
    assert cinnjax.check(natively(fn), X)
    with miscompiled("tanh", "sine"):
        result = cinnjax.check(natively(lambda x: fn(x)), X)
    assert not result and result.first.primitive == "tanh" and "differs" in result._repr_html_()


def test_the_values_shown_are_the_real_ones():
    with miscompiled("tanh", "sine"):
        worst = cinnjax.check(natively(jnp.tanh), X).first.difference

    np.testing.assert_allclose(worst.got, np.sin(X[worst.index]), 1e-5)
    np.testing.assert_allclose(worst.expected, np.tanh(X[worst.index]), 1e-5)


def test_a_fault_that_shows_only_in_later_trips_of_a_loop():
    with miscompiled("tanh", "sine"):
        first = cinnjax.check(broken_loop, X).first

    assert (first.calls, first.primitive) == (4, "tanh")


def test_a_fault_among_keys_integers_and_doubles():
    def fn(key):
        keys = jax.random.split(key, 250)
        return keys, jnp.maximum(jax.random.key_data(keys) >> 28, 4) * np.float64(np.pi)

    with jax.enable_x64():
        assert cinnjax.check(natively(fn), jax.random.key(0)).groups[0].verdict == "identical"
        with miscompiled("maximum", "minimum"):
            first = cinnjax.check(natively(fn), jax.random.key(0)).first

    assert (first.output, first.primitive) == ("f64[250,2]", "max")


def test_a_branch_that_is_not_taken_is_not_passed_off_as_checked():
    result = cinnjax.check(lambda x, flag: jax.lax.cond(flag, two_groups, on_xla, x), X, False)

    assert [group.verdict for group in result.groups] == ["not run", "not run"]
    assert "nothing was checked" in str(result)
    assert "nothing was checked" in str(cinnjax.check(jnp.sin, 1.0))


def test_cancellation_is_no_fault_and_hides_none():
    def residue(x):
        x = jnp.tanh(x)
        return (x - x.mean(-1, keepdims=True)).sum(-1)

    assert [group.verdict for group in cinnjax.check(residue, X).groups] == ["sensitive"]
    with miscompiled("subtract", "add"):
        assert not cinnjax.check(residue, X)


def test_the_tolerance_can_be_set():
    small = X / 100
    with miscompiled("tanh", "sine"):
        assert cinnjax.check(natively(jnp.tanh), small, rtol=1e-2)
        assert not cinnjax.check(natively(jnp.tanh), small, rtol=1e-6)


@pytest.mark.parametrize(
    "got, expected, verdict",
    [
        (f32([1, NAN, INF]), f32([1, NAN, INF]), "identical"),
        (f32([1.000001, -NAN, INF]), f32([1, NAN, INF]), "close"),
        (f32([1, NAN]), f32([1, 2]), "differs"),
        (f32([1, 2]), f32([1, NAN]), "differs"),
        (f32([1, -INF]), f32([1, INF]), "differs"),
        (f32([1, 1.01, 1, 1e30]), f32([1, 1, 1, 1e30]), "differs"),
        (np.int64([2**62 + 1]), np.int64([2**62]), "differs"),
        (np.array(True), np.array(False), "differs"),
    ],
)
def test_comparison(got, expected, verdict):
    assert compare(got, expected, allowed(expected.dtype, None, False)).verdict == verdict


def test_the_function_and_its_arguments_are_left_as_they_were():
    def fn(x, total):
        total[...] += 1
        return jnp.tanh(x) - x.mean(-1, keepdims=True)

    fused, x, total = natively(fn, donate_argnums=0), jnp.asarray(X), jax.new_ref(jnp.zeros(()))

    assert cinnjax.check(fused, x, total).groups[0].calls == 1
    assert_same((x, total[...]), (X, f32(0)))
    assert "callback" not in fused.lower(x, total).as_text()


def test_each_shard_is_checked():
    script = """
        import jax, cinnjax
        from tests.report.broken import miscompiled
        from tests.report.programs import X
        mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
        fn, rows = lambda x: jax.nn.softmax(jax.numpy.tanh(x)), jax.P("rows")
        with jax.set_mesh(mesh):
            x = jax.device_put(X, rows)
            for spelling in fn, jax.shard_map(fn, in_specs=rows, out_specs=rows):
                print(*[(g.calls, g.verdict) for g in cinnjax.check(spelling, x).groups])
            with miscompiled("tanh", "sine"):
                print(cinnjax.check(fn, x).first.primitive)
    """
    lines = run_python(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").splitlines()

    assert lines == ["(2, 'close')", "(2, 'close')", "tanh"]


def test_the_gpus_kernels_are_checked_too():
    with emulated() as record:
        result = cinnjax.check(natively(jax.nn.softmax), X[:8])

    assert record.launches and [group.verdict for group in result.groups] == ["close"]


def test_bad_input():
    with pytest.raises(TypeError, match="needs real arrays"):
        cinnjax.check(jnp.sin, jax.ShapeDtypeStruct((3,), f32))
    with pytest.raises(ValueError, match="rtol"):
        cinnjax.check(jnp.sin, normal(3), rtol=-1)
