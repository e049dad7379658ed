"""Cholesky factors and triangular solves. Each step makes one row from those before it.

The rows to come are still zero, so a step may sum over them too, and reads no more than its panel can reach.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cinnjax.frontend.decompose.matrices import (
    COLUMN,
    ROW,
    line,
    positions,
    repeat,
    total,
    widened,
    with_line,
)
from cinnjax.policy.panels import panels


def cholesky(a: Array) -> Array:
    """Replaces the lower triangle, as LAPACK does. The result is all NaN unless `a` is positive definite."""
    columns = widened(a).mT

    def step(panel: range, j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, is_definite = state
        products = done[..., : panel[-1], panel.start :] * line(done, j, COLUMN)[..., : panel[-1], :].conj()
        new = line(columns, j, ROW)[..., panel.start :] - total(products, ROW)
        pivot = line(new, j - panel.start, COLUMN).real
        root = lax.sqrt(pivot).astype(new.dtype)
        new = jnp.where(
            positions(new, COLUMN) == j - panel.start, root, new * (1 / root.real).astype(new.dtype)
        )
        return with_line(done, j, new, ROW, panel.start), is_definite & (pivot > 0)

    state = jnp.zeros_like(columns), jnp.ones((*a.shape[:-2], 1, 1), bool)
    for panel in panels(*a.shape[-2:]):
        state = repeat(panel, functools.partial(step, panel), state)
    factor = jnp.where(positions(a, ROW) >= positions(a, COLUMN), state[0].mT.astype(a.dtype), a)
    return jnp.where(state[1], factor, complex(np.nan, np.nan) if jnp.iscomplexobj(a) else np.nan)


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Reads only the given triangle."""
    matrix, given = widened(a.conj() if conjugate_a else a), widened(b if left_side else b.mT)
    if transpose_a == left_side:
        matrix, lower = matrix.mT, not lower
    n = a.shape[-1]

    def step(reach: slice, j: Any, x: Array) -> Array:
        factors = line(matrix, j, ROW).mT
        is_solved = positions(factors, ROW) < j if lower else positions(factors, ROW) > j
        new = line(given, j, ROW) - total(
            jnp.where(is_solved, factors, 0)[..., reach, :] * x[..., reach, :], ROW
        )
        return with_line(x, j, new if unit_diagonal else new / line(factors, j, ROW), ROW)

    x, order = jnp.zeros_like(given), range(n) if lower else range(n)[::-1]
    for panel in panels(n, b.shape[COLUMN if left_side else ROW]):
        reach = slice(panel[-1]) if lower else slice(n - panel[-1], n)
        x = repeat(order[panel.start : panel.stop], functools.partial(step, reach), x)
    return (x if left_side else x.mT).astype(b.dtype)
