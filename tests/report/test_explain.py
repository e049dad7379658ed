"""`explain` as data: it tells what lowering really does."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cinnjax
from cinnjax import pipeline
from cinnjax.jax_ir import catalogue
from cinnjax.report.advice import advice
from cinnjax.runtime import machine
from tests.report.programs import X, broken_loop, line_of, on_xla, two_groups
from tests.support import assert_close, cpu_with


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_groups_and_refusals():
    report = cinnjax.explain(two_groups, shaped(*X.shape))

    assert [(g.name, g.kind, g.backend) for g in report.groups] == [
        ("two_groups_0", "reduction", "native"),
        ("two_groups_1", "reduction", "native"),
    ]
    assert {"exp", "reduce_max"} <= set(report.groups[0].primitives)
    (refusal,) = report.refusals
    assert (refusal.primitive, refusal.source.line) == ("approx_top_k", line_of(two_groups, "approx"))
    assert "a library call" in refusal.reason
    assert report.operations - 1 == report.fused_operations == sum(len(g.primitives) for g in report.groups)
    # Each of three steps reads and writes an array, and XLA's writes its indices too.
    assert (report.least_bytes, report.bytes_moved) == (2 * X.nbytes, 7 * X.nbytes)


def test_every_stage_of_a_group():
    group = cinnjax.explain(two_groups, X).groups[0]
    (kernel,) = group.kernels

    assert_close(jax.extend.core.jaxpr_as_fun(group.jaxpr)(X), [np.exp(X - X.max(-1, keepdims=True))])
    assert "stablehlo.exponential" in group.stablehlo
    assert "exp(" in kernel.unscheduled and "lanes" not in kernel.unscheduled
    assert "exp(" in kernel.loops and "lanes" in kernel.loops and "lanes" in kernel.schedule
    assert re.search(r"^define .*<\d+ x float>", kernel.llvm, re.DOTALL)
    assert re.search(r"vfmadd\d+ps|fmla", kernel.assembly)


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
def test_assembly_for_other_hosts(triple):
    cpu = machine.Cpu(triple, "generic", "+neon", 128, 32 << 10, 512 << 10, 2)
    with mock.patch.object(machine, "detect", return_value=cpu):
        assert "fmla" in cinnjax.explain(two_groups, X).kernels[0].assembly


@pytest.mark.parametrize("backend", ["auto", "native", "xla"])
@pytest.mark.parametrize("fn", [two_groups, broken_loop, lambda x: on_xla(x + 1).sum()])
@pytest.mark.parametrize("rows", [1, 96])
def test_the_groups_shown_as_ours_are_those_that_lowering_calls(fn, backend, rows):
    fused = cinnjax.fuse(fn, backend=backend)
    called = re.findall(r'name = "cinnjax_\w+_(\d+)"', fused.lower(X[:rows]).as_text())

    groups = cinnjax.explain(fused, X[:rows]).groups

    assert groups
    assert [g.name.rpartition("_")[2] for g in groups if g.backend == "native"] == sorted(called)
    assert all(bool(g.kernels) == (g.backend == "native") and g.reason for g in groups)


def test_a_declined_group_is_refused_with_the_cost_models_reason():
    report = cinnjax.explain(lambda x: jnp.sin(x) + 1, shaped(3))

    assert [(r.primitive, r.group) for r in report.refusals] == [("sin", "<lambda>_0"), ("add", "<lambda>_0")]
    assert "no gain" in report.groups[0].reason == report.refusals[0].reason
    assert "stablehlo.sine" in report.groups[0].stablehlo
    assert report.fused_operations == 0


def test_a_loop_names_what_stopped_it():
    report = cinnjax.explain(broken_loop, X)

    assert [r.primitive for r in report.refusals] == ["scan", "approx_top_k"]
    assert f"approx_top_k at programs.py:{line_of(broken_loop, 'approx')}:" in report.refusals[0].reason
    assert report.bytes_moved >= 4 * 4 * X.nbytes


def test_a_failed_compile_is_shown_not_raised():
    with mock.patch.object(pipeline, "compile", side_effect=ZeroDivisionError("oops")):
        report = cinnjax.explain(cinnjax.fuse(two_groups, backend="native"), X)

    assert "ZeroDivisionError: oops" in report.groups[0].reason
    assert "raises CompileError" in str(report)
    assert "report it" in report.refusals[-1].advice


def test_options_and_keywords_of_a_fused_function_apply():
    @cinnjax.fuse(static_argnames="power", deny=["exp"], backend="native")
    def fn(x, *, power):
        return jnp.exp(x**power)

    report = cinnjax.explain(fn, X, power=3)

    assert [g.primitives for g in report.groups] == [("integer_pow",)]
    assert [(r.primitive, "deny" in r.advice) for r in report.refusals] == [("exp", True)]


def test_a_fused_method_brings_its_object_and_options():
    class Model:
        @cinnjax.fuse(static_argnums=0, deny=["exp"])
        def apply(self, x):
            return jnp.exp(x)

    assert [refusal.primitive for refusal in cinnjax.explain(Model().apply, X).refusals] == ["exp"]


def test_nothing_runs():
    callback = mock.Mock()
    x = jnp.asarray(X)

    def fn(x):
        jax.debug.callback(lambda value: callback(), x)
        return two_groups(x)

    cinnjax.explain(cinnjax.fuse(fn, donate_argnums=0), x).to_html()
    jax.effects_barrier()

    assert not callback.called and not x.is_deleted()


def test_a_report_outlives_its_precision_and_host():
    with jax.enable_x64(), mock.patch.object(machine, "detect", return_value=cpu_with(128)):
        report = cinnjax.explain(two_groups, shaped(*X.shape, dtype=jnp.float64))

    assert "xf32" not in report.groups[0].stablehlo
    assert "<2 x double>" in report.kernels[0].llvm


def test_cuda_without_a_device():
    def paths(returns):
        return jnp.exp(jnp.cumsum(jnp.log1p(returns), -1))

    report = cinnjax.explain(cinnjax.fuse(paths, backend="native"), shaped(8192, 2048), platform="cuda")

    (kernel,) = report.kernels
    assert ".entry" in kernel.assembly and "nvvm" in kernel.llvm and "log1p(" in kernel.loops
    assert f"range(i32 0, {kernel.launch.threads}) i32 @llvm.nvvm.read.ptx.sreg.tid.x" in kernel.llvm
    assert f"{kernel.launch.blocks:,} blocks of {kernel.launch.threads} threads" in " ".join(
        str(report).split()
    )
    assert "PTX" in report.to_html()
    assert "no gain" in cinnjax.explain(jax.nn.gelu, shaped(8192, 2048), platform="cuda").groups[0].reason


def test_other_platforms_get_jitted_groups():
    report = cinnjax.explain(two_groups, X, platform="tpu")

    assert [g.backend for g in report.groups] == ["xla", "xla"]
    assert [r.primitive for r in report.refusals] == ["approx_top_k"]


def test_the_switch_that_disables_fusion_is_mentioned(monkeypatch):
    assert "CINNJAX_DISABLE" not in str(cinnjax.explain(jnp.sin, X))
    monkeypatch.setenv("CINNJAX_DISABLE", "1")
    assert "CINNJAX_DISABLE" in str(cinnjax.explain(jnp.sin, X))


def test_common_reasons_have_advice_of_their_own():
    def fn(x, ref):
        ref[...] = x
        x = jax.lax.optimization_barrier(jnp.fft.fft(x @ x.T)).real
        return jax.pure_callback(np.sin, x, x) * 2

    refusals = cinnjax.explain(fn, shaped(900, 900), jax.new_ref(jnp.zeros((900, 900)))).refusals
    reasons = {refusal.reason for refusal in refusals} | set(catalogue.REFUSED.values())

    assert {"dot_general", "transpose", "fft", "pure_callback"} <= {r.primitive for r in refusals}
    assert [reason for reason in reasons if advice(reason) == advice("")] == []


def test_bad_input():
    with pytest.raises(ValueError, match=r"'cpu', 'cuda'.*not 'gpu'"):
        cinnjax.explain(jnp.sin, X, platform="gpu")
    with pytest.raises(TypeError, match="must be a function"):
        cinnjax.explain(X)
    with pytest.raises(ZeroDivisionError):
        cinnjax.explain(lambda x: 1 // 0, X)
