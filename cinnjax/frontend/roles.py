"""Gives each equation of a flat jaxpr its role: a member of a group, a follower, or XLA's.

A follower is so cheap that it is better repeated than stored: a small constant, an iota, a broadcast, a
reshape. It belongs to no one group. Each group that needs it gets a copy, and so does XLA.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import catalogue, compat, deference, jaxprs, limits, sharding, support
from cinnjax.frontend.group import Refusal, source_of
from cinnjax.frontend.jaxprs import variables
from cinnjax.frontend.primitives import constant_p
from cinnjax.options import Options


@dataclass(frozen=True, slots=True)
class Roles:
    """Any other equation than `members` and `followers` is XLA's: a refused one, or a large constant."""

    members: set[JaxprEqn]
    followers: set[JaxprEqn]
    refused: dict[JaxprEqn, Refusal]


def assign(jaxpr: compat.Jaxpr, options: Options, platform: str, devices: int, fixed: Sequence[Var]) -> Roles:
    """XLA may spread each value across `devices`. In a loop's body, `fixed` inputs never change."""
    eqns, results = jaxpr.eqns, set(variables(compat.opened(jaxpr)[0].outvars))
    refused = {eqn: refusal for eqn in eqns if (refusal := _refusal(eqn, options, platform, devices))}
    refused |= deference.beside_products(eqns, results, refused)
    if options.backend == "auto":
        refused |= deference.beside_maps(eqns, refused) | deference.folded_constants(eqns, refused)
        refused = deference.complex_writes(eqns) | deference.invariants(eqns, fixed) | refused
        refused = deference.sums_with_small_writes(eqns, refused) | refused

    members: set[JaxprEqn] = set()
    followers: set[JaxprEqn] = set()
    computed: set[Var] = set()  # by members, or views of those
    patterns: set[Var] = set()  # made from nothing that is stored
    copies: dict[Var, int] = {}  # how many equations a copy of a follower takes
    for eqn in eqns:
        if eqn.primitive is constant_p and (eqn in refused or jaxprs.is_large_constant(eqn)):
            refused.pop(eqn, None)
        elif eqn not in refused:
            name, operands = eqn.primitive.name, variables(eqn.invars)
            is_pattern = (
                name in catalogue.PATTERNS and patterns.issuperset(operands) and not _may_contract(eqn)
            )
            count = 1 + sum(copies.get(v, 0) for v in set(operands))
            follows = (
                is_pattern or name in catalogue.VIEWS or _keeps_its_type(eqn)
            ) and count <= limits.COPIED_EQUATIONS
            if follows and not results.isdisjoint(eqn.outvars):
                # XLA returns a constant, or another shape of its own value, without a copy.
                is_free = name in catalogue.RESHAPES and computed.isdisjoint(operands)
                follows = eqn.primitive is constant_p or (is_free and options.backend == "auto")
            (followers if follows else members).add(eqn)
            if follows:
                copies.update(dict.fromkeys(eqn.outvars, count))
                patterns.update(eqn.outvars if is_pattern else ())
            if not follows or not computed.isdisjoint(operands):
                computed.update(eqn.outvars)
    return Roles(members, followers, refused)


def _may_contract(eqn: JaxprEqn) -> bool:
    """Copies of a product could differ in their bits, if only one of them became a fused multiply-add."""
    is_product = eqn.primitive.name in ("mul", "square", "integer_pow")
    return is_product and jnp.issubdtype(jaxprs.dtype(eqn.outvars[0]), jnp.inexact)


def _keeps_its_type(eqn: JaxprEqn) -> bool:
    """A cast that only drops a weak type."""
    is_cast = eqn.primitive.name == "convert_element_type"
    return is_cast and jaxprs.dtype(eqn.invars[0]) == jaxprs.dtype(eqn.outvars[0])


def _refusal(eqn: JaxprEqn, options: Options, platform: str, devices: int) -> Refusal | None:
    if (found := support.obstacle(eqn, options, platform)) is None:
        reason = sharding.obstacle(eqn, devices)
        return None if reason is None else Refusal(eqn, reason)
    cause = Refusal(*found)
    if cause.equation is eqn:
        return cause
    where = f" at {source}" if (source := source_of(cause.equation)) else ""
    return Refusal(eqn, f"it holds {cause.primitive}{where}: {cause.reason}", cause)
