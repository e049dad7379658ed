"""Opens other libraries' primitives, so that their insides are grouped like any other code.

Most are lowered by tracing a Python function. Its jaxpr is then the very program that XLA would get.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import compat, jaxprs
from cinnjax.options import Options


def insides(eqn: JaxprEqn, options: Options, platform: str) -> compat.Jaxpr | None:
    """The jaxpr that `eqn` stands for. One that `allow` or `deny` might name is judged whole."""
    if compat.is_jaxs_own(eqn.primitive) or eqn.primitive.name in (*options.deny, *(options.allow or ())):
        return None
    if (function := compat.traced_by_rule(eqn.primitive, platform)) is None:
        return None
    if not all(compat.is_unsharded(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return None
    try:
        with eqn.ctx.manager:
            jaxpr = _call.trace(
                function, tuple(eqn.params.items()), *[atom.aval for atom in eqn.invars]
            ).jaxpr
    except Exception:
        # It may need a mesh. If it is simply broken, JAX will say so when it lowers it.
        return None
    made = compat.opened(jaxpr)[0].outvars
    types = [[(jaxprs.shape(x), jaxprs.dtype(x)) for x in side] for side in (made, eqn.outvars)]
    is_plain = not (jaxpr.effects or eqn.effects or jaxpr.is_high) and len(jaxpr.in_avals) == len(eqn.invars)
    return jaxpr if is_plain and types[0] == types[1] else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(function: Callable[..., Any], params: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
    """It is jitted for the cache of traces, whose keys hold JAX's settings too."""
    return function(*operands, **dict(params))
