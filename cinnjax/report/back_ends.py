"""Each platform's back half, run for its listings. Nothing is loaded or cached on disk."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jaxlib.mlir import ir

from cinnjax import kernels, pipeline, pipeline_gpu
from cinnjax.codegen import llvm
from cinnjax.frontend import gain
from cinnjax.frontend.group import Group
from cinnjax.frontend.platforms import PLATFORMS
from cinnjax.report import words
from cinnjax.report.listing import Listing
from cinnjax.report.model import Kernel, Launch
from cinnjax.runtime import gpu, machine

_DEFINITION = re.compile(r'^define [^@\n]*@"?([\w.$]+)"?\(.*?^}', re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Described:
    kernels: tuple[Kernel, ...]
    scratch_bytes: int
    verdict: str


@dataclass(frozen=True, slots=True)
class Describer:
    """A `rewrite.BackEnd` for one report."""

    hardware: str
    unserved: Callable[[], str | None]
    compile: Callable[[Group, ir.Module], Described]


def describer(platform: str) -> Describer | None:
    if platform == "cpu":
        cpu = machine.host()
        hardware = f"{cpu.model}, {cpu.vector_bits}-bit vectors, {words.count(cpu.threads, 'thread')}"
        return Describer(hardware, PLATFORMS["cpu"].unserved, _once(_cpu, platform))
    if platform == "cuda":
        # The platform's own answer would run its self-test, and would refuse a machine with no card.
        cards = gpu.devices()
        hardware = f"PTX for {gpu.TARGET.architecture}; {cards[0].device_kind if cards else 'no device here'}"
        return Describer(hardware, lambda: gpu.unfit(cards) if cards else None, _once(_cuda, platform))
    return None


def _once(
    describe: Callable[[ir.Module, tuple[bool, ...], bool], Described], platform: str
) -> Callable[[Group, ir.Module], Described]:
    """Equal groups, such as the layers of a model, are compiled once."""
    known: dict[object, Described] = {}

    def compile(group: Group, module: ir.Module) -> Described:
        settings = group.donated, gain.in_doubt(group, platform)
        if (key := (str(module), settings)) not in known:
            known[key] = describe(module, *settings)
        return known[key]

    return compile


def _cpu(module: ir.Module, donated: tuple[bool, ...], only_if_faster: bool) -> Described:
    cpu = machine.host()
    compiled = pipeline.compile_cpu(module, cpu, donated, only_if_faster)
    definitions = functools.cache(lambda: {m[1]: m[0] for m in _DEFINITION.finditer(compiled.llvm)})
    assembly = functools.cache(
        lambda: {f: _code_first(f, text) for f, text in llvm.emit_assembly(compiled.llvm, cpu).items()}
    )

    def describe(kernel: kernels.Kernel) -> Kernel:
        listings = {
            "unscheduled": lambda: Listing(kernel.unscheduled_loops),
            "loops": lambda: Listing(kernel.loops),
            "llvm": lambda: Listing(_functions(definitions(), kernel.symbols), "llvm"),
            "assembly": lambda: Listing(_functions(assembly(), kernel.symbols), "gas"),
        }
        return Kernel(kernel.name, kernel.schedule, kernel.bytes_moved, None, listings)

    return Described(tuple(map(describe, compiled.kernels)), compiled.scratch_bytes, compiled.verdict)


def _cuda(module: ir.Module, donated: tuple[bool, ...], only_if_faster: bool) -> Described:
    compiled = pipeline_gpu.compile_gpu(module, gpu.TARGET, donated, only_if_faster)

    def describe(kernel: pipeline_gpu.GpuKernel) -> Kernel:
        listings = {
            "loops": lambda: Listing(kernel.loops),
            "llvm": lambda: Listing(kernel.llvm, "llvm"),
            "assembly": lambda: Listing(kernel.ptx, "ptx"),
        }
        launch = Launch(kernel.blocks, kernel.threads, kernel.shared_bytes)
        return Kernel(kernel.name, kernel.schedule, kernel.bytes_moved, launch, listings)

    return Described(tuple(map(describe, compiled.kernels)), compiled.scratch_bytes, compiled.verdict)


def _code_first(function: str, assembly: str) -> str:
    """LLVM lists a function's constants before its code."""
    constants, label, code = assembly.partition(f"{function}:")
    return label + code + constants.rpartition("\n")[0]


def _functions(texts: dict[str, str], symbols: Iterable[str]) -> str:
    """The functions named `symbols`, and then those that they call."""
    wanted = list(dict.fromkeys(symbols))
    for name in wanted:
        calls = re.findall(r"\b(?:callq?|bl)\s(?:[^@\n]*@(?!PLT))?[\"_]?([\w.$]+)", texts[name])
        wanted += [callee for callee in dict.fromkeys(calls) if callee in texts and callee not in wanted]
    return "\n\n".join(texts[name].strip("\n") for name in wanted)
