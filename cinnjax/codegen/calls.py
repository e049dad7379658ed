"""A scheduled program as the custom calls that XLA is to make: one on a CPU, and one for each GPU launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from cinnjax.codegen import cpu, gpu
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import U8
from cinnjax.ir.gpu import Launch, arrays
from cinnjax.ir.loops import Program, Stmt
from cinnjax.target import Cpu, Target


@dataclass(frozen=True, slots=True)
class Call:
    """An LLVM module whose function `symbol` takes `operands`, and then `results`.

    An array that is in both is updated in place. `tasks` has the function of each loop over chunks, and
    `imports` the C functions that it calls.
    """

    symbol: str
    llvm: str
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    launch: Launch | None = None
    tasks: Mapping[Stmt, str] = field(default_factory=dict)
    imports: tuple[str, ...] = ()


def emit(program: Program, target: Target) -> tuple[Call, ...]:
    if not isinstance(target, Cpu):
        return tuple(_launches(program))
    emitted = cpu.emit(program, target)
    results = _with_scratch(program.outputs, emitted.scratch_bytes)
    return (Call("run", emitted.llvm, program.inputs, results, None, emitted.tasks, emitted.imports),)


def _launches(program: Program) -> Iterator[Call]:
    defined = set(program.inputs)
    for n, launch in enumerate(program.body):
        assert isinstance(launch, Launch)
        used = arrays((launch,))
        operands = tuple(buffer for buffer in used if buffer in defined)
        results = _with_scratch(tuple(b for b in used if b in launch.writes or b not in defined), 0)
        defined.update(results)
        yield Call(f"kernel{n}", gpu.emit(launch, f"kernel{n}", operands, results), operands, results, launch)


def _with_scratch(results: tuple[Buffer, ...], size: int) -> tuple[Buffer, ...]:
    """XLA aborts if a call's results are exactly a loop's next state. One more, unused, prevents that."""
    return (
        (*results, Buffer(U8, size or 1, "scratch" if size else "unused"))
        if size or len(results) > 1
        else results
    )
