"""Turns a group's StableHLO into custom calls that XLA can make: from memory, from disk, or by compiling it.

The compiler is imported only on a miss, so a process whose kernels are all on disk never loads it.
"""

from __future__ import annotations

import logging
import re
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from cinnjax.errors import Declined
from cinnjax.policy.plan import Plan
from cinnjax.runtime import cache, cpu, gpu
from cinnjax.runtime.artifact import Artifact, assemble
from cinnjax.target import Cpu, Target

if TYPE_CHECKING:
    from cinnjax.pipeline import Compiled

_NAME_LENGTH = 48
_MODULE_NAME = re.compile(r"^module @[\w.]+ ", re.MULTILINE)
_log = logging.getLogger("cinnjax")

# The artifacts that stay in memory. Any other is on disk.
_REMEMBERED = 512

lock = threading.RLock()
_artifacts: dict[str, Artifact] = {}


@dataclass(frozen=True, slots=True)
class Request:
    """What a group's code depends on, beside its module. Without a `plan`, the policy decides."""

    target: Target
    donated: tuple[bool, ...] = ()
    plan: Plan | None = None
    only_if_faster: bool = False


@dataclass(frozen=True, slots=True)
class Loaded:
    """`targets` has the name and the attributes of the custom call for each of the artifact's calls."""

    artifact: Artifact
    targets: tuple[tuple[str, dict[str, Any]], ...]


def load(module: ir.Module, name: str, request: Request) -> Loaded:
    """Raises `Declined` to leave the group to XLA."""
    # Without the module's name, equal groups of different functions share their code.
    text = _MODULE_NAME.sub("module ", str(module.operation.get_asm(enable_debug_info=False)), count=1)
    key = cache.key(text, request)
    with lock:
        if key in _artifacts:
            _log.debug("%s: found in memory", name)
        elif (entry := cache.load(key)) is not None:
            _artifacts[key] = Artifact.from_bytes(entry)
            _log.info("%s: found in the disk cache", name)
        else:
            start = time.perf_counter()
            _artifacts[key] = _build(module, request)
            cache.store(key, _artifacts[key].to_bytes())
            outcome = "declined" if _artifacts[key].refusal else "compiled"
            _log.info("%s: %s in %.0f ms", name, outcome, 1e3 * (time.perf_counter() - start))
        artifact = _artifacts[key] = _artifacts.pop(key)
        if len(_artifacts) > _REMEMBERED:
            del _artifacts[next(iter(_artifacts))]
        if artifact.refusal:
            raise Declined(artifact.refusal)
        return linked(artifact, name, request.target)


def linked(artifact: Artifact, name: str, target: Target) -> Loaded:
    if isinstance(target, Cpu):
        return Loaded(artifact, tuple(cpu.custom_call(code, label(name), target) for code in artifact.calls))
    return Loaded(artifact, tuple(gpu.custom_call(code, label(name)) for code in artifact.calls))


def label(name: str) -> str:
    """As much of a group's name as a symbol can hold, with its number, for profiles and XLA's dumps."""
    return "cinnjax_" + ("_".join(re.findall("[A-Za-z0-9]+", name))[-_NAME_LENGTH:] or "group")


def compile(module: ir.Module, request: Request) -> Compiled:
    """What `load` would assemble. It is also what `explain` shows."""
    from cinnjax import pipeline

    compiled = pipeline.compile(module, request.target, request.plan, request.donated)
    if request.only_if_faster and compiled.estimate and not compiled.estimate.pays:
        raise Declined(f"no gain expected: {compiled.estimate}")
    return compiled


def _build(module: ir.Module, request: Request) -> Artifact:
    try:
        return assemble(compile(module, request), request.target)
    except Declined as reason:
        return Artifact(refusal=str(reason))
