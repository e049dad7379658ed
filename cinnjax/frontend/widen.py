"""Widens the fused calls in a caller's jaxpr over the equations that XLA would fuse with them.

A `jax.jit` is no boundary to fusion, so a `fuse` in its place must not be one either. Otherwise the arrays
that cross it would be stored, and under `grad` so would the residuals between the forward and backward calls.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import levels
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.jax_ir.compat import Jaxpr
from cinnjax.jax_ir.jaxprs import variables
from cinnjax.jax_ir.primitives import group_p
from cinnjax.options import options_in
from cinnjax.policy.offload.surroundings import fuses_operands, is_fused_into_readers


def widen_calls(caller: Jaxpr, platform: str) -> Jaxpr:
    """y = f(2 * x); z = g(y.sum())    ->    z = call(x), where the new call has the mark of `f` and `g`"""
    eqns, calls = caller.eqns, _fused_calls(caller.eqns, platform)
    if not calls:
        return caller
    nodes = _nodes(eqns, _with_neighbours(eqns, calls, platform))
    level = levels.assign(nodes)
    regions = [part for part in levels.components(nodes, level) if len(part) > 1]
    regions = [part for part in regions if any(eqns[n] in calls for n in part)]
    if not regions:
        return caller

    home = {n: part[0] for part in regions for n in part}
    escaping = set(variables(compat.opened(caller)[0].outvars))
    for n, node in enumerate(nodes):
        foreign = {v for m in node.operands if home.get(m) != home.get(n) for v in eqns[m].outvars}
        escaping |= foreign.intersection(variables(eqns[n].invars))
    steps = {n: eqn for n, eqn in enumerate(eqns) if n not in home}
    steps |= {part[0]: _as_call([eqns[n] for n in part], calls, escaping) for part in regions}
    return compat.with_equations(caller, [steps[n] for n in sorted(steps, key=lambda n: (level[n], n))])


def _fused_calls(eqns: Sequence[JaxprEqn], platform: str) -> set[JaxprEqn]:
    """Those that may be inlined, and have the options of the first that leaves it to us what to take."""
    marked = {eqn: options for eqn in eqns if (options := options_in(eqn.params.get("name")))}
    first = next((options for options in marked.values() if options.backend == "auto"), None)
    alike = (eqn for eqn, options in marked.items() if options == first)
    return {eqn for eqn in alike if jaxprs.is_plain(eqn) and compat.callee(eqn, platform)}


def _with_neighbours(eqns: Sequence[JaxprEqn], calls: set[JaxprEqn], platform: str) -> set[JaxprEqn]:
    """What reads their results element by element, and what XLA would compute where any of these read it."""
    others = {eqn for eqn in eqns if jaxprs.is_plain(eqn) and not options_in(eqn.params.get("name"))}
    found, made, read = set(calls), set[Var](), set[Var]()
    for eqn in eqns:
        follows = eqn in others and not made.isdisjoint(variables(eqn.invars))
        if eqn in calls or (follows and fuses_operands(eqn, platform)):
            found.add(eqn)
            made.update(eqn.outvars)
    for eqn in reversed(eqns):
        feeds = eqn in others and not read.isdisjoint(eqn.outvars)
        if eqn in found or (feeds and is_fused_into_readers(eqn, platform)):
            found.add(eqn)
            read.update(variables(eqn.invars))
    return found


def _nodes(eqns: Sequence[JaxprEqn], members: set[JaxprEqn]) -> list[levels.Node]:
    nodes: list[levels.Node] = []
    makers: dict[Var, int] = {}
    last_effect: tuple[int, ...] = ()
    for n, eqn in enumerate(eqns):
        operands = tuple({makers[var] for var in variables(eqn.invars) if var in makers})
        if eqn.effects:
            operands, last_effect = operands + last_effect, (n,)
        nodes.append(levels.Node(eqn in members, operands, sum(map(jaxprs.size_in_bytes, eqn.outvars))))
        makers.update(dict.fromkeys(eqn.outvars, n))
    return nodes


def _as_call(eqns: Sequence[JaxprEqn], calls: set[JaxprEqn], escaping: set[Var]) -> JaxprEqn:
    made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
    inputs = [*dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made)]
    outputs, first = [var for var in made if var in escaping], next(eqn for eqn in eqns if eqn in calls)
    body = compat.new_jaxpr(inputs, outputs, eqns)
    return compat.new_equation(first, group_p, inputs, outputs, name=first.params["name"], jaxpr=body)
