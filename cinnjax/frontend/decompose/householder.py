"""QR by Householder reflections, in LAPACK's packed form and with its signs. JAX builds `qr` from these.

The steps work on the transpose, so that a reflector is a row, and a tall matrix has long rows for the lanes.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from cinnjax.frontend.decompose.matrices import (
    COLUMN,
    ROW,
    bordered,
    line,
    positions,
    power_of_two,
    repeat,
    total,
    widened,
    with_line,
)
from cinnjax.policy.panels import panels


def geqrf(a: Array) -> list[Array]:
    packed, scales = _triangulated(widened(a).mT, [len(panel) for panel in panels(*sorted(a.shape[-2:]))])
    return [packed.mT.astype(a.dtype), scales[..., 0].astype(a.dtype)]


def _triangulated(columns: Array, widths: list[int]) -> tuple[Array, Array]:
    """Takes one panel's steps, and then factors what they leave."""
    width = sum(widths[:1])

    def step(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, scales = state
        packed, scale = _reflector(line(columns, j, ROW), j)
        is_later = positions(columns[..., :1], ROW) > j
        columns = with_line(columns, j, packed, ROW)
        reflected = _reflected(columns, _unpacked(packed, j), jnp.where(is_later, scale, 0))
        columns = jnp.where(is_later, reflected, columns) if isinstance(j, int) else reflected
        return columns, with_line(scales, j, scale, ROW)

    columns, scales = repeat(range(width), step, (columns, jnp.zeros_like(columns[..., :width, :1])))
    if len(widths) <= 1:
        return columns, scales
    corner, later = _triangulated(columns[..., width:, width:], widths[1:])
    return bordered(columns, corner), jnp.concatenate([scales, later], ROW)


def _reflector(x: Array, j: Any) -> tuple[Array, Array]:
    """What LAPACK's `larfg` makes of `x` from element `j` on. Its squares are scaled into range first."""
    at, head = positions(x, COLUMN), line(x, j, COLUMN)
    tail = jnp.where(at > j, jnp.abs(x), 0).max(COLUMN, keepdims=True)
    unit = power_of_two(jnp.maximum(tail, jnp.abs(head)))
    scaled, first = x * (1 / unit), head * (1 / unit)
    length = jnp.copysign(jnp.sqrt(total(jnp.where(at >= j, scaled * scaled, 0), COLUMN)), first)
    is_done = tail == 0
    vector = scaled * jnp.where(is_done, 0, 1 / (first + length))
    packed = jnp.where(at > j, vector, jnp.where(at == j, jnp.where(is_done, head, -length * unit), x))
    return packed, jnp.where(is_done, 0, (first + length) / length)


def _unpacked(packed: Array, j: Any) -> Array:
    at = positions(packed, COLUMN)
    return jnp.where(at > j, packed, (at == j).astype(packed.dtype))


def _reflected(rows: Array, vector: Array, scale: Array) -> Array:
    return rows - scale * total(rows * vector, COLUMN) * vector


def _reflect(packed: Array, scales: Array, j: Any, rows: Array) -> Array:
    """Applies reflector `j` to each of `rows`."""
    return _reflected(rows, _unpacked(line(packed.mT, j, ROW), j), line(scales[..., None], j, ROW))


def householder_product(a: Array, taus: Array) -> Array:
    """The last reflectors go first, as they touch only a corner of the identity."""
    packed, scales = widened(a), widened(taus)
    identity = (positions(a.mT, ROW) == positions(a.mT, COLUMN)).astype(packed.dtype)
    columns = identity[..., :0, :0]
    for panel in reversed(panels(taus.shape[-1], a.shape[ROW])):
        corner = ..., slice(panel.start, None), slice(panel.start, None)
        step = functools.partial(_reflect, packed[corner], scales[..., panel.start :])
        columns = repeat(range(len(panel))[::-1], step, bordered(identity[corner], columns))
    return bordered(identity, columns).mT.astype(a.dtype)


def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    steps = range(taus.shape[-1])[:: 1 if left == transpose else -1]
    step = functools.partial(_reflect, widened(a), widened(taus))
    rows = repeat(steps, step, widened(c.mT if left else c))
    return (rows.mT if left else rows).astype(c.dtype)
