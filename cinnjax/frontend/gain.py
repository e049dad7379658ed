"""Spots groups that plainly lose to XLA or beat it, before any lowering. The back half judges the rest."""

from __future__ import annotations

from jax.extend.core import JaxprEqn

from cinnjax.frontend import catalogue, jaxprs, limits, support
from cinnjax.frontend.group import Group

_FREE = catalogue.VIEWS | {"constant", "iota"}
_ONE_PASS = catalogue.CHEAP_ARITHMETIC | {"dynamic_slice", "dynamic_update_slice", "slice"}
# These touch only as many elements as they return, or as they are given to write.
_READS = frozenset({"dynamic_slice", "gather", "slice"})
_LIBRARY_CALLS = frozenset({"cholesky", "lu", "triangular_solve"})


def hopeless(group: Group) -> str | None:
    """Why `backend="auto"` leaves `group` to XLA without a closer look, or None."""
    if reason := support.too_long(group.equations):
        return reason
    working = [eqn for eqn in jaxprs.walk(group.equations) if eqn.primitive.name not in _FREE]
    read, written = (max(map(jaxprs.elements, side), default=0) for side in (group.inputs, group.outputs))
    if len(working) <= 1 and all(eqn.primitive.name in _ONE_PASS for eqn in working) and written <= read:
        return "no gain expected: a single cheap operation has nothing to fuse with"
    is_tiny = not any(map(support.loops, working)) and sum(map(_work, working)) < limits.TINY_WORK
    if is_tiny and not _has_many_steps(group):
        return "no gain expected: too little work to pay for a call"
    return None


def in_doubt(group: Group, platform: str) -> bool:
    """Whether the back half should take `group` only if its own estimate shows a gain."""
    return group.options.backend == "auto" and not (platform == "cpu" and _has_many_steps(group))


def _has_many_steps(group: Group) -> bool:
    """Whether XLA spends more on starting its kernels than our call costs, however small the arrays are."""
    return sum(map(_share_of_a_call, jaxprs.walk(group.equations))) >= 1


def _share_of_a_call(eqn: JaxprEqn) -> float:
    name = eqn.primitive.name
    if name in _LIBRARY_CALLS:
        return 1
    if catalogue.kind(eqn) == "reduction" and name not in jaxprs.SCATTERS:
        return 1 / limits.MANY_REDUCTIONS
    return 1 / limits.MANY_EQUATIONS


def _work(eqn: JaxprEqn) -> int:
    name = eqn.primitive.name
    if name == "cond":
        return 0
    if name == "dynamic_update_slice" and (written := jaxprs.update(eqn)) is not None:
        return jaxprs.elements(written)
    largest = max(map(jaxprs.elements, eqn.outvars if name in _READS else (*eqn.invars, *eqn.outvars)))
    if name in catalogue.CHEAP_ARITHMETIC or catalogue.kind(eqn) == "injective":
        return largest
    return limits.COSTLY_OPERATION * largest
