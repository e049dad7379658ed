"""Where `profile` gets its times: clocks around our kernels, and JAX's profiler for XLA's instructions."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from cinnjax.codegen import calls
from cinnjax.frontend.group import Group
from cinnjax.frontend.platforms import Calls
from cinnjax.ir.loops import Invoke
from cinnjax.ir.routines import Routine
from cinnjax.jax_ir import compat
from cinnjax.pipeline import Compiled
from cinnjax.runtime import artifact, ffi, load, machine

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.-]+) = .*? ([\w-]+)\((.*)")
_CALLEES = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|\S+)")
_LOCATION = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')


class Clocks:
    """A group's code again, with a clock around each kernel. It holds their address, so is not cached."""

    def __init__(self, group: Group, compiled: Compiled) -> None:
        program, cpu = compiled.program, machine.host()
        self._nanoseconds = np.zeros(len(program.kernels), np.int64)

        def clock(kernel: int, sign: int) -> Invoke:
            total = self._nanoseconds[kernel:].ctypes.data
            return Invoke(Routine("cinnjax_clock", (total, sign), instructions=0), (), ())

        kernels = tuple((clock(n, -1), *kernel, clock(n, 1)) for n, kernel in enumerate(program.kernels))
        clocked = replace(compiled, calls=calls.emit(replace(program, kernels=kernels), cpu))
        self.rule = Calls.of(group, load.linked(artifact.assemble(clocked, cpu), group.name, cpu))

    def take(self) -> list[float]:
        """Each kernel's seconds since the last time."""
        seconds = [1e-9 * int(total) for total in self._nanoseconds]
        self._nanoseconds[:] = 0
        return seconds


@dataclass(slots=True)
class Instruction:
    """One of XLA's. `group` is the label of ours that it calls, if it does."""

    opcode: str
    location: str
    group: str | None
    inside: list[tuple[str, Instruction]] = field(default_factory=list)

    @property
    def is_ballast(self) -> bool:
        """Whether this is the branch of `frontend/dispatch.py`, which is no part of the user's program."""
        return any(inner.opcode == ffi.UNREACHED for _, inner in self.walk())

    def walk(self) -> Iterator[tuple[str, Instruction]]:
        """Those in the computations that it calls, at any depth."""
        for name, inner in self.inside:
            yield name, inner
            yield from inner.walk()


def instructions(hlo: str) -> dict[str, Instruction]:
    """By name, from the text of a compiled program, where each computation comes before its callers."""
    computations: dict[str, list[tuple[str, Instruction]]] = defaultdict(list)
    current = ""
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            current = header[1]
        elif found := _INSTRUCTION.match(line):
            name, opcode, rest = found.groups()
            opcode = ffi.UNREACHED if f'"{ffi.UNREACHED}"' in rest else opcode
            location, is_ours = _LOCATION.search(rest), f'custom_call_target="{ffi.TARGET}"' in rest
            group = re.findall(r'\bname = "(\w+)"', rest)[-1] if is_ours else None
            callees = re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(rest)))
            inside = [pair for callee in callees for pair in computations[callee]]
            computations[current].append(
                (name, Instruction(opcode, location[1] if location else "", group, inside))
            )
    return {name: instruction for body in computations.values() for name, instruction in body}


def traced(run: Callable[[], object], names: Collection[str]) -> dict[str, tuple[int, float]]:
    """How often each of these instructions ran during `run`, and its seconds in all."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    starts, ends, own_ends = (defaultdict[str, list[float]](list) for _ in range(3))
    for event in compat.profiled(run, options):
        if (name := event.name) in names:
            starts[name].append(event.start_ns)
            own_ends[name].append(event.end_ns)
        elif name.startswith("end: "):
            ends[name.removeprefix("end: ")].append(event.end_ns)
    # An instruction that is shared among threads outlasts its first event, and has another where it ends.
    last = {name: ends[name] if len(ends[name]) == len(starts[name]) else own_ends[name] for name in starts}
    return {name: (len(starts[name]), 1e-9 * (sum(last[name]) - sum(starts[name]))) for name in starts}
