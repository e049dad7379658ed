"""Calls of C functions, one for each item of a batch."""

from __future__ import annotations

import math

from cinnjax.importer.builder import Builder, Tensor
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.graph import Extern
from cinnjax.ir.index import Shape
from cinnjax.ir.routines import Intent, Routine


def extern(b: Builder, routine: Routine, batch: Shape, *operands: Tensor) -> list[Tensor]:
    """What the routine leaves in each array that it writes. The `operands` are those that it reads."""
    written = [array for array in routine.arrays if Intent.OUT in array.intent]
    results = tuple(Buffer(array.dtype, math.prod(batch) * array.size) for array in written)
    given = tuple(x.buffer for x in operands)
    b.record(node := Extern(results, b.home([], given), routine, batch, given))
    return [Tensor(x, (*batch, *array.shape), node) for x, array in zip(results, written, strict=True)]
