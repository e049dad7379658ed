"""Computes a very large array again where it is needed much later, if it comes from far smaller ones.

Attention's weights are such an array: they grow with the square of the length, and the backward pass reads
them after all the later layers. Made again there, both copies can shrink to a block of rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import support
from cinnjax.jax_ir import catalogue, compat, jaxprs
from cinnjax.jax_ir.compat import Atom, Jaxpr
from cinnjax.jax_ir.jaxprs import size_in_bytes, variables
from cinnjax.options import Options
from cinnjax.policy import partition as limits


def with_residuals_recomputed(flat: Jaxpr, options: Options) -> Jaxpr:
    """The same object if nothing changes. A variable's `depth` counts the products on its longest way."""
    if not any(size_in_bytes(var) >= limits.RECOMPUTED_BYTES for eqn in flat.eqns for var in eqn.outvars):
        return flat
    eqns: list[JaxprEqn] = []
    makers = {var: n for n, eqn in enumerate(flat.eqns) for var in eqn.outvars}
    depth, again = dict[Var, int](), dict[Var, Atom]()
    for eqn in flat.eqns:
        now = max((depth.get(var, 0) for var in variables(eqn.invars)), default=0)
        late = [v for v in variables(eqn.invars) if limits.is_kept_long(v, now - depth.get(v, now))]
        for var in late:
            if var not in again and (recipe := _recipe(var, flat.eqns, makers, options)):
                eqns += _copies(recipe, again)
        uses = {var: again[var] for var in late if var in again}
        eqns.append(eqn.replace(jaxprs.substituted(eqn.invars, uses)) if uses else eqn)
        depth.update(dict.fromkeys(eqn.outvars, now + (eqn.primitive.name in catalogue.PRODUCTS)))
    return compat.with_equations(flat, jaxprs.live(eqns, compat.opened(flat)[0].outvars)) if again else flat


def _recipe(
    var: Var, eqns: Sequence[JaxprEqn], makers: Mapping[Var, int], options: Options
) -> list[JaxprEqn]:
    """The equations that make `var` from small arrays, if they are worth running twice."""

    def maker(other: Var) -> int | None:
        """A mask or a broadcast may be small beside `var`, and still grow as fast."""
        if (n := makers.get(other)) is None or not limits.is_small_beside(size_in_bytes(other), var):
            return n
        name, is_float = eqns[n].primitive.name, jnp.issubdtype(jaxprs.dtype(other), jnp.inexact)
        return n if name in catalogue.VIEWS or (name in catalogue.PATTERNS and not is_float) else None

    recipe = [eqns[n] for n in sorted(jaxprs.ancestors([var], maker, eqns))]
    can_repeat = all(catalogue.knows(eqn) and not support.obstacle(eqn, options, "cpu") for eqn in recipe)
    return recipe if can_repeat and limits.recomputes(recipe, _inputs(recipe), var) else []


def _inputs(eqns: Sequence[JaxprEqn]) -> list[Var]:
    made = {var for eqn in eqns for var in eqn.outvars}
    return [*dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made)]


def _copies(recipe: Sequence[JaxprEqn], again: dict[Var, Atom]) -> list[JaxprEqn]:
    """Those that `again` still lacks. They start at a barrier, or they would be merged with the originals."""
    missing = [eqn for eqn in recipe if eqn.outvars[0] not in again]
    inputs = [var for var in _inputs(missing) if var not in again]
    barred = [Var(var.aval) for var in inputs]
    barrier = [compat.new_equation(recipe[-1], compat.barrier_primitive(), inputs, barred)] if inputs else []
    made = [var for eqn in missing for var in eqn.outvars]
    copies, results = jaxprs.copied(missing, [*again, *inputs], [*again.values(), *barred], made)
    again.update(zip(made, results, strict=True))
    return [*barrier, *copies]
