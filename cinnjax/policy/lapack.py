"""What a schedule needs to know of a call to LAPACK or BLAS.

A call's *sides* are the rows and columns of its matrix, and about how many multiply-adds each element gets.
"""

from __future__ import annotations

import math

from cinnjax.ir.index import Shape

BLOCK = 64
"""Workspaces have room for blocks of so many columns. With less, a routine falls back to smaller blocks."""

# In instructions: a call, an element, and a multiply-add of float32.
_CALL, _ELEMENT, _MULTIPLY = 1000, 10, 0.25

# OpenBLAS's threads spin for some 30 ms after a call, in the way of ours. So it gets them only for a call of
# so many multiply-adds, on fewer than so many matrices.
_LONG_CALL, _FEW_ITEMS = 1 << 30, 8

# Each piece of a solve's right-hand sides reads the whole triangle again, so it has about so many columns. It
# must also have so many multiply-adds, to repay a thread.
_PIECE_COLUMNS, _PIECE_MULTIPLIES = 64, 1 << 18


def instructions(sides: Shape, words: int) -> float:
    """A multiply-add costs as much as so many `words` of float32."""
    return _CALL + _ELEMENT * sides[0] * sides[1] + _MULTIPLY * words * math.prod(sides)


def is_threaded(multiplies: float, items: int) -> bool:
    return multiplies >= _LONG_CALL and items < _FEW_ITEMS


def solve_pieces(side: int, columns: int, items: int) -> int:
    """Into how many calls a few triangular solves are cut, for our threads. It must not depend on those."""
    most = min(columns // _PIECE_COLUMNS, side * side * columns // 2 // _PIECE_MULTIPLIES)
    return 1 << max(most, 1).bit_length() - 1 if items < _FEW_ITEMS else 1
