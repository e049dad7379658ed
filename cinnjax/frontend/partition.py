"""Cuts a jaxpr into groups: flatten, clean up, assign roles, merge, split. It is pure, and runs nothing."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import donation, layouts, levels, loops, roles, split, support
from cinnjax.frontend.cleanup import clean_up
from cinnjax.frontend.cleanup.equality import Keys
from cinnjax.frontend.flatten import flatten
from cinnjax.frontend.group import Group, Partition
from cinnjax.frontend.residuals import with_residuals_recomputed
from cinnjax.frontend.site import Site, Survey
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.jax_ir.compat import Jaxpr
from cinnjax.jax_ir.jaxprs import dtype, shape, variables
from cinnjax.options import Options, options_in
from cinnjax.policy.offload.decision import price
from cinnjax.policy.offload.surroundings import Neighbours
from cinnjax.policy.partition import SAVED_EQUATIONS


def partition(
    jaxpr: Jaxpr,
    options: Options,
    platform: str,
    *,
    name: str = "group",
    site: Site | None = None,
    devices: int = 1,
) -> Partition:
    """The groups of a closed jaxpr, numbered after `name`. XLA may spread each value across `devices`."""
    names = (f"{name}_{number}" for number in itertools.count())
    flat = clean_up(flatten(jaxpr, options, platform))
    if platform == "cpu" and devices == 1 and options.backend != "xla":
        flat = with_residuals_recomputed(flat, options)
    return _partition(flat, options, platform, names, site or Site(), devices)


def _partition(
    flat: Jaxpr, options: Options, platform: str, names: Iterator[str], site: Site, devices: int
) -> Partition:
    flat, role = _with_roles(flat, options, platform, site, devices)
    jaxpr, _ = compat.opened(flat)
    drafts = _drafts(jaxpr.eqns, variables(jaxpr.outvars), role, _levels(flat, role, platform))
    dying = donation.dying_inputs(drafts, variables(jaxpr.outvars), {jaxpr.invars[n] for n in site.donated})
    survey = Survey(flat, site, platform, lambda eqn: eqn in role.refused and eqn not in role.free)
    ours = {var for step in drafts if isinstance(step, donation.Draft) for var in step.outputs}
    columns = layouts.column_major(role.refused, ours) if platform == "cpu" and devices == 1 else set()

    steps: list[Group | JaxprEqn] = []
    bodies = {}
    for step in drafts:
        if isinstance(step, donation.Draft):
            parts = step.equations, step.inputs, step.outputs
            by_columns = frozenset(columns.intersection((*step.inputs, *step.outputs)))
            # A flag that no result can use would keep equal pieces from sharing their code.
            wanted = {(shape(v), dtype(v)) for v in step.outputs}
            usable = {v for v in dying[step] if (shape(v), dtype(v)) in wanted}
            flags = tuple(v in usable and layouts.may_overwrite(v, by_columns) for v in step.inputs)
            # The estimate is for one shard, and the neighbours' sizes are not.
            neighbours = survey.of_group(*parts) if devices == 1 else Neighbours()
            steps.append(
                Group(next(names), *parts, flags, options, step.piece, neighbours, by_columns, platform)
            )
            continue
        steps.append(step)
        if (nested := jaxprs.bodies(step)) and not compat.is_placed(step):
            own, spread = options_in(step.params.get("name")), compat.devices_in_body(step, devices)
            bodies[step] = tuple(
                _partition(body, own or options, platform, names, survey.of_body(step, parameter), spread)
                for parameter, body in nested
            )
    return Partition(flat, tuple(steps), role.refused, bodies)


def _with_roles(
    flat: Jaxpr, options: Options, platform: str, site: Site, devices: int
) -> tuple[Jaxpr, roles.Roles]:
    """Under "auto", the program is first fitted to what XLA keeps of it, and to the loop around it."""
    if options.backend == "auto":
        flat = loops.with_invariants_hoisted(flat, site.fixed)
    role = roles.assign(flat, options, platform, devices, site)
    if options.backend != "auto" or devices > 1:
        return flat, role
    eqns = [loops.with_explicit_mask(eqn) if eqn in role.refused else eqn for eqn in flat.eqns]
    if eqns == flat.eqns:
        return flat, role
    flat = compat.with_equations(flat, eqns)
    return flat, roles.assign(flat, options, platform, devices, site)


def _levels(flat: Jaxpr, role: roles.Roles, platform: str) -> dict[JaxprEqn, tuple[int, int]]:
    """The level and piece of each equation. A rematerialised one has that of XLA's copy."""
    jaxpr, _ = compat.opened(flat)
    results = set(variables(jaxpr.outvars))
    nodes = [levels.Node(False, (), jaxprs.size_in_bytes(var)) for var in jaxpr.invars]
    # What is rematerialised is no node: its users depend directly on what it is made from.
    origins: dict[Var, tuple[int, ...]] = {var: (n,) for n, var in enumerate(jaxpr.invars)}
    last_effect: tuple[int, ...] = ()
    keys, forms, meter = Keys(), dict[Hashable, int](), support.meter(platform)
    may_repeat = platform == "cpu" and jaxprs.count(role.members) > 2 * SAVED_EQUATIONS
    for eqn in jaxpr.eqns:
        operands = tuple({n for var in variables(eqn.invars) for n in origins[var]})
        if eqn not in role.rematerialised:
            if eqn.effects:
                operands, last_effect = operands + last_effect, (len(nodes),)
            size = sum(map(jaxprs.size_in_bytes, eqn.outvars))
            is_result = not results.isdisjoint(eqn.outvars)
            node = levels.Node(eqn in role.members, operands, size, is_result, jaxprs.count([eqn]))
            if node.supported and may_repeat:
                form = forms.setdefault(keys.equation(eqn, lambda var: var.aval) or eqn, len(forms))
                node = replace(node, form=form, seconds=price(meter.total([eqn])).ours)
            nodes.append(node)
            operands = (len(nodes) - 1,)
        origins.update(dict.fromkeys(eqn.outvars, operands))

    level = levels.assign(nodes)
    placed = list(zip(level, split.pieces(nodes, level), strict=True))
    positions = itertools.count(len(jaxpr.invars))
    places = {}
    for eqn in jaxpr.eqns:
        if eqn in role.rematerialised:
            ready = max((level[n] for n in origins[eqn.outvars[0]]), default=0)
            places[eqn] = ready + ready % 2, 0
        else:
            places[eqn] = placed[next(positions)]
    return places


def _drafts(
    eqns: Sequence[JaxprEqn],
    results: Sequence[Var],
    role: roles.Roles,
    places: dict[JaxprEqn, tuple[int, int]],
) -> list[donation.Draft | JaxprEqn]:
    """The steps in order. They are built last to first, so that each yields only what a later one reads."""
    by_level = defaultdict(list)
    for position, eqn in enumerate(eqns):
        by_level[places[eqn]].append(position)
    copyable = {var: i for i, eqn in enumerate(eqns) if eqn in role.rematerialised for var in eqn.outvars}

    steps: list[donation.Draft | JaxprEqn] = []
    needed = set(results)
    pieces = Counter(level for level, _ in by_level)
    for (level, piece), positions in sorted(by_level.items(), reverse=True):
        here = [eqns[i] for i in positions]
        if level % 2:
            # A copy comes just before its first use, so that equal pieces have their equations in one order.
            needs = (sorted(jaxprs.ancestors(eqns[i].invars, copyable.get, eqns) | {i}) for i in positions)
            equations = tuple(eqns[i] for i in dict.fromkeys(itertools.chain.from_iterable(needs)))
            made = {var for eqn in equations for var in eqn.outvars}
            inputs = tuple(
                dict.fromkeys(v for eqn in equations for v in variables(eqn.invars) if v not in made)
            )
            outputs = tuple(v for eqn in here for v in eqn.outvars if v in needed)
            steps.append(donation.Draft(equations, inputs, outputs, (piece + 1, pieces[level])))
            needed.update(inputs)
            continue
        for eqn in reversed(here):
            if eqn not in role.rematerialised or not needed.isdisjoint(eqn.outvars):
                steps.append(eqn)
                needed.update(variables(eqn.invars))
    return steps[::-1]
