"""What the factorisations share. Each is a loop of whole-array steps over any leading batch axes.

No step branches on data, so a batch can run with one matrix in each lane of a vector. Rows, columns and
single elements keep both axes, so that they broadcast against their matrix.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cinnjax.policy.panels import UNROLLED_STEPS

ROW, COLUMN = -2, -1

_State = TypeVar("_State")


@contextlib.contextmanager
def tracing(operands: Iterable[Any]) -> Iterator[None]:
    """Settings to trace this code under, whatever the user's are. A `jax.enable_x64` block may have ended."""
    is_wide = any(aval.dtype.name in ("float64", "complex128", "int64") for aval in operands)
    with jax.enable_x64(is_wide), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def repeat(steps: range, step: Callable[[Any, _State], _State], state: _State) -> _State:
    """An unrolled `step` gets a Python integer."""
    if len(steps) <= UNROLLED_STEPS:
        return functools.reduce(lambda state, j: step(j, state), steps, state)
    start, direction = np.int32(steps.start), np.int32(steps.step)
    result: _State = lax.fori_loop(
        np.int32(0), np.int32(len(steps)), lambda count, state: step(start + direction * count, state), state
    )
    return result


def line(x: Array, j: Any, axis: int) -> Array:
    if isinstance(j, int):
        return lax.slice_in_dim(x, j, j + 1, axis=axis)
    return lax.dynamic_slice_in_dim(x, j, 1, axis, allow_negative_indices=False)


def with_line(x: Array, j: Any, new: Array, axis: int, start: int = 0) -> Array:
    """`x` with `new` in row or column `j`, from `start` on. In a loop, that is done in place."""
    if isinstance(j, int):
        pads = [(start * (d == ROW + COLUMN - axis), 0) for d in range(-x.ndim, 0)]
        return jnp.where(positions(x, axis) == j, jnp.pad(new, pads) if start else new, x)
    corner = (j, np.int32(start)) if axis == ROW else (np.int32(start), j)
    return lax.dynamic_update_slice(
        x, new, [*[np.int32(0)] * (x.ndim - 2), *corner], allow_negative_indices=False
    )


def positions(x: Array, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, x.shape, x.ndim + axis)


def total(x: Array, axis: int) -> Array:
    return x.sum(axis, keepdims=True)


def bordered(x: Array, corner: Array) -> Array:
    """`x` with `corner` in place of its last rows and columns."""
    rows, columns = (x.shape[axis] - corner.shape[axis] for axis in (ROW, COLUMN))
    return jnp.concatenate(
        [x[..., :rows, :], jnp.concatenate([x[..., rows:, :columns], corner], COLUMN)], ROW
    )


def magnitude(x: Array) -> Array:
    """What LAPACK compares pivots by."""
    return jnp.abs(x.real) + jnp.abs(x.imag) if jnp.iscomplexobj(x) else jnp.abs(x)


def power_of_two(size: Array) -> Array:
    """One near `size` whose reciprocal is normal too. To scale by it rounds nothing."""
    info, bits = np.finfo(size.dtype), np.dtype(f"uint{8 * size.dtype.itemsize}")
    exponent = lax.bitcast_convert_type(size, bits) & np.array(np.inf, size.dtype).view(bits)
    return jnp.clip(lax.bitcast_convert_type(exponent, size.dtype), info.tiny, 1 / info.tiny)


def widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x
