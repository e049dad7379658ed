"""Eigenvalues of symmetric matrices, and singular values, by Jacobi's rotations.

Unlike LAPACK's QR iteration, these take the same steps whatever the matrix holds. A sweep rotates each pair
of rows in turn, so that the pair is no longer coupled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cinnjax.frontend.decompose import signs
from cinnjax.frontend.decompose.matrices import (
    COLUMN,
    ROW,
    line,
    positions,
    power_of_two,
    repeat,
    total,
    widened,
    with_line,
)

# Convergence is quadratic, and takes about ten sweeps at most. This only makes sure of an end.
_MOST_SWEEPS = 40

# A pair is rotated from this share of the tolerance on, so that rounding cannot leave it coupled but at rest.
_ROTATED_SHARE = 1 / 4

# A matrix is scaled to this size. Fourth powers still fit float32, and those of far smaller entries do too.
_SIZE = 2.0**16

_State = tuple[Array, Array]


class _Rotation(NamedTuple):
    tangent: Array
    cosine: Array

    def of(self, x: Array, y: Array) -> tuple[Array, Array]:
        return self.cosine * (x - self.tangent * y), self.cosine * (y + self.tangent * x)

    def applied(self, rows: Array, p: Any, q: Any) -> Array:
        x, y = self.of(line(rows, p, ROW), line(rows, q, ROW))
        return with_line(with_line(rows, p, x, ROW), q, y, ROW)


def eigh(a: Array, *, lower: bool, **_: Any) -> list[Array]:
    """Two-sided: rotates rows and columns until the matrix is diagonal. Reads only the given triangle."""
    row, column = positions(a, ROW), positions(a, COLUMN)
    matrix, unit = _scaled(widened(jnp.where(row >= column if lower else row <= column, a, a.mT)))
    tolerance = 2 * float(np.finfo(matrix.dtype).eps)

    def rotate(matrix: Array, p: Any, q: Any) -> tuple[Array, _Rotation]:
        rows = line(matrix, p, ROW), line(matrix, q, ROW)
        first, coupling, second = line(rows[0], p, COLUMN), line(rows[0], q, COLUMN), line(rows[1], q, COLUMN)
        rotation = _rotation(first, second, coupling, tolerance)
        diagonal = first - rotation.tangent * coupling, second + rotation.tangent * coupling
        for j, other, new, value in zip((p, q), (q, p), rotation.of(*rows), diagonal, strict=True):
            new = with_line(with_line(new, j, value, COLUMN), other, jnp.zeros_like(value), COLUMN)
            matrix = with_line(with_line(matrix, j, new, ROW), j, new.mT, COLUMN)
        return matrix, rotation

    matrix, vectors = _converged(rotate, lambda matrix: _has_couplings(matrix, tolerance), matrix)
    values, vectors = _in_order(_diagonal(matrix), vectors)
    vectors = _known(unit, vectors * signs.of_rows(vectors))
    return [vectors.mT.astype(a.dtype), (values / _SIZE * unit)[..., 0].astype(a.dtype)]


def svd(a: Array, *, full_matrices: bool, compute_uv: bool, **_: Any) -> list[Array]:
    """One-sided: rotates the columns of a tall matrix until they are orthogonal.

    Their directions then come from a QR factorisation, which stays orthogonal where some have no length.
    """
    is_tall = a.shape[ROW] >= a.shape[COLUMN]
    columns, unit = _scaled(widened(a.mT if is_tall else a))
    tolerance = (1 + math.sqrt(columns.shape[COLUMN])) * float(np.finfo(columns.dtype).eps)

    def rotate(columns: Array, p: Any, q: Any) -> tuple[Array, _Rotation]:
        x, y = line(columns, p, ROW), line(columns, q, ROW)
        rotation = _rotation(total(x * x, COLUMN), total(y * y, COLUMN), total(x * y, COLUMN), tolerance)
        return rotation.applied(columns, p, q), rotation

    def has_couplings(columns: Array) -> Array:
        return _has_couplings((columns[..., None, :] * columns[..., None, :, :]).sum(-1), tolerance)

    columns, vectors = _converged(rotate, has_couplings, columns)
    keys, columns, short = _in_order(-total(columns * columns, COLUMN), columns, vectors)
    values = (jnp.sqrt(jnp.abs(keys)) / _SIZE * unit)[..., 0].astype(a.dtype)
    if not compute_uv:
        return [values]
    sign = signs.of_rows(short)
    long = signs.orthonormal((columns * sign).mT, full_matrices)
    long, short = (_known(unit, x).astype(a.dtype) for x in (long, short * sign))
    return [values, long, short] if is_tall else [values, short.mT, long.mT]


def _scaled(a: Array) -> tuple[Array, Array]:
    """`a` at `_SIZE`, and the power of two that it was near. That is NaN unless all of `a` is finite."""
    largest = jnp.abs(a).max((ROW, COLUMN), keepdims=True)
    unit = jnp.where(jnp.isfinite(largest), power_of_two(largest), np.nan)
    return a * (1 / unit) * _SIZE, unit


def _known(unit: Array, x: Array) -> Array:
    return jnp.where(jnp.isnan(unit), np.nan, x)


def _converged(
    rotate: Callable[[Array, Any, Any], tuple[Array, _Rotation]], goes_on: Callable[[Array], Array], x: Array
) -> _State:
    """`x` after enough sweeps, and the product of their rotations. Each matrix stops in its own time."""
    *batch, n, _ = x.shape
    identity = jnp.broadcast_to(jnp.eye(n, dtype=x.dtype), (*batch, n, n))
    pairs = np.array(np.triu_indices(n, 1), np.int32)

    def step(k: Any, state: _State) -> _State:
        p, q = pairs[:, k].tolist() if isinstance(k, int) else line(jnp.asarray(pairs), k, COLUMN)[:, 0]
        x, rotation = rotate(state[0], p, q)
        return x, rotation.applied(state[1], p, q)

    def sweep(state: tuple[Array, _State]) -> tuple[Array, _State]:
        left, old = state
        new = repeat(range(pairs.shape[1]), step, old)
        is_active = left > 0
        return (
            jnp.where(is_active, jnp.where(goes_on(new[0]), left - 1, 0), left),
            (jnp.where(is_active, new[0], old[0]), jnp.where(is_active, new[1], old[1])),
        )

    start = jnp.full((*batch, 1, 1), _MOST_SWEEPS, np.int32), (x, identity)
    x, vectors = lax.while_loop(lambda state: (state[0] > 0).any(), sweep, start)[1]
    # The cosine of a small angle rounds to 1, so the vectors have grown a little.
    return x, vectors * (1.5 - 0.5 * total(vectors * vectors, COLUMN))


def _diagonal(a: Array) -> Array:
    """As a column."""
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], -1, 1), 0, None, a.shape[-1] + 1, ROW)


def _are_coupled(first: Array, second: Array, coupling: Array, tolerance: float) -> Array:
    """Relative to the pair's own size, which keeps the small values of a graded matrix accurate."""
    negligible = float(np.finfo(coupling.dtype).eps) ** 4 * _SIZE**2
    return coupling * coupling > tolerance**2 * jnp.abs(first * second) + negligible**2


def _has_couplings(a: Array, tolerance: float) -> Array:
    found = _are_coupled(_diagonal(a), _diagonal(a).mT, a, tolerance)
    return (found & (positions(a, ROW) < positions(a, COLUMN))).any((ROW, COLUMN), keepdims=True)


def _rotation(first: Array, second: Array, coupling: Array, tolerance: float) -> _Rotation:
    """By the smaller of the angles that make this symmetric 2 x 2 matrix diagonal."""
    gap = 0.5 * (second - first)
    tangent = coupling / (gap + jnp.copysign(jnp.sqrt(gap * gap + coupling * coupling), gap))
    tangent = jnp.where(_are_coupled(first, second, coupling, _ROTATED_SHARE * tolerance), tangent, 0)
    return _Rotation(tangent, lax.rsqrt(1 + tangent * tangent))


def _in_order(keys: Array, *matrices: Array) -> list[Array]:
    """A column of keys and the rows of the matrices, by rising key."""
    at = positions(keys, ROW)
    ranks = total(jnp.where(at.mT < at, keys.mT <= keys, keys.mT < keys).astype(np.int32), COLUMN)
    is_source = (ranks.mT == at)[..., None]
    return [jnp.where(is_source, x[..., None, :, :], 0).sum(ROW) for x in (keys, *matrices)]
