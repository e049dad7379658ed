"""Lowers a group to the StableHLO module that the back half compiles."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

from cinnjax.frontend import compat, limits, sharding
from cinnjax.frontend.decompose import DECOMPOSITIONS


def module(jaxpr: compat.Jaxpr) -> ir.Module:
    """`jaxpr` on one device, with library calls decomposed. Keys are arrays of words."""
    lowered = compat.lower_to_module(sharding.local(jaxpr), _rules())
    _drop_sharding_hints(lowered)
    return lowered


def heavy_operation(lowered: ir.Module) -> str | None:
    """A reason to refuse a primitive that hides a product, convolution or sort of more than a small size."""
    for op in _operations(lowered, {"stablehlo.dot_general", "stablehlo.convolution", "stablehlo.sort"}):
        if any(math.prod(ir.ShapedType(x.type).shape) > limits.SORT_LENGTH for x in op.operands):
            return f"it lowers to a large {op.name}"
    return None


def has_loop(lowered: ir.Module) -> bool:
    return bool(_operations(lowered, {"stablehlo.while"}))


@functools.cache
def _rules() -> dict[Primitive, compat.Rule]:
    """As lowering rules, decompositions also reach into loops and into other primitives' own rules."""
    return {
        primitive: functools.partial(_decomposed, mlir.lower_fun(function, primitive.multiple_results))
        for name, function in DECOMPOSITIONS.items()
        if (primitive := compat.primitive_named(name)) is not None
    }


def _decomposed(rule: compat.Rule, ctx: Any, *operands: Any, **params: Any) -> Any:
    # Another primitive's rule may bring complex operands, which would need conjugates and other pivots.
    if any(aval.dtype.kind == "c" for aval in ctx.avals_in):
        raise TypeError("the decompositions are for real numbers")
    # The operands may come from a `jax.enable_x64` block that has ended.
    with jax.enable_x64(any(aval.dtype.itemsize == 8 for aval in ctx.avals_in)):
        return rule(ctx, *operands, **params)


def _drop_sharding_hints(lowered: ir.Module) -> None:
    """JAX tells XLA not to shard the words of a key, even on one device."""
    for op in _operations(lowered, {"sdy.sharding_constraint", "sdy.mesh"}):
        if op.results:
            op.results[0].replace_all_uses_with(op.operands[0])
        op.erase()


def _operations(lowered: ir.Module, names: set[str]) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    lowered.operation.walk(visit)
    return found
