"""Wraps jit's lowering rule, to fuse the jits that carry our mark.

By then the platform is known and `grad` and `vmap` have been applied, so backward passes are fused too, while
every transformation stays JAX's own. A jit without the mark is passed on untouched.
"""

from __future__ import annotations

import contextvars
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
from jax.interpreters import mlir

from cinnjax.frontend import compat
from cinnjax.options import Options, unmark

if TYPE_CHECKING:
    from cinnjax.frontend.group import Partition


@dataclass(frozen=True, slots=True)
class Program:
    """A fused function as it reaches the hook: all that its partition depends on."""

    name: str
    jaxpr: compat.Jaxpr
    options: Options
    platform: str
    donated: tuple[bool, ...] = ()
    devices: int = 1

    def partition(self) -> Partition:
        from cinnjax.frontend.partition import partition

        return partition(
            self.jaxpr,
            self.options,
            self.platform,
            name=self.name,
            donated=self.donated,
            devices=self.devices,
        )


class _Captured(Exception):
    """Carries a `Program` out of a lowering that nobody wants finished."""


_capturing = contextvars.ContextVar("capturing", default=False)
# Set inside a fused function, whose partition has already covered the fused functions that it calls.
_partitioned = contextvars.ContextVar("partitioned", default=False)


@functools.cache
def install() -> bool:
    """Whether the hook is in place. Two of them, from a race, do no harm: the first removes the mark."""
    return compat.wrap_jit_lowering(_lower_jit)


def capture(traced: jax.stages.Traced, name: str, options: Options, platform: str) -> Program:
    """The program that the hook gets from `traced`, after JAX has dropped dead code and discharged refs."""
    install()
    token = _capturing.set(True)
    try:
        traced.lower(lowering_platforms=(platform,))
    except _Captured as captured:
        program: Program = captured.args[0]
        return program
    finally:
        _capturing.reset(token)
    # JAX drops the call of a function that computes nothing.
    return Program(name, compat.new_jaxpr([], [], []), options, platform)


def _lower_jit(
    jax_rule: compat.Rule,
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    name: str,
    jaxpr: compat.Jaxpr,
    **params: Any,
) -> Any:
    name, options = unmark(name)
    if options is None or _partitioned.get() or (platform := compat.lowering_platform(ctx)) is None:
        return jax_rule(ctx, *args, name=name, jaxpr=jaxpr, **params)
    donated, devices = tuple(params["donated_invars"]), compat.partitioned_devices(ctx)
    program = Program(name, jaxpr, options, platform, donated, devices)
    if _capturing.get():
        raise _Captured(program)
    # A module may call one function many times, and JAX emits it once only if it is the same object.
    known = ctx.module_context.cached_primitive_lowerings
    if program not in known:
        known[program] = _fused(program)
    token = _partitioned.set(True)
    try:
        return jax_rule(ctx, *args, name=name, jaxpr=known[program], **params)
    finally:
        _partitioned.reset(token)


def _fused(program: Program) -> compat.Jaxpr:
    from cinnjax.frontend.rewrite import rewrite

    return rewrite(program.partition(), program.platform) or program.jaxpr
