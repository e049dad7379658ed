"""Lowering rules, and jaxprs as modules of their own."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from jax._src.interpreters import mlir as private_mlir
from jax.extend import core
from jax.interpreters import mlir
from jaxlib.mlir import ir

from cinnjax.jax_ir.compat.equations import Jaxpr, opened
from cinnjax.jax_ir.compat.meshes import without_mesh

Rule: TypeAlias = Callable[..., Any]


def lower_inline(ctx: mlir.LoweringRuleContext, *args: Any, jaxpr: Jaxpr, **_: Any) -> Any:
    """A lowering rule that emits the equations of `jaxpr`, which has no effects."""
    inner, values = opened(jaxpr)
    constants = [
        mlir.ir_constant(value, const_lowering=ctx.const_lowering, aval=var.aval)
        for var, value in zip(inner.constvars, values, strict=True)
    ]
    outputs, _tokens = mlir.jaxpr_subcomp(
        ctx.module_context,
        inner,
        ctx.name_stack,
        ctx.tokens_in,
        constants,
        *args,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=ctx.traceback,
    )
    return outputs


def location_named(ctx: mlir.LoweringRuleContext, name: str) -> ir.Location:
    """That of the equation being lowered, as if its primitive had this name. It survives inlining."""
    primitive = core.Primitive(name)
    return private_mlir.source_info_to_location(ctx.module_context, primitive, ctx.name_stack, ctx.traceback)


def lower_call(ctx: mlir.LoweringRuleContext, *args: Any, name: str, jaxpr: Jaxpr, **_: Any) -> Any:
    """A lowering rule that emits `jaxpr` as a function, and a call to it."""
    return mlir.core_call_lowering(ctx, *args, name=name, call_jaxpr=jaxpr)


PORTABLE = frozenset({"digamma", "lgamma", "dot_general_ext"})
"""These take their rule for export. Otherwise the first two call jaxlib, and the last, which cannot be
exported, would pass for a plain product."""


def _portably(rule: Rule, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    """Only `rule` itself sees the change. JAX caches what it expands to, for all other equations too."""

    class Portable(mlir.LoweringRuleContext):
        def is_forward_compat(self) -> bool:
            return True

    fields = {field.name: getattr(ctx, field.name) for field in dataclasses.fields(ctx)}
    return rule(Portable(**fields), *args, **params)


def has_own_lapack() -> bool:
    """Whether XLA's LAPACK runs each matrix on one thread. Older versions use SciPy's, with its threads."""
    return bool(jax.__version_info__ >= (0, 12))


def cpu_rule(primitive: core.Primitive) -> Rule:
    rule: Rule = private_mlir._platform_specific_lowerings["cpu"][primitive].rule
    return rule


def lower_to_module(jaxpr: Jaxpr, rules: Mapping[core.Primitive, Rule]) -> ir.Module:
    """A jaxpr on one device as a module with its own context, where `rules` replace JAX's.

    The rules are the CPU's for every target, so that the back half meets one spelling of each operation.
    They are those of `jax.jit`, but for `PORTABLE`. The module is marked for export only so that a fused
    function inside it is not replaced by a call.
    """
    avals = {"in_avals": jaxpr.in_avals}
    if _takes_out_avals():
        avals["out_avals"] = jaxpr.out_avals
    on_cpu = private_mlir._platform_specific_lowerings["cpu"]
    portable = {p: functools.partial(_portably, on_cpu[p].rule) for p in on_cpu if p.name in PORTABLE}
    overrides: Any = tuple({**portable, **rules}.items())
    with without_mesh():
        return mlir.lower_jaxpr_to_module(
            "group",
            jaxpr,
            num_const_args=0,
            ordered_effects=[],
            platforms=("cpu",),
            backend=None,
            axis_context=mlir.ShardingContext(1),
            donated_args=[False] * len(jaxpr.in_avals),
            lowering_parameters=mlir.LoweringParameters(
                overrides,
                for_export=True,
                export_ignore_forward_compatibility=True,
                hoist_constants_as_args=False,
            ),
            **avals,
        ).module


@functools.cache
def _takes_out_avals() -> bool:
    return "out_avals" in inspect.signature(mlir.lower_jaxpr_to_module).parameters
