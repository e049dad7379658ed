"""The back half: a StableHLO module in, LLVM IR out."""

from __future__ import annotations

from dataclasses import dataclass

from jaxlib.mlir import ir

from cinnjax.errors import Declined
from cinnjax.target import Cpu


@dataclass(frozen=True, slots=True)
class Kernel:
    """One loop nest, for display. `symbols` are the LLVM functions that hold it."""

    name: str
    schedule: str
    loops: str
    symbols: tuple[str, ...]
    bytes_moved: int


@dataclass(frozen=True, slots=True)
class Compiled:
    """A group as LLVM IR. `aliases` pairs an input's position with that of the output that overwrites it."""

    llvm: str
    scratch_bytes: int
    aliases: tuple[tuple[int, int], ...]
    kernels: tuple[Kernel, ...]
    verdict: str


def compile_cpu(module: ir.Module, cpu: Cpu, donated: tuple[bool, ...], only_if_faster: bool) -> Compiled:
    raise Declined("no kernels yet")
