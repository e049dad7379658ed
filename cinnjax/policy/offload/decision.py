"""Prices work, and says where XLA is the quicker. A limit on a size is where the two prices cross."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import catalogue, jaxprs
from cinnjax.jax_ir.compat import Atom
from cinnjax.policy.estimate import Estimate, Work
from cinnjax.policy.offload import factorisations
from cinnjax.policy.offload.rates import RATES
from cinnjax.policy.offload.work import Meter, moving
from cinnjax.policy.partition import UNCUT_EQUATIONS

# What a call of ours must win back. It is more than the call takes: XLA compiles a small loop whole, and any
# custom call inside one stops that.
_CALL_SECONDS = 2e-6

# A loop that is compiled whole keeps its carries and slices out of memory, which is taken to save this share.
_WHOLE_LOOP_GAIN = 0.1

# XLA has a tuned routine for each of these, which wins from some size on. It fuses the others as we do.
_ROUTINES = {"dot_general": "matrix product", "conv_general_dilated": "convolution", "sort": "sort"}
_ROUTINES |= {"top_k": "sort", "bcsr_dot_general": "sparse product"}
_ROUTINES |= dict.fromkeys(factorisations.PRIMITIVES, "matrix")


def price(work: Work, call_seconds: float = 0) -> Estimate:
    ours, xla = (1e-9 * sum(work.get(unit, 0) * RATES[unit][side] for unit in RATES) for side in (0, 1))
    at_peak = 1e-9 * work.get("tiled_multiply", 0) * RATES["tiled_multiply"][0]
    return Estimate(ours + call_seconds, xla, bool(work.get("open_ended")), at_peak)


def group_work(
    eqns: Sequence[JaxprEqn], inputs: Iterable[Atom], outputs: Iterable[Atom], meter: Meter
) -> Work:
    """An array moves as far as the equations reach into it, which may be a small part."""
    work = meter.total(eqns)
    reach = 4 * sum(count for unit, count in work.items() if unit.endswith("_word") and unit != "looped_word")
    return work | moving(sum(min(jaxprs.size_in_bytes(atom), reach) for atom in (*inputs, *outputs)))


def estimate(
    eqns: Sequence[JaxprEqn], inputs: Iterable[Atom], outputs: Iterable[Atom], meter: Meter
) -> Estimate:
    return price(group_work(eqns, inputs, outputs, meter), _CALL_SECONDS)


def objection(eqn: JaxprEqn, meter: Meter) -> tuple[JaxprEqn, str] | None:
    """Why XLA should run an equation, and which part of it is the cause, if it is a loop or a branch."""
    if reason := too_long(jaxprs.count([eqn])):
        return eqn, reason
    regrets = {inner: times * _regret(inner, meter) for inner, times in meter.runs([eqn])}
    cause = max(regrets, key=regrets.__getitem__)
    if not regrets[cause]:
        return None
    if cause is not eqn and sum(regrets.values()) < _WHOLE_LOOP_GAIN * price(meter.total([eqn])).ours:
        return None
    return cause, f"a large {_ROUTINES.get(cause.primitive.name, 'operation')}: {price(meter.one(cause))}"


def _regret(eqn: JaxprEqn, meter: Meter) -> float:
    """The seconds that XLA's routine would save, though it cuts a group in two and stores what crosses."""
    if eqn.primitive.name not in _ROUTINES and catalogue.knows(eqn):
        return 0
    own, crossing = price(meter.one(eqn)), sum(map(jaxprs.size_in_bytes, eqn.outvars))
    return max(0, own.ours - own.xla - cut_seconds(crossing))


def cut_seconds(crossing_bytes: int) -> float:
    """What it costs to end a group, store so many bytes, and load them in the next."""
    return price(moving(2 * crossing_bytes), _CALL_SECONDS).ours


def too_long(equations: int) -> str | None:
    if equations <= UNCUT_EQUATIONS:
        return None
    return f"{equations} operations would take too long to compile as one (the limit is {UNCUT_EQUATIONS})"
