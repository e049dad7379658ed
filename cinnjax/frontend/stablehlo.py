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
from cinnjax.frontend.decompose.matrices import tracing
from cinnjax.jax_ir import compat
from cinnjax.policy.estimate import Work
from cinnjax.policy.offload.work import OPEN_ENDED_TRIPS


def module(jaxpr: compat.Jaxpr) -> ir.Module:
    """`jaxpr` on one device, with library calls decomposed. Keys are arrays of words."""
    lowered = compat.lower_to_module(sharding.local(jaxpr), _rules())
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
            found["ranked"] += sizes[0] * max(arrays[0].shape)
        elif op.name.startswith(("stablehlo.reduce", "chlo.")):
            found["reduced_word"] += max(sizes)
        elif op.operands and op.results:
            found["cheap_word"] += sizes[-1]
    return {unit: count * (OPEN_ENDED_TRIPS if found["open_ended"] else 1) for unit, count in found.items()}


def _rules() -> dict[Primitive, compat.Rule]:
    """As lowering rules, decompositions also reach into loops and into other primitives' own rules."""
    return {
        primitive: functools.partial(_decomposed, name, mlir.lower_fun(function, primitive.multiple_results))
        for name, function in decompose.DECOMPOSITIONS.items()
        if (primitive := compat.primitive_named(name)) is not None
    }


def _decomposed(name: str, rule: compat.Rule, ctx: Any, *operands: Any, **params: Any) -> Any:
    # Another primitive's rule may bring a use that nothing has judged yet.
    if reason := decompose.obstacle(name, ctx.avals_in, params):
        raise TypeError(reason)
    with tracing(ctx.avals_in):
        return rule(ctx, *operands, **params)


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
