"""Gives each equation of a flat jaxpr its role: a member of a group, a follower, or XLA's.

A follower is so cheap that it is better repeated than stored: a small constant, an iota, a broadcast, a
reshape. It belongs to no one group. Each group that needs it gets a copy, and so does XLA.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import catalogue, compat, jaxprs, limits, sharding, support
from cinnjax.frontend.group import Refusal, source_of
from cinnjax.frontend.jaxprs import elements, variables
from cinnjax.frontend.primitives import constant_p
from cinnjax.options import Options

_VIEWS = catalogue.RESHAPES | {"broadcast_in_dim"}
_PATTERNS = catalogue.CHEAP_ARITHMETIC | _VIEWS | {"constant", "iota", "transpose"}
_FOLDED_INTO_PRODUCTS = catalogue.RESHAPES | {"transpose", "convert_element_type"}


@dataclass(frozen=True, slots=True)
class Roles:
    """Any other equation than `members` and `followers` is XLA's: a refused one, or a large constant."""

    members: set[JaxprEqn]
    followers: set[JaxprEqn]
    refused: dict[JaxprEqn, Refusal]


def assign(jaxpr: compat.Jaxpr, options: Options, platform: str, devices: int) -> Roles:
    """`devices` is the number across which XLA may spread each value."""
    eqns, results = jaxpr.eqns, set(variables(compat.opened(jaxpr)[0].outvars))
    refused = {eqn: refusal for eqn in eqns if (refusal := _refusal(eqn, options, platform, devices))}
    refused |= _beside_products(eqns, results, refused)
    if options.backend == "auto":
        refused |= _beside_maps(eqns, refused) | _folded_constants(eqns, refused)
        refused = _small_complex_writes(eqns) | refused

    members: set[JaxprEqn] = set()
    followers: set[JaxprEqn] = set()
    computed: set[Var] = set()  # by members, or views of those
    patterns: set[Var] = set()  # made from nothing that is stored
    copies: dict[Var, int] = {}  # how many equations a copy of a follower takes
    for eqn in eqns:
        if eqn.primitive is constant_p and (eqn in refused or _is_large(eqn)):
            refused.pop(eqn, None)
        elif eqn not in refused:
            name, operands = eqn.primitive.name, variables(eqn.invars)
            is_pattern = name in _PATTERNS and patterns.issuperset(operands) and not _may_contract(eqn)
            count = 1 + sum(copies.get(v, 0) for v in set(operands))
            follows = (
                is_pattern or name in _VIEWS or _keeps_its_type(eqn)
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


def _is_large(constant: JaxprEqn) -> bool:
    return elements(constant.outvars[0]) > limits.EMBEDDED_ELEMENTS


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


def _beside_products(
    eqns: Sequence[JaxprEqn], results: set[Var], refused: dict[JaxprEqn, Refusal]
) -> dict[JaxprEqn, Refusal]:
    """Transposes, reshapes and casts that only feed or follow one of XLA's products, which absorbs them."""
    products = {eqn for eqn in refused if eqn.primitive.name in support.PRODUCTS}
    candidates = [e for e in eqns if e.primitive.name in _FOLDED_INTO_PRODUCTS and e not in refused]
    if not products or not candidates:
        return {}
    users: dict[Var, list[JaxprEqn]] = defaultdict(list)
    for eqn in eqns:
        for var in variables(eqn.invars):
            users[var].append(eqn)

    feeding = set(products)
    for eqn in reversed(candidates):
        if eqn.outvars[0] not in results and feeding.issuperset(users[eqn.outvars[0]]):
            feeding.add(eqn)
    following, made = set(), {eqn.outvars[0] for eqn in products}
    for eqn in candidates:
        operand = eqn.invars[0]
        if isinstance(operand, Var) and operand in made and len(users[operand]) == 1 and _is_absorbed(eqn):
            following.add(eqn)
            made.add(eqn.outvars[0])
    reason = "XLA folds it into the matrix product or convolution beside it"
    return {eqn: Refusal(eqn, reason) for eqn in (feeding - products) | following}


def _is_absorbed(eqn: JaxprEqn) -> bool:
    """A product can swap its operands, but any other order of its result costs XLA a copy, and us nothing."""
    order = tuple(eqn.params.get("permutation", ()))
    return order[:-2] == tuple(range(len(order) - 2))


def _beside_maps(eqns: Sequence[JaxprEqn], refused: dict[JaxprEqn, Refusal]) -> dict[JaxprEqn, Refusal]:
    """Stretches of nothing but cheap arithmetic that touch an element-wise operation of XLA's.

    XLA runs them in that operation's loop, where a group would have to store what crosses over.
    """
    maps = {eqn for eqn in refused if _is_map(eqn) and eqn.primitive is not constant_p}
    if not maps:
        return {}
    neighbours: dict[JaxprEqn, list[JaxprEqn]] = defaultdict(list)
    makers = {var: eqn for eqn in eqns if eqn.primitive is not constant_p for var in eqn.outvars}
    for eqn in eqns:
        for maker in filter(None, map(makers.get, variables(eqn.invars))):
            neighbours[eqn].append(maker)
            neighbours[maker].append(eqn)

    left, seen = [], set(refused)
    for start in (eqn for touched in maps for eqn in neighbours[touched]):
        stretch = [] if start in seen else [start]
        seen.add(start)
        for eqn in stretch:
            stretch += [other for other in dict.fromkeys(neighbours[eqn]) if other not in seen]
            seen.update(neighbours[eqn])
        if all(eqn.primitive.name in _PATTERNS for eqn in stretch):
            left += stretch
    return {eqn: Refusal(eqn, "XLA fuses it with the element-wise operation beside it") for eqn in left}


def _is_map(eqn: JaxprEqn) -> bool:
    return catalogue.SUPPORTED.get(eqn.primitive.name) == "element-wise"


def _folded_constants(eqns: Sequence[JaxprEqn], refused: dict[JaxprEqn, Refusal]) -> dict[JaxprEqn, Refusal]:
    """Work on large constants alone, which XLA does once, when it compiles."""
    folded = {}
    constants: set[Var] = set()
    for eqn in eqns:
        operands = variables(eqn.invars)
        if eqn.primitive is constant_p:
            constants.update(eqn.outvars if _is_large(eqn) else ())
        elif operands and constants.issuperset(operands) and eqn not in refused:
            grows = max(map(elements, eqn.outvars)) > max(map(elements, operands))
            if not grows and catalogue.kind(eqn) != "loop":
                constants.update(eqn.outvars)
                folded[eqn] = Refusal(eqn, "it depends on constants alone, which XLA folds")
    return folded


def _small_complex_writes(eqns: Sequence[JaxprEqn]) -> dict[JaxprEqn, Refusal]:
    """We would copy the whole array to take its parts apart, which only a loop's many writes repay."""

    def is_small_write(eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        if name != "dynamic_update_slice" and not name.startswith("scatter"):
            return False
        array, update = eqn.invars[0], eqn.invars[2 if name.startswith("scatter") else 1]
        return jaxprs.is_complex(array) and elements(array) > 4 * elements(update) + limits.EMBEDDED_ELEMENTS

    reason = "XLA writes a part of a complex array in place"
    found = (eqn for eqn in eqns if any(map(is_small_write, jaxprs.walk([eqn]))) and not support.loops(eqn))
    return {eqn: Refusal(eqn, reason) for eqn in found}
