"""Replaces each group of a partition by a call to our code, a jitted function, or its own equations."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

from jax.extend.core import JaxprEqn
from jax.interpreters import mlir
from jaxlib.mlir import ir

from cinnjax.errors import CompileError, Declined, FallbackWarning, SettingError
from cinnjax.frontend import sharding
from cinnjax.frontend.group import Group, Partition
from cinnjax.frontend.platforms import PLATFORMS
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.jax_ir.primitives import group_p, kernel_p
from cinnjax.policy.estimate import Estimate
from cinnjax.policy.offload.decision import too_long

Code = TypeVar("Code", covariant=True)
Outcome = Literal["compiled", "jitted", "declined", "unsupported", "failed"]
Observer = Callable[[Group, compat.Rule], compat.Rule]

_log = logging.getLogger("cinnjax")
_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
_suspended = contextvars.ContextVar("suspended", default=False)


class BackEnd(Protocol[Code]):
    """A `Platform`, whose code is a lowering rule, or its counterpart in `explain`, whose code is to read."""

    @property
    def unsupported(self) -> Callable[[], str | None]: ...

    def compile(self, group: Group, module: ir.Module) -> Code: ...


@dataclass(frozen=True, eq=False)
class Decision(Generic[Code]):
    """What a group becomes: `code` if it is compiled, and otherwise XLA's, for `reason`."""

    outcome: Outcome
    reason: str = ""
    code: Code | None = None
    error: Exception | None = None
    estimate: Estimate | None = None


def decide(group: Group, platform: str, back_end: BackEnd[Code] | None) -> Decision[Code]:
    """The one decision that lowering acts on and `explain` shows. It neither warns nor logs."""
    backend = group.options.backend
    if backend == "xla":
        return Decision("jitted", 'backend="xla" runs each group as one jitted function')
    if back_end is None:
        return Decision("jitted", "this platform runs each group as one jitted function")
    estimate = group.estimate(platform)
    if backend == "auto" and (reason := too_long(len(group.equations))):
        return Decision("declined", reason, estimate=estimate)
    if backend == "auto" and not estimate.pays:
        return Decision("declined", f"no gain expected: {estimate}", estimate=estimate)
    if (reason := back_end.unsupported()) is not None:
        return Decision("unsupported", f"cinnjax leaves every group to XLA on this machine: {reason}")
    try:
        return Decision("compiled", str(estimate), back_end.compile(group, group.module()), estimate=estimate)
    except SettingError:
        raise
    except Declined as declined:
        return Decision("declined", str(declined))
    except Exception as error:
        failure = f"cinnjax failed to compile {group.name} ({type(error).__name__}: {error})"
        return Decision("failed", failure, error=error)


def observed(observer: Observer) -> contextlib.AbstractContextManager[None]:
    """In this block, a compiled group is lowered by what `observer` makes of the rule that calls it."""
    return _setting(_observer, observer)


def suspended() -> contextlib.AbstractContextManager[None]:
    """In this block, a fused function is lowered as `jax.jit` would lower it."""
    return _setting(_suspended, True)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def rewrite(partition: Partition, platform: str, failures: list[str]) -> compat.Jaxpr | None:
    """The jaxpr to lower. None if no group became a call: XLA should then get the user's very program.

    A group that fails to compile stays with XLA, and the reason is added to `failures`.
    """
    if _suspended.get():
        return None
    eqns: list[JaxprEqn] = []
    changed = False
    for step in partition.steps:
        if isinstance(step, Group):
            call = _call(step, platform, failures)
        else:
            call = _nested(step, partition, platform, failures)
        changed |= call is not None
        if call is not None:
            eqns.append(call)
        else:
            eqns += step.equations if isinstance(step, Group) else [step]
    if not changed:
        return None
    jaxpr, _ = compat.opened(partition.jaxpr)
    # A rematerialised equation can come from several declined groups.
    return compat.edited(partition.jaxpr, jaxpr.invars, jaxpr.outvars, list(dict.fromkeys(eqns)))


def _nested(eqn: JaxprEqn, partition: Partition, platform: str, failures: list[str]) -> JaxprEqn | None:
    parts: Sequence[Partition] = partition.bodies.get(eqn, ())
    bodies = [rewrite(part, platform, failures) for part in parts]
    if all(body is None for body in bodies):
        return None
    return jaxprs.with_bodies(eqn, [body or part.jaxpr for body, part in zip(bodies, parts, strict=True)])


def _call(group: Group, platform: str, failures: list[str]) -> JaxprEqn | None:
    decision = decide(group, platform, PLATFORMS.get(platform))
    _announce(group, decision, failures)
    like = functools.partial(compat.new_equation, group.equations[-1])
    if decision.code is not None:
        rule: compat.Rule = functools.partial(_named, group.name, decision.code)
        if observer := _observer.get():
            rule = observer(group, rule)
        emit = functools.partial(sharding.on_each_device, rule)
        results = tuple(var.aval for var in group.outputs)
        return like(kernel_p, group.inputs, group.outputs, results=results, emit=emit, decision=decision)
    if decision.outcome in ("declined", "failed") and group.options.backend == "auto":
        return None
    return like(group_p, group.inputs, group.outputs, name=group.name, jaxpr=group.jaxpr)


def _announce(group: Group, decision: Decision[compat.Rule], failures: list[str]) -> None:
    match decision.outcome:
        case "declined":
            _log.info("%s: left to XLA: %s", group.name, decision.reason)
        case "unsupported":
            _warn_once(decision.reason)
        case "failed" if group.options.backend == "native":
            raise CompileError(decision.reason) from decision.error
        case "failed":
            _log.info("%s: falls back to XLA", group.name, exc_info=decision.error)
            failures.append(decision.reason)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _named(name: str, rule: compat.Rule, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
    """XLA names an instruction after its location, and the profiler shows only that name."""
    with compat.location_named(ctx, re.sub(r"[\W_]+", "_", f"cinnjax_{name}")):
        return rule(ctx, *args)
