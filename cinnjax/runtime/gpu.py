"""Turns a group's StableHLO into launches for XLA's CUDA back end.

The PTX travels in the program itself, so nothing is registered, and JAX's persistent cache just works.
"""

from __future__ import annotations

import json
import logging
import re
import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir

from cinnjax.errors import Declined
from cinnjax.runtime import cache
from cinnjax.runtime.names import readable, source
from cinnjax.target import Gpu

TARGET = Gpu()

_OLDEST_CAPABILITY = (8, 0)
_log = logging.getLogger("cinnjax")


@dataclass(frozen=True, slots=True)
class Launch:
    """`operands` and `results` number arrays of the call. One that is in both is updated in place."""

    name: str
    ptx: str
    blocks: int
    threads: int
    operands: list[int]
    results: list[int]


@dataclass(frozen=True, slots=True)
class Call:
    """`arrays` has each array's type and size, the group's inputs first. `outputs` numbers its results."""

    arrays: list[tuple[str, int]]
    outputs: list[int]
    launches: list[Launch]


def custom_call(launch: Launch) -> tuple[str, dict[str, Any]]:
    """The target and attributes that make XLA launch a kernel. This target is XLA's own, and undocumented."""
    sizes = {"grid_x": launch.blocks, "block_x": launch.threads, "shared_mem_bytes": 0}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    attributes = {"name": launch.name, "kernel_type": "ptx", "kernel_data": launch.ptx}
    return "__gpu$xla.gpu.ptx", attributes | {key: np.int32(size) for key, size in sizes.items()}


def devices() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def unfit(cards: list[Any]) -> str | None:
    """Why these devices cannot run our PTX, or None if they should. A lowering does not say which will."""
    if not cards:
        return "there is no CUDA device to test kernels on"
    for card in cards:
        if tuple(map(int, card.compute_capability.split("."))) < _OLDEST_CAPABILITY:
            has = f"the {card.device_kind} has {card.compute_capability}"
            return f"kernels need compute capability 8.0 or later, and {has}"
    return None


def prepare(module: ir.Module, *, name: str, donated: tuple[bool, ...], only_if_faster: bool) -> Call:
    """Compiles `module`, or finds it compiled. Raises `Declined` to pass it up."""
    key = cache.key(source(module), donated, only_if_faster, TARGET)
    if (entry := cache.load(key)) is not None:
        _log.info("%s: found in the disk cache", name)
    else:
        start = time.perf_counter()
        entry = json.dumps(_compile(module, donated, only_if_faster)).encode()
        cache.store(key, entry)
        outcome = "declined" if entry.startswith(b'"') else "compiled"
        _log.info("%s: %s in %.0f ms", name, outcome, 1e3 * (time.perf_counter() - start))
    if isinstance(found := json.loads(entry), str):
        raise Declined(found)
    arrays, outputs, kernels = found
    launches = []
    for own, ptx, *rest in kernels:
        shown = f"cinnjax_{readable(name)}_{own}"  # in profiles
        launches.append(Launch(shown, re.sub(rf"\b{own}", shown, ptx), *rest))
    return Call(list(map(tuple, arrays)), outputs, launches)


def _compile(module: ir.Module, donated: tuple[bool, ...], only_if_faster: bool) -> object:
    """A cache entry: the fields of a `Call`, or the reason why the group was declined."""
    from cinnjax import pipeline_gpu

    try:
        compiled = pipeline_gpu.compile_gpu(module, TARGET, donated, only_if_faster)
    except Declined as reason:
        return str(reason)
    written = [buffer for kernel in compiled.kernels for buffer in kernel.results]
    numbers = {b: n for n, b in enumerate(dict.fromkeys((*compiled.inputs, *compiled.outputs, *written)))}
    kernels = [
        [
            k.name,
            k.ptx,
            k.blocks,
            k.threads,
            [numbers[b] for b in k.operands],
            [numbers[b] for b in k.results],
        ]
        for k in compiled.kernels
    ]
    return [(b.dtype.numpy.name, b.size) for b in numbers], [numbers[b] for b in compiled.outputs], kernels
