"""C functions that a CPU kernel calls by name: what each takes, and what a call costs."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from cinnjax.ir.dtypes import DType
from cinnjax.ir.index import Shape


class Intent(enum.Flag):
    """As in Fortran. A workspace is an `OUT` that nothing reads."""

    IN = enum.auto()
    OUT = enum.auto()
    INOUT = IN | OUT


@dataclass(frozen=True, slots=True)
class Array:
    """A pointer to contiguous elements, which no other argument overlaps unless both are only read."""

    intent: Intent
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Address:
    """A pointer to another function."""

    symbol: str


@dataclass(frozen=True, slots=True)
class Pool:
    """The run's threads, or null where they are busy."""


Argument = Array | Address | Pool | int | bytes | None
"""An `int` has 64 bits, `bytes` are a pointer to that constant, and None is null."""


@dataclass(frozen=True, slots=True)
class Routine:
    """A function that touches nothing but its arrays, and that any thread may call. Its result is ignored.

    It takes as long as so many `instructions`. One that `is_threaded` shares out its own work. Any other
    may need a `bracket`: functions that confine its library to the calling thread, and release it again.
    """

    symbol: str
    arguments: tuple[Argument, ...]
    instructions: float
    is_threaded: bool = False
    bracket: tuple[str, str] | None = None

    @property
    def arrays(self) -> list[Array]:
        return [argument for argument in self.arguments if isinstance(argument, Array)]

    @property
    def symbols(self) -> list[str]:
        return [
            self.symbol,
            *(self.bracket or ()),
            *(x.symbol for x in self.arguments if isinstance(x, Address)),
        ]
