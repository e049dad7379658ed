"""The back half for NVIDIA GPUs: a StableHLO module in, PTX for each launch out. It needs no device."""

from __future__ import annotations

from dataclasses import dataclass

from jaxlib.mlir import ir

from cinnjax.codegen import gpu as gpu_codegen
from cinnjax.codegen.ptx import emit_ptx
from cinnjax.errors import Declined
from cinnjax.fusion.lower import lower
from cinnjax.fusion.memory import allocate
from cinnjax.fusion.simplify import simplify
from cinnjax.importer import import_module
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import U8
from cinnjax.schedule.gpu import plan as gpu_schedule
from cinnjax.schedule.gpu import rival as gpu_rival
from cinnjax.schedule.gpu.launches import arrays
from cinnjax.schedule.gpu.statements import show
from cinnjax.target import Gpu

# Both times are estimates, so ours must be this many times shorter than XLA's.
_LEAST_GAIN = 1.25


@dataclass(frozen=True, slots=True)
class GpuKernel:
    """One launch. It takes `operands`, and then `results`. An array that is in both is updated in place."""

    name: str
    launch: gpu_schedule.Launch
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    llvm: str
    ptx: str

    @property
    def blocks(self) -> int:
        return self.launch.blocks.extent

    @property
    def threads(self) -> int:
        return self.launch.threads.extent

    @property
    def shared_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.launch.shared)

    @property
    def loops(self) -> str:
        return show([self.launch.loop])

    @property
    def schedule(self) -> str:
        return self.launch.schedule

    @property
    def bytes_moved(self) -> int:
        return self.launch.bytes_moved


@dataclass(frozen=True, slots=True)
class CompiledGpu:
    """A group's kernels, in order. An output that overwrites an input is that input's buffer."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    kernels: tuple[GpuKernel, ...]
    verdict: str

    @property
    def scratch_bytes(self) -> int:
        written = {buffer for kernel in self.kernels for buffer in kernel.results}
        return sum(buffer.bytes for buffer in written - {*self.inputs, *self.outputs})


def compile_gpu(module: ir.Module, gpu: Gpu, donated: tuple[bool, ...], only_if_faster: bool) -> CompiledGpu:
    """Raises `Declined` to leave the group to XLA."""
    graph = simplify(import_module(module))
    rival = gpu_rival.estimate(graph)
    if only_if_faster and rival.launches <= 1:
        raise Declined("no gain expected: nothing here forces XLA to make a second pass over the data")
    program = allocate(lower(graph, donated, gpu.l2_bytes // gpu.cores))
    plans = gpu_schedule.choose(program, gpu)
    gain = rival.cycles(program, gpu) / max(1, sum(gpu_schedule.cycles(parts, gpu) for parts in plans))
    launches = f"launches: {len(plans)}, against at least {rival.launches}"
    verdict = f"an estimated {gain:.2g} times XLA's speed ({launches})"
    if only_if_faster and gain < _LEAST_GAIN:
        raise Declined(f"no gain expected: {verdict}")

    kernels, defined = list[GpuKernel](), set(program.inputs)
    for parts in plans:
        name, launch = f"kernel{len(kernels)}", gpu_schedule.launch(parts, gpu)
        loop = launch.loop
        used = arrays((loop,))
        operands = tuple(buffer for buffer in used if buffer in defined)
        results = tuple(buffer for buffer in used if buffer in loop.writes or buffer not in defined)
        if len(results) > 1:  # XLA aborts if a call's results are exactly a loop's next state
            results += (Buffer(U8, 1, "unused"),)
        defined.update(results)
        text = gpu_codegen.emit(launch, name, operands, results)
        kernels.append(GpuKernel(name, launch, operands, results, text, emit_ptx(text, gpu)))
    return CompiledGpu(program.inputs, program.outputs, tuple(kernels), verdict)
