"""Which programs `enable` leaves alone at a glance. It sees every eager operation, and must not slow it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import catalogue, compat, jaxprs


@dataclass(frozen=True, slots=True)
class _Scale:
    """Work is counted in elements. A lower `least` finds more gains, and partitions more programs in vain."""

    per_equation: int
    open_ended_trips: int
    least: int


# A user's program may be called without end, so it needs only the few microseconds that pay for a call.
_PROGRAM = _Scale(per_equation=512, open_ended_trips=256, least=1 << 13)
# One of JAX's own functions is often called once for a shape, so it needs about a millisecond.
_EAGER = _Scale(per_equation=0, open_ended_trips=4, least=1 << 20)


def is_negligible(jaxpr: compat.Jaxpr) -> bool:
    """Whether a whole program has too little work to gain anything, or nothing to fuse."""
    runs_users_code = len(jaxpr.eqns) == 1 and jaxpr.eqns[0].primitive.name in {
        *jaxprs.CONTROL_FLOW,
        "shard_map",
    }
    scale = _EAGER if compat.is_eager_operation(jaxpr) and not runs_users_code else _PROGRAM
    work, kinds = 0, []
    for eqn, times in _runs(jaxpr, 1, scale):
        largest = max(map(jaxprs.elements, (*eqn.invars, *eqn.outvars)), default=0)
        work += times * (scale.per_equation + largest)
        if eqn.primitive.name not in catalogue.VIEWS | {"convert_element_type"}:
            kinds.append(catalogue.SUPPORTED.get(eqn.primitive.name) if times == 1 else "loop")
        if work >= scale.least and kinds not in ([], ["element-wise"], ["injective"]):
            return False
    return True


def _runs(jaxpr: compat.Jaxpr, times: int, scale: _Scale) -> Iterator[tuple[JaxprEqn, int]]:
    """Each equation that is no call, loop or branch, and how often it may run."""
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, [*compat.jaxprs_in(eqn.params.values())]
        if not inner or (name in catalogue.SUPPORTED and name not in jaxprs.CONTROL_FLOW):
            yield eqn, times
            continue
        trips = eqn.params["length"] if name == "scan" else scale.open_ended_trips if name == "while" else 1
        for body in inner:
            yield from _runs(body, times * trips, scale)
