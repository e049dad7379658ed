"""Gaussian elimination with partial pivoting, of dense and of tridiagonal matrices."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cinnjax.frontend.decompose.matrices import (
    COLUMN,
    ROW,
    bordered,
    line,
    magnitude,
    positions,
    repeat,
    widened,
    with_line,
)
from cinnjax.policy.panels import SELECTED_ROWS, panels

_Arrays = tuple[Array, ...]


def lu(a: Array) -> list[Array]:
    """With LAPACK's choices: the first of equal pivots, and no scaling by a zero one."""
    factors, swaps = _eliminated(widened(a), [len(panel) for panel in panels(*sorted(a.shape[-2:]))])
    return [factors.astype(a.dtype), swaps, lu_pivots_to_permutation(swaps, permutation_size=a.shape[ROW])]


def _eliminated(a: Array, widths: list[int]) -> tuple[Array, Array]:
    """Takes one panel's steps, and then factors what they leave."""
    width, row, column = sum(widths[:1]), positions(a[..., :1], ROW), positions(a[..., :1, :], COLUMN)
    steps = lax.broadcasted_iota(np.int32, (*a.shape[:-2], width), a.ndim - 2)

    def step(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, swaps = state
        size = jnp.where(row < j, -1, magnitude(line(a, j, COLUMN)))
        best = lax.argmax(size, a.ndim - 2, np.int32)
        top = _rows(a, best)
        a = with_line(_with_row(a, best, line(a, j, ROW)), j, top, ROW)
        pivot, old = line(top, j, COLUMN), line(a, j, COLUMN)
        multipliers = jnp.where(row > j, old / jnp.where(pivot == 0, 1, pivot), 0)
        a = with_line(a, j, jnp.where(row > j, multipliers, old), COLUMN)
        change = multipliers * jnp.where(column > j, top, 0)
        a = jnp.where((row > j) & (column > j), a - change, a) if isinstance(j, int) else a - change
        return a, jnp.where(steps == j, best, swaps)

    a, swaps = repeat(range(width), step, (a, steps))
    if len(widths) <= 1:
        return a, swaps
    corner, later = _eliminated(a[..., width:, width:], widths[1:])
    order = lu_pivots_to_permutation(later, permutation_size=a.shape[ROW] - width)
    below = jnp.concatenate([_rows(a[..., width:, :width], order), corner], COLUMN)
    return bordered(a, below), jnp.concatenate([swaps, later + width], -1)


def _rows(x: Array, chosen: Array) -> Array:
    """Each matrix's own choice of rows."""
    if x.shape[ROW] > SELECTED_ROWS:
        return jnp.take_along_axis(x, chosen[..., None].astype(np.uint32), ROW, mode="promise_in_bounds")
    found = line(x, 0, ROW)
    for i in range(1, x.shape[ROW]):
        found = jnp.where(chosen[..., None] == i, line(x, i, ROW), found)
    return found


def _with_row(x: Array, chosen: Array, new: Array) -> Array:
    """`x` with `new` in each matrix's own choice of a row."""
    if x.shape[ROW] <= SELECTED_ROWS:
        return jnp.where(positions(x, ROW) == chosen[..., None], new, x)
    batch = tuple(range(x.ndim - 2))
    numbers = lax.ScatterDimensionNumbers((len(batch),), (len(batch),), (len(batch),), batch, batch)
    return lax.scatter(x, chosen, new[..., 0, :], numbers, unique_indices=True, mode="clip")


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    """Follows each final position back through the swaps, which needs no access to other positions."""

    def step(j: Any, at: Array) -> Array:
        other = line(pivots, j, -1)
        return jnp.where(at == j, other, jnp.where(at == other, j, at))

    final = lax.broadcasted_iota(np.int32, (*pivots.shape[:-1], permutation_size), pivots.ndim - 1)
    return repeat(range(pivots.shape[-1])[::-1], step, final)


def tridiagonal_solve(below: Array, diagonal: Array, above: Array, b: Array, **params: Any) -> Array:
    """As LAPACK's `gtsv`: all NaN if a pivot is zero. A swap gives the upper factor a third diagonal.

    Both sweeps run one row late, from a first row of the identity, so that neither has a special end.
    """
    if not b.size:
        return b
    at = positions(diagonal, -1)
    bands = jnp.where(at > 0, below, 0), diagonal, jnp.where(at < b.shape[ROW] - 1, above, 0)
    rows = tuple(jnp.moveaxis(widened(x), ROW, 0) for x in (*[band[..., None] for band in bands], b))
    zero = jnp.zeros_like(rows[0][0])

    def eliminate(state: _Arrays, new: _Arrays) -> tuple[_Arrays, _Arrays]:
        *old, is_singular = state
        old.insert(2, zero)
        swaps = magnitude(old[0]) < magnitude(new[0])
        top = tuple(jnp.where(swaps, y, x) for x, y in zip(old, new, strict=True))
        other = tuple(jnp.where(swaps, x, y) for x, y in zip(old, new, strict=True))
        rest = [x - other[0] / top[0] * y for x, y in zip(other[1:], top[1:], strict=True)]
        return (*rest, is_singular | (top[0] == 0)), top

    def substitute(state: tuple[Array, Array], row: _Arrays) -> tuple[tuple[Array, Array], Array]:
        (x, after), (pivot, second, third, given) = state, row
        return ((given - third * after - second * x) / pivot, x), x

    start: _Arrays = zero + 1, zero, jnp.zeros_like(rows[3][0]), zero != 0
    (pivot, _, given, is_singular), upper = lax.scan(eliminate, start, rows)
    last = jnp.where(is_singular | (pivot == 0), np.nan, given) / pivot
    x = lax.scan(substitute, (last, jnp.zeros_like(last)), upper, reverse=True)[1]
    return jnp.moveaxis(x, 0, ROW).astype(b.dtype)
