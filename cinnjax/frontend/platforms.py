"""How each platform turns a group's module into a call. One that is not listed gets jitted groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from cinnjax.frontend import compat
from cinnjax.frontend.group import Group


@dataclass(frozen=True, slots=True)
class Platform:
    """The functions import their runtime when they are first called, which keeps `import cinnjax` quick.

    `unserved` tells why this machine cannot run kernels; what it raises is the user's to fix. `compile`
    returns the lowering rule that calls a group's code, on one device's arrays and with keys as words, or
    raises `Declined`.
    """

    unserved: Callable[[], str | None]
    compile: Callable[[Group, ir.Module], compat.Rule]


def _cpu_unserved() -> str | None:
    from cinnjax.runtime import cpu

    reason = cpu.unserved()
    if reason is None:
        cpu.host()  # reads the user's settings, and a wrong one is an error, not a failed compile
    return reason


def _cpu_compile(group: Group, module: ir.Module) -> compat.Rule:
    from cinnjax.runtime import cpu

    only_if_faster = group.options.backend == "auto"
    call = cpu.prepare(module, name=group.name, donated=group.donated, only_if_faster=only_if_faster)
    return functools.partial(_cpu_call, call.target, call.scratch_bytes, call.aliases)


def _cpu_call(
    target: str,
    scratch_bytes: int,
    aliases: tuple[tuple[int, int], ...],
    ctx: mlir.LoweringRuleContext,
    *args: Any,
) -> Any:
    scratch = [compat.array_type((scratch_bytes,), np.dtype(np.uint8))] if scratch_bytes else []
    rule = jax.ffi.ffi_lowering(target, operand_output_aliases=dict(aliases))
    return list(rule(ctx.replace(avals_out=[*ctx.avals_out, *scratch]), *args))[: len(ctx.avals_out)]


PLATFORMS = {"cpu": Platform(_cpu_unserved, _cpu_compile)}
