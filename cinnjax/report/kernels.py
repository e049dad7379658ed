"""Describes a compiled group's passes and kernels. Each listing is made when it is read."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping

from cinnjax.codegen import llvm, ptx
from cinnjax.codegen.calls import Call
from cinnjax.ir.graph import Graph
from cinnjax.ir.graph_printer import show_graph
from cinnjax.ir.loops import Binding, Body, For, Program, While, loops, statements
from cinnjax.ir.printer import buffer_names, show
from cinnjax.ir.stages import StagedProgram
from cinnjax.pipeline import Compiled
from cinnjax.policy.instructions import traffic
from cinnjax.report.listing import Listing
from cinnjax.report.model import Kernel, Launch
from cinnjax.target import Cpu, Gpu, Target

_DEFINITION = re.compile(r'^define [^@\n]*@"?([\w.$]+)"?\(.*?^}', re.DOTALL | re.MULTILINE)


class Passes(Mapping[str, Listing]):
    """The IR after each pass, by the pass's name."""

    def __init__(self, compiled: Compiled) -> None:
        self._passes = compiled.passes

    def __getitem__(self, name: str) -> Listing:
        if name not in self._passes:
            raise KeyError(f"there is no pass named {name!r}. The passes are: {', '.join(self)}")
        if isinstance(ir := self._passes[name], Graph):
            return Listing(show_graph(ir))
        return Listing(show((ir.as_loops() if isinstance(ir, StagedProgram) else ir).body))

    def __iter__(self) -> Iterator[str]:
        return iter(self._passes)

    def __len__(self) -> int:
        return len(self._passes)


def scratch_bytes(compiled: Compiled) -> int:
    written = {buffer for call in compiled.calls for buffer in call.results if buffer.name != "unused"}
    return sum(buffer.bytes for buffer in written - {*compiled.program.inputs, *compiled.program.outputs})


def kernels(compiled: Compiled, target: Target) -> tuple[Kernel, ...]:
    if isinstance(target, Cpu):
        return tuple(_on_cpu(compiled, target))
    return tuple(_on_gpu(call, target) for call in compiled.calls)


def _on_gpu(call: Call, gpu: Gpu) -> Kernel:
    launch = call.launch
    assert launch
    listings = {
        "loops": lambda: Listing(show([launch])),
        "llvm": lambda: Listing(call.llvm, "llvm"),
        "assembly": lambda: Listing(ptx.emit_ptx(call.llvm, gpu), "ptx"),
    }
    shape = Launch(launch.trips, launch.threads.trips, sum(buffer.bytes for buffer in launch.shared))
    return Kernel(call.symbol, launch.schedule, launch.bytes_moved, shape, listings)


def _on_cpu(compiled: Compiled, cpu: Cpu) -> Iterator[Kernel]:
    (call,), nests = compiled.calls, compiled.passes["allocate"]
    assert isinstance(nests, Program)
    names = buffer_names(nests.body)
    definitions = functools.cache(lambda: {m[1]: m[0] for m in _DEFINITION.finditer(call.llvm)})
    assembly = functools.cache(
        lambda: {f: _code_first(f, text) for f, text in llvm.emit_assembly(call.llvm, cpu).items()}
    )

    def describe(number: int, unscheduled: Body, body: Body) -> Kernel:
        symbols = [call.tasks[stmt] for stmt in statements(body) if stmt in call.tasks] or [call.symbol]
        listings = {
            "unscheduled": lambda: Listing(show(unscheduled, names)),
            "loops": lambda: Listing(show(body, names)),
            "llvm": lambda: Listing(_functions(definitions(), symbols), "llvm"),
            "assembly": lambda: Listing(_functions(assembly(), symbols), "gas"),
        }
        moved = sum(map(traffic, unscheduled))
        return Kernel(f"kernel{number}", _schedule(unscheduled, body), moved, None, listings)

    return map(describe, range(len(nests.kernels)), nests.kernels, compiled.program.kernels)


def _schedule(unscheduled: Body, body: Body) -> str:
    chunks = [loop.trips for loop in loops(body) if loop.binding is Binding.CHUNKS]
    lanes = [loop for loop in loops(body) if loop.binding is Binding.LANES]
    called = {call.routine.symbol: call.routine.is_threaded for stmt in body for call in stmt.invokes}
    alone = "threads within a routine" if any(called.values()) else "one thread"
    notes = [f"{max(chunks)} chunks in parallel" if chunks else alone]
    if any(loop.binding is Binding.PRODUCT for loop in loops(unscheduled)):
        notes.append("matrix products in register tiles")
    elif lanes:
        notes.append(_direction(max(lanes, key=lambda loop: loop.trips)))
    elif not called:
        notes.append("scalar")
    if any(loop.binding is Binding.TRANSPOSE for loop in loops(body)):
        notes.append("transposed through tiles")
    return ", ".join([*notes, *(f"calls {symbol}" for symbol in called)])


def _direction(lanes: For) -> str:
    has_while = any(isinstance(stmt, While) for stmt in statements(lanes.body))
    if has_while or any(loop.binding is not Binding.TILES for loop in loops(lanes.body)):
        return f"{lanes.trips} lanes across items that each run their own loops"
    return f"{lanes.trips} lanes along the innermost axis"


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
