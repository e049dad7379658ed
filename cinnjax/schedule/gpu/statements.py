"""The statements that only a GPU thread runs, and how they are printed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr
from cinnjax.ir.loops import Body, Stmt
from cinnjax.ir.printer import Printer
from cinnjax.ir.rewrite import Rewrite

WARP = 32

# The widest load or store. XLA aligns every array to at least this.
VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """Waits for the `width` threads of the team. It counts as writing `buffers`, so no load passes it."""

    width: int
    buffers: tuple[Buffer, ...] = ()

    @property
    def targets(self) -> tuple[Expr, ...]:
        return tuple(buffer[0] for buffer in self.buffers)


@dataclass(frozen=True, eq=False)
class Shuffle(Stmt):
    """Stores `value` as another of the `width` neighbouring threads has it. They must all take part.

    That is `lane ^ distance` ("bfly"), `lane - distance` or else this one ("up"), or `distance` ("idx").
    """

    target: Expr
    value: Expr
    mode: Literal["bfly", "up", "idx"]
    distance: int
    width: int

    @property
    def targets(self) -> tuple[Expr, ...]:
        return (self.target,)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.target.args[0], self.value)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return replace(self, target=expr(self.target), value=expr(self.value))


@dataclass(frozen=True, eq=False)
class Stores(Stmt):
    """Stores to different elements of a buffer, once all the values are known. Neighbours go as a vector."""

    places: tuple[Expr, ...]
    values: tuple[Expr, ...]

    @property
    def targets(self) -> tuple[Expr, ...]:
        return self.places

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*[place.args[0] for place in self.places], *self.values)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return Stores(tuple(map(expr, self.places)), tuple(map(expr, self.values)))


def show(body: Iterable[Stmt]) -> str:
    return "\n".join(_ThreadPrinter().lines(body, ""))


class _ThreadPrinter(Printer):
    def header(self, stmt: Stmt, operands: list[str]) -> str:
        match stmt:
            case Barrier(width):
                return f"barrier({width} threads)"
            case Shuffle(target, _, mode, distance, width):
                name = self.name(target.attr, target.attr.name)
                return f"{name}[{operands[0]}] = shuffle_{mode}({operands[1]}, {distance}, {width} threads)"
            case Stores(places):
                name, count = self.name(places[0].attr, places[0].attr.name), len(places)
                return f"{name}[{', '.join(operands[:count])}] = {', '.join(operands[count:])}"
        return super().header(stmt, operands)
