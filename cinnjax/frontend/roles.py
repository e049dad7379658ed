"""Gives each equation of a flat jaxpr its role: a member of a group, rematerialised, or XLA's.

What is rematerialised is so cheap that it is better repeated than stored: a small constant, an iota, a
broadcast, a reshape. It belongs to no one group. Each group that needs it gets a copy, and so does XLA.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import sharding, support
from cinnjax.frontend.group import Refusal, source_of
from cinnjax.frontend.site import Site
from cinnjax.jax_ir import catalogue, compat, jaxprs
from cinnjax.jax_ir.jaxprs import variables
from cinnjax.jax_ir.primitives import constant_p
from cinnjax.options import Options
from cinnjax.policy import partition as limits
from cinnjax.policy.offload.decision import objection
from cinnjax.policy.offload.surroundings import free_for_xla
from cinnjax.policy.offload.work import Meter


@dataclass(frozen=True, slots=True)
class Roles:
    """Any other equation than `members` and `rematerialised` is XLA's: a refused one, or a large constant.

    The refused equations that are `free` could have been ours, but cost XLA nothing where they are.
    """

    members: set[JaxprEqn]
    rematerialised: set[JaxprEqn]
    refused: dict[JaxprEqn, Refusal]
    free: Collection[JaxprEqn]


def assign(flat: compat.Jaxpr, options: Options, platform: str, devices: int, site: Site) -> Roles:
    """XLA may spread each value across `devices`."""
    jaxpr, _ = compat.opened(flat)
    eqns, results = jaxpr.eqns, set(variables(jaxpr.outvars))
    meter = support.meter(platform)
    refused = {eqn: refusal for eqn in eqns if (refusal := _refusal(eqn, options, platform, meter, devices))}
    free = {}
    if options.backend == "auto":
        reasons = free_for_xla(eqns, results, refused, [jaxpr.invars[n] for n in site.fixed])
        free = {eqn: Refusal(eqn, reason) for eqn, reason in reasons.items() if eqn not in refused}
        refused = free | refused

    members: set[JaxprEqn] = set()
    rematerialised: set[JaxprEqn] = set()
    computed: set[Var] = set()  # by members, or views of those
    patterns: set[Var] = set()  # made from nothing that is stored
    copies: dict[Var, int] = {}  # how many equations a copy of each takes
    for eqn in eqns:
        if eqn.primitive is constant_p and (eqn in refused or limits.is_large_constant(eqn)):
            refused.pop(eqn, None)
        elif eqn not in refused:
            name, operands = compat.own_name(eqn), variables(eqn.invars)
            is_pattern = (
                name in catalogue.PATTERNS and patterns.issuperset(operands) and not _may_contract(eqn)
            )
            count = 1 + sum(copies.get(v, 0) for v in set(operands))
            is_copied = (
                is_pattern or name in catalogue.VIEWS or _keeps_its_type(eqn)
            ) and count <= limits.COPIED_EQUATIONS
            if is_copied and not results.isdisjoint(eqn.outvars):
                # XLA returns a constant, or another shape of its own value, without a copy.
                is_free = name in catalogue.RESHAPES and computed.isdisjoint(operands)
                is_copied = eqn.primitive is constant_p or (is_free and options.backend == "auto")
            (rematerialised if is_copied else members).add(eqn)
            if is_copied:
                copies.update(dict.fromkeys(eqn.outvars, count))
                patterns.update(eqn.outvars if is_pattern else ())
            if not is_copied or not computed.isdisjoint(operands):
                computed.update(eqn.outvars)
    return Roles(members, rematerialised, refused, free)


def _may_contract(eqn: JaxprEqn) -> bool:
    """Copies of a product could differ in their bits, if only one of them became a fused multiply-add."""
    is_product = compat.own_name(eqn) in ("mul", "square", "integer_pow")
    return is_product and jnp.issubdtype(jaxprs.dtype(eqn.outvars[0]), jnp.inexact)


def _keeps_its_type(eqn: JaxprEqn) -> bool:
    """A cast that only drops a weak type."""
    is_cast = compat.own_name(eqn) == "convert_element_type"
    return is_cast and jaxprs.dtype(eqn.invars[0]) == jaxprs.dtype(eqn.outvars[0])


def _refusal(eqn: JaxprEqn, options: Options, platform: str, meter: Meter, devices: int) -> Refusal | None:
    """`backend="native"` takes whatever is legal."""
    found = support.obstacle(eqn, options, platform)
    if found is None and options.backend != "native":
        found = objection(eqn, meter)
    if found is None:
        reason = sharding.obstacle(eqn, devices)
        return None if reason is None else Refusal(eqn, reason)
    cause = Refusal(*found)
    if cause.equation is eqn:
        return cause
    where = f" at {source}" if (source := source_of(cause.equation)) else ""
    return Refusal(eqn, f"it holds {cause.primitive}{where}: {cause.reason}", cause)
