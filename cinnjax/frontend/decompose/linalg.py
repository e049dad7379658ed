"""Factorisations and solves of small matrices, as unrolled whole-array code over any leading batch axes.

Positions are static, and a row chosen by data is picked with selects, so a batch can run across the lanes of
a vector. Selects also stand where a product with zero would do, as that would spread NaN where LAPACK does
not.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def cholesky(a: Array) -> Array:
    """Replaces the lower triangle, as LAPACK does. The result is all NaN unless `a` is positive definite."""
    n = a.shape[-1]
    if a.size == 0:
        return a
    rest, columns = _wide(a), []
    definite = jnp.ones((*a.shape[:-2], 1, 1), bool)
    for j in range(n):
        pivot = _part(rest, (0, 1), (0, 1))
        definite &= ~(pivot <= 0)
        root = lax.sqrt(pivot)
        below = _part(rest, (1, None), (0, 1)) / root
        columns.append(_join([_part(_wide(a), (0, j), (j, j + 1)), root, below], -2))
        rest = _part(rest, (1, None), (1, None)) - below * below.mT
    return jnp.where(definite, _join(columns, -1), np.nan).astype(a.dtype)


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Array:
    """Reads only the given triangle. Conjugation does nothing to the real types that reach us."""
    if b.size == 0:
        return b
    # Every case is forward substitution, after transposing and reversing.
    matrix, rest = _wide(a), _wide(b if left_side else b.mT)
    if transpose_a == left_side:
        matrix, lower = matrix.mT, not lower
    if not lower:
        matrix, rest = jnp.flip(matrix, (-2, -1)), jnp.flip(rest, -2)
    rows = []
    for j in range(a.shape[-1]):
        row = _part(rest, (0, 1), (0, None))
        rows.append(row if unit_diagonal else row / _part(matrix, (j, j + 1), (j, j + 1)))
        rest = _part(rest, (1, None), (0, None)) - _part(matrix, (j + 1, None), (j, j + 1)) * rows[-1]
    x = _join(rows if lower else rows[::-1], -2).astype(b.dtype)
    return x if left_side else x.mT


def lu(a: Array) -> list[Array]:
    """Partial pivoting, with LAPACK's choices: the first of equal pivots, and no scaling by a zero one."""
    *batch, m, n = a.shape
    rest, rows, pivots = _wide(a), [], []
    for j in range(min(m, n)):
        # `rest` is the rows from j on: multipliers to the left of column j, and what is left to factor.
        size = jnp.abs(_part(rest, (0, None), (j, j + 1)))
        best = lax.expand_dims(lax.argmax(size, a.ndim - 2, np.int32), [-1])
        top, rest = _swap_with_first(rest, best)
        pivot, column = _part(top, (0, 1), (j, j + 1)), _part(rest, (0, None), (j, j + 1))
        multipliers = column / jnp.where(pivot == 0, 1, pivot)
        trailing = _part(rest, (0, None), (j + 1, None)) - multipliers * _part(top, (0, 1), (j + 1, None))
        rest = _join([_part(rest, (0, None), (0, j)), multipliers, trailing], -1)
        rows.append(top)
        pivots.append(best.reshape(*batch, 1) + np.int32(j))
    swaps = _join([jnp.zeros((*batch, 0), np.int32), *pivots], -1)
    factors = _join([*rows, rest], -2).astype(a.dtype)
    return [factors, swaps, lu_pivots_to_permutation(swaps, permutation_size=m)]


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    """Follows each final position back through the swaps, which needs no access to other positions."""
    at = lax.broadcasted_iota(np.int32, (*pivots.shape[:-1], permutation_size), pivots.ndim - 1)
    for j in reversed(range(pivots.shape[-1])):
        other = lax.slice_in_dim(pivots, j, j + 1, axis=-1)
        at = jnp.where(at == j, other, jnp.where(at == other, np.int32(j), at))
    return at


def _swap_with_first(x: Array, chosen: Array) -> tuple[Array, Array]:
    """Swaps the first row with the chosen one. Returns the new first row, and the others."""
    first, others = _part(x, (0, 1), (0, None)), _part(x, (1, None), (0, None))
    top = first
    for i in range(1, x.shape[-2]):
        top = jnp.where(chosen == i, _part(x, (i, i + 1), (0, None)), top)
    position = lax.broadcasted_iota(np.int32, others.shape, x.ndim - 2) + np.int32(1)
    return top, jnp.where(position == chosen, first, others)


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, np.float32))


def _part(x: Array, rows: tuple[int, int | None], columns: tuple[int, int | None]) -> Array:
    return x[..., slice(*rows), slice(*columns)]


def _join(parts: list[Array], axis: int) -> Array:
    return lax.concatenate([part for part in parts if part.shape[axis]] or parts[:1], parts[0].ndim + axis)
