"""Describes a compiled group's kernels, for people to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Body, For, Kind, Stmt, While, loops, statements
from cinnjax.ir.printer import buffer_names, show
from cinnjax.schedule.cost import traffic
from cinnjax.schedule.lanes import TILE

# A loop that touches no more than this, such as one that clears a few sums, is no kernel of its own.
_TRIVIAL_BYTES = 256


@dataclass(frozen=True, slots=True)
class Kernel:
    """One outermost loop nest. `symbols` are the LLVM functions that hold it, and `names` are the group's."""

    name: str
    body: Body
    unscheduled: Body
    symbols: tuple[str, ...]
    names: Mapping[Buffer, str]

    @property
    def loops(self) -> str:
        return show(self.body, self.names)

    @property
    def unscheduled_loops(self) -> str:
        return show(self.unscheduled, self.names)

    @property
    def bytes_moved(self) -> int:
        return sum(map(traffic, self.unscheduled))

    @property
    def schedule(self) -> str:
        chunks = [loop.trips for loop in loops(self.body) if loop.kind is Kind.CHUNKS]
        lanes = [loop for loop in loops(self.body) if loop.kind is Kind.LANES]
        notes = [f"{max(chunks)} chunks in parallel" if chunks else "one thread"]
        if any(loop.kind is Kind.PRODUCT for loop in loops(self.unscheduled)):
            notes.append("matrix products in register tiles")
        elif lanes:
            notes.append(_direction(max(lanes, key=lambda loop: loop.trips)))
        else:
            notes.append("scalar")
        if any(loop.kind is Kind.TRANSPOSE for loop in loops(self.body)):
            notes.append("transposed through tiles")
        return ", ".join(notes)


def _direction(lanes: For) -> str:
    has_while = any(isinstance(stmt, While) for stmt in statements(lanes.body))
    if has_while or any(loop.axis.attr != TILE for loop in loops(lanes.body)):
        return f"{lanes.trips} lanes across items that each run their own loops"
    return f"{lanes.trips} lanes along the innermost axis"


def describe(body: Body, scheduled: Sequence[Body], symbols: Mapping[Stmt, str]) -> tuple[Kernel, ...]:
    """Statements that only prepare count towards the next kernel, or the last. `@run` holds all but tasks."""
    ends = [n + 1 for n, stmt in enumerate(body) if _is_kernel(stmt)]
    ends[-1:] = [len(body)] if body else []
    kernels, names = list[Kernel](), buffer_names(body)
    for start, end in zip([0, *ends], ends, strict=False):
        code = tuple(stmt for part in scheduled[start:end] for stmt in part)
        tasks = tuple(symbols[stmt] for stmt in statements(code) if stmt in symbols)
        kernels.append(Kernel(f"kernel{len(kernels)}", code, body[start:end], tasks or ("run",), names))
    return tuple(kernels)


def _is_kernel(stmt: Stmt) -> bool:
    """A loop that fills an array from constants and scalars is not, nor a plain one over a few elements."""
    if not stmt.bodies:
        return False
    if not isinstance(stmt, For) or any(loop.kind is not Kind.PARALLEL for loop in loops([stmt])):
        return True
    repeats = any(isinstance(inner, While) for inner in statements(stmt.body))
    reads_arrays = any(buffer.size > 1 for buffer in stmt.reads)
    return repeats or (reads_arrays and traffic(stmt) > _TRIVIAL_BYTES)
