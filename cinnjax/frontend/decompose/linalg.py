"""Factorisations and solves of small matrices, as a loop of whole-array steps over any leading batch axes.

A row chosen by data is picked with selects, so a batch can run across the lanes of a vector. Selects also
stand where a product with zero would do, as that would spread NaN where LAPACK does not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# So few steps are written out, which lets their masks fold away.
_FEW_STEPS = 4

_State = TypeVar("_State")


def cholesky(a: Array) -> Array:
    """Replaces the lower triangle, as LAPACK does. The result is all NaN unless `a` is positive definite."""
    row, column = _positions(a)

    def step(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, definite = state
        pivot = _line(_line(a, j, -1), j, -2)
        root = lax.sqrt(pivot)
        done = jnp.where(row[..., :1] == j, root, _line(a, j, -1) / root)
        changed = jnp.where(column == j, done, a - done * done.mT)
        return jnp.where((column >= j) & (row >= column), changed, a), definite & (pivot > 0)

    factor, definite = _repeat(a.shape[-1], step, (_wide(a), jnp.ones((*a.shape[:-2], 1, 1), bool)))
    return jnp.where(definite, factor, np.nan).astype(a.dtype)


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Array:
    """Reads only the given triangle. Conjugation does nothing to the real types that reach us."""
    matrix, x = _wide(a), _wide(b if left_side else b.mT)
    if transpose_a == left_side:
        matrix, lower = matrix.mT, not lower
    row, n = _positions(x)[0], a.shape[-1]

    def step(count: Any, x: Array) -> Array:
        j = count if lower else n - 1 - count
        factors = _line(matrix, j, -1)
        solved = _line(x, j, -2) if unit_diagonal else _line(x, j, -2) / _line(factors, j, -2)
        return jnp.where(row > j if lower else row < j, x - factors * solved, jnp.where(row == j, solved, x))

    x = _repeat(n, step, x).astype(b.dtype)
    return x if left_side else x.mT


def lu(a: Array) -> list[Array]:
    """Partial pivoting, with LAPACK's choices: the first of equal pivots, and no scaling by a zero one."""
    *batch, m, n = a.shape
    row, column = _positions(a)
    steps = lax.broadcasted_iota(np.int32, (*batch, min(m, n)), len(batch))

    def step(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, swaps = state
        size = jnp.where(row[..., :1] < j, -1, jnp.abs(_line(a, j, -1)))
        best = lax.argmax(size, a.ndim - 2, np.int32)
        is_best = row == best[..., None]
        top, displaced = _chosen_row(a, is_best), _line(a, j, -2)
        pivot, swapped = _line(top, j, -1), jnp.where(is_best, displaced, a)
        below = jnp.where(is_best[..., :1], _line(displaced, j, -1), _line(a, j, -1))
        multipliers = below / jnp.where(pivot == 0, 1, pivot)
        finished = jnp.where(column == j, multipliers, swapped)
        rest = jnp.where(column > j, swapped - multipliers * top, finished)
        return jnp.where(row > j, rest, jnp.where(row == j, top, a)), jnp.where(steps == j, best, swaps)

    factors, swaps = _repeat(min(m, n), step, (_wide(a), steps))
    return [factors.astype(a.dtype), swaps, lu_pivots_to_permutation(swaps, permutation_size=m)]


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    """Follows each final position back through the swaps, which needs no access to other positions."""

    def step(count: Any, at: Array) -> Array:
        j = pivots.shape[-1] - 1 - count
        other = _line(pivots, j, -1)
        return jnp.where(at == j, other, jnp.where(at == other, j, at))

    positions = lax.broadcasted_iota(np.int32, (*pivots.shape[:-1], permutation_size), pivots.ndim - 1)
    return _repeat(pivots.shape[-1], step, positions)


def _repeat(count: int, step: Callable[[Any, _State], _State], state: _State) -> _State:
    if count <= _FEW_STEPS:
        return functools.reduce(lambda state, j: step(j, state), range(count), state)
    result: _State = lax.fori_loop(np.int32(0), np.int32(count), step, state)
    return result


def _line(x: Array, j: Any, axis: int) -> Array:
    if isinstance(j, int):
        return lax.slice_in_dim(x, j, j + 1, axis=axis)
    return lax.dynamic_slice_in_dim(x, j, 1, axis, allow_negative_indices=False)


def _positions(x: Array) -> tuple[Array, Array]:
    row = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 2)
    return row, lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)


def _chosen_row(x: Array, is_chosen: Array) -> Array:
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.where(is_chosen, bits, 0).max(-2, keepdims=True), x.dtype)


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, np.float32))
