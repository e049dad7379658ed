"""Legality: whether an equation can run in our kernels, and why not."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import decompose, stablehlo
from cinnjax.ir.dtypes import ELEMENT_TYPES
from cinnjax.jax_ir import catalogue, compat, jaxprs
from cinnjax.jax_ir.primitives import constant_p
from cinnjax.options import Options
from cinnjax.policy.estimate import Work
from cinnjax.policy.offload import sorts
from cinnjax.policy.offload.work import Meter
from cinnjax.runtime import machine

_DTYPES = {np.dtype(np.complex64), np.dtype(np.complex128), *[dtype.numpy for dtype in ELEMENT_TYPES]}


def obstacle(
    eqn: JaxprEqn, options: Options, platform: str, is_nested: bool = False
) -> tuple[JaxprEqn, str] | None:
    """What keeps `eqn` with XLA, if anything: `eqn` itself or an equation in its bodies, and the reason."""
    # Bodies come first, as a loop has the effects of what it holds, and the user can act only on the latter.
    if eqn.primitive.name in jaxprs.CONTROL_FLOW:
        for _, body in jaxprs.bodies(eqn):
            for inner in body.eqns:
                if found := obstacle(inner, options, platform, is_nested=True):
                    return found
    why = _reason(eqn, options, platform, is_nested)
    return None if why is None else (eqn, why)


def lowers_to_plain_operations(eqn: JaxprEqn) -> bool:
    """For a primitive that the catalogue lacks: whether its rule emits only StableHLO that we import."""
    is_typed = not any(_type_reason(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    return is_typed and _lowered(eqn, "cpu").reason is None


def meter(platform: str) -> Meter:
    """Measures the equations that have no obstacle."""
    return Meter(machine.detect() if platform == "cpu" else None, lambda eqn: _lowered(eqn, platform).work)


def _reason(eqn: JaxprEqn, options: Options, platform: str, is_nested: bool) -> str | None:
    name = eqn.primitive.name
    if eqn.primitive is not constant_p:
        if name in options.deny:
            return "denied by the deny option"
        if options.allow is not None and name not in options.allow:
            return "not listed in the allow option"
    # A barrier ends a group, but not a loop, for which the back half has a barrier of its own.
    if name in catalogue.REFUSED and not (is_nested and name == "optimization_barrier"):
        return catalogue.REFUSED[name]
    if eqn.effects:
        return "it has side effects, or communicates between devices"
    if compat.is_placed(eqn):
        return "it carries compute_on or XLA metadata"
    for atom in (*eqn.invars, *eqn.outvars):
        if why := _type_reason(atom.aval):
            return why
    if isinstance(eqn.params.get("accuracy"), jax.lax.Tolerance):
        return "it asks for a given tolerance"
    # `x.at[i].apply(f)` holds a function of the user's.
    if not catalogue.knows(eqn) or (name == "scatter" and eqn.params["update_jaxpr"] is not None):
        return _lowered(eqn, platform).reason
    if name in catalogue.ROUTINES:
        return decompose.obstacle(name, [atom.aval for atom in eqn.invars], eqn.params, platform == "cpu")
    if name not in catalogue.ON_COMPLEX and any(map(jaxprs.is_complex, (*eqn.invars, *eqn.outvars))):
        return "it is not supported on complex numbers"
    if isinstance(eqn.params.get("precision"), jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return "a matrix product with a chosen algorithm"
    if name in ("sort", "top_k") and sorts.ours(eqn, platform == "cpu") is None:
        return f"a sort along a long axis ({jaxprs.sorted_length(eqn)} elements) needs NumPy's, on a CPU"
    return None


def _type_reason(aval: compat.Aval) -> str | None:
    if not compat.is_array(aval):
        return f"{aval.str_short()} is not a dense array in device memory"
    if not all(isinstance(extent, int) for extent in aval.shape):
        return "its shape is symbolic"
    if aval.dtype not in _DTYPES and not compat.is_threefry_key(aval.dtype):
        return f"the type {'float0' if aval.dtype == jax.dtypes.float0 else aval.dtype} is not supported"
    return None


class _Lowered(NamedTuple):
    """What the StableHLO of a primitive shows."""

    reason: str | None
    work: Work


def _lowered(eqn: JaxprEqn, platform: str) -> _Lowered:
    operands, results = (tuple(v.aval for v in atoms) for atoms in (eqn.invars, eqn.outvars))
    params = tuple(sorted(eqn.params.items()))
    try:
        hash(params)
    except TypeError:
        return _Lowered("its parameters cannot be hashed", {})
    return _judge(eqn.primitive, operands, results, params, eqn.ctx, platform == "cpu")


@functools.lru_cache(maxsize=1024)
def _judge(primitive: Any, operands: Any, results: Any, params: Any, context: Any, is_cpu: bool) -> _Lowered:
    from cinnjax import importer

    invars, outvars = [Var(aval) for aval in operands], [Var(aval) for aval in results]
    eqn = compat.new_equation(None, primitive, invars, outvars, **dict(params)).replace(ctx=context)
    try:
        module = stablehlo.module(compat.new_jaxpr(invars, outvars, [eqn]), is_cpu)
    except Exception as error:
        # It may need a mesh or another platform. If it is simply broken, JAX will say so when it lowers it.
        return _Lowered(f"it cannot be lowered on its own ({type(error).__name__})", {})
    return _Lowered(importer.unsupported(module, is_cpu), stablehlo.work(module))
