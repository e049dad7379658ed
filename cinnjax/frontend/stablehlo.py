"""Lowers a group to the StableHLO module that the back half compiles."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

from cinnjax.frontend import decompose, sharding
from cinnjax.frontend.decompose import signs
from cinnjax.frontend.decompose.matrices import tracing
from cinnjax.jax_ir import compat
from cinnjax.policy.estimate import Work
from cinnjax.policy.offload import factorisations
from cinnjax.policy.offload.factorisations import Use
from cinnjax.policy.offload.work import OPEN_ENDED_TRIPS


def module(jaxpr: compat.Jaxpr, is_cpu: bool) -> ir.Module:
    """`jaxpr` on one device, with library calls decomposed but for those a kernel makes. Keys are words."""
    lowered = compat.lower_to_module(sharding.local(jaxpr), _rules(is_cpu))
    _drop_sharding_hints(lowered)
    return lowered


def work(lowered: ir.Module) -> Work:
    """Roughly what a primitive does that has no rule of its own. A product in it is taken to get no tiles."""
    found: Work = defaultdict(float, equation=1, open_ended=len(_operations(lowered, {"stablehlo.while"})))
    for op in _operations(lowered):
        arrays = [x.type for x in (*op.operands, *op.results) if isinstance(x.type, ir.RankedTensorType)]
        sizes = [math.prod(array.shape) for array in arrays]
        if op.name in ("stablehlo.dot_general", "stablehlo.convolution"):
            found["untiled_multiply"] += math.sqrt(math.prod(sizes))
        elif op.name == "stablehlo.sort":
            steps = sizes[0] * math.log2(
                1 + arrays[0].shape[ir.IntegerAttr(op.attributes["dimension"]).value]
            )
            found["sorted_word"] += 2 * len(op.operands) * steps
            found["merged"] += steps
        elif op.name.startswith(("stablehlo.reduce", "chlo.")):
            found["reduced_word"] += max(sizes)
        elif op.operands and op.results:
            found["cheap_word"] += sizes[-1]
    return {unit: count * (OPEN_ENDED_TRIPS if found["open_ended"] else 1) for unit, count in found.items()}


def _rules(is_cpu: bool) -> dict[Primitive, compat.Rule]:
    """As lowering rules, decompositions also reach into loops and into other primitives' own rules."""
    return {
        primitive: functools.partial(_lower, primitive, is_cpu)
        for name in decompose.DECOMPOSITIONS
        if (primitive := compat.primitive_named(name)) is not None
    }


def _lower(primitive: Primitive, is_cpu: bool, ctx: Any, *operands: Any, **params: Any) -> Any:
    name = primitive.name
    # Another primitive's rule may bring a use that nothing has judged yet.
    if reason := decompose.obstacle(name, ctx.avals_in, params, is_cpu):
        raise TypeError(reason)
    with tracing(ctx.avals_in):
        if not is_cpu or not factorisations.calls_library(Use(name, ctx.avals_in, ctx.avals_out, params)):
            rule = mlir.lower_fun(decompose.DECOMPOSITIONS[name], primitive.multiple_results)
            return rule(ctx, *operands, **params)
        results = compat.cpu_rule(primitive)(ctx, *operands, **params)
        convention = signs.convention(name, params)
        return (
            mlir.lower_fun(convention)(ctx.replace(avals_in=ctx.avals_out), *results)
            if convention
            else results
        )


def _drop_sharding_hints(lowered: ir.Module) -> None:
    """JAX tells XLA not to shard the words of a key, even on one device."""
    for op in _operations(lowered, {"sdy.sharding_constraint", "sdy.mesh"}):
        if op.results:
            op.results[0].replace_all_uses_with(op.operands[0])
        op.erase()


def _operations(lowered: ir.Module, names: set[str] | None = None) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if names is None or op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    lowered.operation.walk(visit)
    return found
