"""`explain`: partitions and compiles a function as a call would, and runs nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from cinnjax import api
from cinnjax.frontend import group
from cinnjax.frontend.group import Group, Partition, source_of
from cinnjax.frontend.hook import Program
from cinnjax.frontend.platforms import PLATFORMS
from cinnjax.frontend.rewrite import Decision, decide
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.pipeline import Compiled
from cinnjax.policy import partition as limits
from cinnjax.report import back_ends, calls, kernels, sources
from cinnjax.report.model import GroupReport, Refusal, Report, operations

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def explain(fn: Callable[..., Any], /, *args: Any, platform: str | None = None, **kwargs: Any) -> Report:
    """Shows how `fn(*args, **kwargs)` is compiled: groups, kernels, and what stays with XLA and why.

    Args:
        fn: A fused function, whose options then apply, or a plain one.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for any array.
        platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`, whether or not this machine has one. By default, the
            platform that JAX runs on.
        **kwargs: Its keyword arguments.
    """
    source, args = calls.origin(fn, args)
    platform = calls.platform(source, args, kwargs) if platform is None else platform
    if platform not in _PLATFORMS:
        raise ValueError(f"platform must be one of {', '.join(map(repr, _PLATFORMS))}, not {platform!r}")
    program = api.program(source, args, kwargs, platform)
    return describe(program, program.partition())[0]


def describe(program: Program, partition: Partition) -> tuple[Report, dict[Group, Compiled]]:
    """The report, and the code of each group that is ours."""
    platform = program.platform
    back_end = back_ends.describer(platform)
    decisions = {g: decide(g, platform, back_end) for g in partition.groups}
    groups = {g: _group(g, decision, platform) for g, decision in decisions.items()}

    jaxpr, _ = compat.opened(partition.jaxpr)
    native = (g for g, described in groups.items() if described.backend == "native")
    report = Report(
        name=program.name,
        platform=platform,
        hardware=back_end.hardware if back_end else "",
        groups=tuple(groups.values()),
        refusals=(*map(_refusal, partition.refusals), *_declined(groups)),
        operations=sum(1 for _ in operations(jaxpr.eqns)),
        fused_operations=len({eqn for g in native for eqn in operations(g.equations)}),
        bytes_moved=_bytes_moved(partition, groups),
        least_bytes=_bytes(jaxpr.invars, jaxpr.outvars),
        notes=tuple(_notes(decisions)),
        partition=partition,
    )
    return report, {g: decision.code for g, decision in decisions.items() if decision.code}


def _notes(decisions: Mapping[Group, Decision[Compiled]]) -> Iterator[str]:
    if api.disabled():
        yield "CINNJAX_DISABLE is set, so calls run as plain jax.jit."
    if any(d.outcome == "failed" and g.options.backend == "native" for g, d in decisions.items()):
        yield 'A group failed to compile, so with backend="native" a call raises CompileError.'


def _group(g: Group, decision: Decision[Compiled], platform: str) -> GroupReport:
    code = decision.code
    estimate = (code and code.estimate) or decision.estimate
    return GroupReport(
        name=g.name,
        kind=g.kind,
        backend="native" if decision.code else "xla",
        reason=(str(estimate) if code else decision.reason) + _cut(*g.piece),
        declined=decision.outcome in ("declined", "failed"),
        estimate=estimate,
        kernels=kernels.kernels(code, PLATFORMS[platform].target()) if code else (),
        scratch_bytes=kernels.scratch_bytes(code) if code else 0,
        passes=kernels.Passes(code) if code else {},
        plan=code.plan if code else None,
        group=g,
        _stablehlo=functools.partial(_stablehlo, g, jax.config.jax_enable_x64),
    )


def _cut(piece: int, pieces: int) -> str:
    sizes = f"{limits.PIECE_EQUATIONS} operations or {limits.PIECE_RESULTS} results"
    return f"; piece {piece} of {pieces} of a group with over {sizes}" if pieces > 1 else ""


def _stablehlo(g: Group, x64: bool) -> str:
    """A report may be read outside the `jax.enable_x64` block that it was made in."""
    with jax.enable_x64(x64):
        return str(g.module())


def _refusal(refusal: group.Refusal) -> Refusal:
    reason = refusal.reason
    if refusal.cause and (inner := refusal.cause.source):
        reason = reason.replace(str(inner), sources.where(inner))
    return Refusal(refusal.primitive, reason, refusal.source)


def _declined(groups: Mapping[Group, GroupReport]) -> Iterator[Refusal]:
    seen: set[JaxprEqn] = set()  # A rematerialised one can be in several groups.
    for g, report in groups.items():
        if report.declined:
            for eqn in operations(g.equations):
                if eqn not in seen:
                    seen.add(eqn)
                    yield Refusal(eqn.primitive.name, report.reason, source_of(eqn), g.name)


def _bytes_moved(partition: Partition, groups: Mapping[Group, GroupReport]) -> int:
    """Each call of XLA's is taken to touch its operands and results once, and a `while` to make one trip."""
    total = 0
    for step in partition.steps:
        if isinstance(step, Group):
            own = groups[step].kernels
            total += sum(kernel.bytes_moved for kernel in own) if own else _bytes(step.inputs, step.outputs)
        elif bodies := [_bytes_moved(body, groups) for body in partition.bodies.get(step, ())]:
            total += (
                max(bodies) if step.primitive.name == "cond" else sum(bodies) * step.params.get("length", 1)
            )
        elif step in partition.refused:
            total += _bytes(step.invars, step.outvars)
    return total


def _bytes(inputs: Any, outputs: Any) -> int:
    return sum(map(jaxprs.size_in_bytes, {*jaxprs.variables(inputs), *jaxprs.variables(outputs)}))
