"""Replaces each group of a partition by a call to our code, a jitted function, or its own equations."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from cinnjax.errors import CompileError, Declined, FallbackWarning
from cinnjax.frontend import compat, gain, jaxprs, sharding
from cinnjax.frontend.group import Group, Partition
from cinnjax.frontend.platforms import PLATFORMS
from cinnjax.frontend.primitives import group_p, kernel_p

_log = logging.getLogger("cinnjax")


def rewrite(partition: Partition, platform: str) -> compat.Jaxpr | None:
    """The jaxpr to lower. None if no group became a call: XLA should then get the user's very program."""
    eqns: list[JaxprEqn] = []
    changed = False
    for step in partition.steps:
        call = _call(step, platform) if isinstance(step, Group) else _nested(step, partition, platform)
        changed |= call is not None
        if call is not None:
            eqns.append(call)
        else:
            eqns += step.equations if isinstance(step, Group) else [step]
    if not changed:
        return None
    jaxpr, _ = compat.opened(partition.jaxpr)
    # A follower can come from several declined groups.
    return compat.edited(partition.jaxpr, jaxpr.invars, jaxpr.outvars, list(dict.fromkeys(eqns)))


def _nested(eqn: JaxprEqn, partition: Partition, platform: str) -> JaxprEqn | None:
    parts: Sequence[Partition] = partition.bodies.get(eqn, ())
    bodies = [rewrite(part, platform) for part in parts]
    if all(body is None for body in bodies):
        return None
    return jaxprs.with_bodies(eqn, [body or part.jaxpr for body, part in zip(bodies, parts, strict=True)])


def _call(group: Group, platform: str) -> JaxprEqn | None:
    backend = group.options.backend
    if backend == "auto" and platform in PLATFORMS and (reason := gain.hopeless(group)):
        _log.debug("%s: left to XLA: %s", group.name, reason)
        return None
    last = group.equations[-1]
    if backend != "xla" and platform in PLATFORMS and _serves(platform):
        if (rule := _compile(group, platform)) is not None:
            results = tuple(var.aval for var in group.outputs)
            emit = functools.partial(sharding.on_each_device, rule)
            return compat.new_equation(
                last, kernel_p, group.inputs, group.outputs, results=results, emit=emit
            )
        if backend == "auto":
            return None
    return compat.new_equation(last, group_p, group.inputs, group.outputs, name=group.name, jaxpr=group.jaxpr)


def _serves(platform: str) -> bool:
    if (reason := PLATFORMS[platform].unserved()) is not None:
        _warn_once(f"cinnjax leaves every group to XLA on this machine: {reason}")
    return reason is None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _compile(group: Group, platform: str) -> compat.Rule | None:
    try:
        return PLATFORMS[platform].compile(group, group.module())
    except Declined as reason:
        _log.info("%s: left to XLA: %s", group.name, reason)
    except Exception as error:
        failure = f"cinnjax failed to compile {group.name} ({type(error).__name__}: {error})"
        if group.options.backend == "native":
            raise CompileError(failure) from error
        _log.info("%s: falls back to XLA", group.name, exc_info=True)
        warnings.warn(f"{failure}, so XLA runs it", FallbackWarning, stacklevel=2)
    return None
