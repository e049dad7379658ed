"""Describes a compiled group's kernels, for people to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cinnjax.ir.loops import Body, For, Kind, Stmt, While, statements
from cinnjax.ir.printer import show
from cinnjax.schedule.cost import traffic


@dataclass(frozen=True, slots=True)
class Kernel:
    """One outermost loop nest. `symbols` are the LLVM functions that hold it."""

    name: str
    body: Body
    unscheduled: Body
    symbols: tuple[str, ...]

    @property
    def loops(self) -> str:
        return show(self.body)

    @property
    def bytes_moved(self) -> int:
        return sum(map(traffic, self.unscheduled))

    @property
    def schedule(self) -> str:
        loops = [stmt for stmt in statements(self.body) if isinstance(stmt, For)]
        chunks = [loop.trips for loop in loops if loop.kind is Kind.CHUNKS]
        lanes = max(
            (loop for loop in loops if loop.kind is Kind.LANES), key=lambda loop: loop.trips, default=None
        )
        notes = [f"{max(chunks)} chunks in parallel" if chunks else "one thread"]
        if lanes:
            inner = [
                s
                for s in statements(lanes.body)
                if isinstance(s, While) or (isinstance(s, For) and s.axis.attr != "tile")
            ]
            notes.append(
                f"{lanes.trips} lanes "
                + ("across items that each run their own loops" if inner else "along the innermost axis")
            )
        else:
            notes.append("scalar")
        if any(loop.kind is Kind.TRANSPOSE for loop in loops):
            notes.append("transposed through tiles")
        return ", ".join(notes)


def describe(body: Body, scheduled: Sequence[Body], symbols: Mapping[Stmt, str]) -> tuple[Kernel, ...]:
    """Statements with no loop count towards the next kernel, or the last. `@run` holds what no task does."""
    ends = [n + 1 for n, stmt in enumerate(body) if stmt.bodies and stmt.reads]
    ends[-1:] = [len(body)] if body else []
    kernels = []
    for start, end in zip([0, *ends], ends, strict=False):
        code = tuple(stmt for part in scheduled[start:end] for stmt in part)
        own = tuple(symbols[stmt] for stmt in statements(code) if stmt in symbols)
        kernels.append(Kernel(f"kernel{len(kernels)}", code, body[start:end], own or ("run",)))
    return tuple(kernels)
