"""The work in a matrix product or a convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from cinnjax.ir.dots import BFLOATS, BYTES, HALVES
from cinnjax.jax_ir import jaxprs
from cinnjax.jax_ir.jaxprs import elements, shape
from cinnjax.policy import contractions
from cinnjax.policy.estimate import Work
from cinnjax.target import Cpu

# A side of up to so many elements does not fill the lanes of a vector. The rates are for vectors of so many.
_LANES = 8

# How many times as fast as float32's the multiply-adds are: with each dot instruction, with none on integers,
# and with the matrix unit that some processors have and only XLA uses.
_DOT_SPEEDS = {
    "bfloat16": {BFLOATS: 2},
    "int8": {BYTES: 4, HALVES: 1},
    "uint8": {HALVES: 1},
    "int16": {HALVES: 1},
}
_INTEGER_SPEED, _MATRIX_UNIT_SPEED = 0.3, 16
_MATRIX_UNITS = {"bfloat16": "amx-bf16", "int8": "amx-int8"}


def work(eqn: JaxprEqn, cpu: Cpu | None) -> Work:
    """Only a `cpu` has register tiles."""
    return _product(eqn, cpu) if eqn.primitive.name == "dot_general" else _convolution(eqn, cpu)


def _product(eqn: JaxprEqn, cpu: Cpu | None) -> Work:
    contracted, batch = eqn.params["dimension_numbers"]
    extents = [shape(operand) for operand in eqn.invars]
    free = [[d for d in range(len(extents[n])) if d not in (*contracted[n], *batch[n])] for n in (0, 1)]
    m, n = (math.prod(extents[side][d] for d in free[side]) for side in (0, 1))
    k = math.prod(extents[0][d] for d in contracted[0])
    needs_turning = [len(extents[side]) - 1 not in free[side] for side in (0, 1)]
    return _matrices(eqn, math.prod(extents[0][d] for d in batch[0]), (m, k, n), needs_turning, cpu)


def _convolution(eqn: JaxprEqn, cpu: Cpu | None) -> Work:
    """A product of patches by filters, for each group."""
    filters, channels, *window = (shape(eqn.invars[1])[d] for d in eqn.params["dimension_numbers"].rhs_spec)
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    sides = elements(eqn.outvars[0]) // max(filters, 1), channels * math.prod(window), filters // groups
    # XLA makes a plain product of a window of one tap.
    taps = {"grouped_tap" if groups > 1 else "tap": groups * sides[0] * sides[1] * (math.prod(window) > 1)}
    return _matrices(eqn, groups, sides, [False, False], cpu) | taps


def _matrices(
    eqn: JaxprEqn, items: int, sides: tuple[int, int, int], needs_turning: Sequence[bool], cpu: Cpu | None
) -> Work:
    (m, k, n), arrays = sides, (*eqn.invars, *eqn.outvars)
    # In multiply-adds of float32. A complex one is four real ones.
    words = max(1, *[jaxprs.dtype(atom).itemsize // 4 for atom in arrays])
    scale = items * words * (2 if jaxprs.is_complex(eqn.outvars[0]) else 1)
    found: Work = {"kernel": 1, "matrix": items, "matrix_word": words * sum(map(elements, arrays))}
    given, result = (jaxprs.dtype(atom) for atom in (eqn.invars[0], eqn.outvars[0]))
    if result.kind in "iu" and result != "int32":  # XLA has only a plain loop for these.
        found["integer_multiply"] = scale * m * k * n
    elif result == "int32" and given in ("uint8", "int16"):  # It widens these first.
        found["widened_multiply"] = scale * m * k * n
    if cpu is None or not contractions.is_tiled(m, k, n):
        return found | {"thin_multiply" if min(sides) <= _LANES else "untiled_multiply": scale * m * k * n}

    dtype, count = jnp.result_type(*map(jaxprs.dtype, eqn.invars)), scale * m * k * n
    turned, idle = contractions.overheads(sides, needs_turning, cpu.cache_bytes // words)
    found |= {"tiled_multiply": count / _speed(dtype, k, cpu), "turned_word": scale * turned}
    found |= {"idle_multiply": scale * idle / _speed(dtype, k, cpu)}
    has_unit = dtype.name in _MATRIX_UNITS and cpu.has(_MATRIX_UNITS[dtype.name])
    return found | {"routine_multiply": count / max(_speed(dtype, 0, cpu), has_unit * _MATRIX_UNIT_SPEED)}


def _speed(dtype: Any, contracted: int, cpu: Cpu) -> float:
    lanes, dots = cpu.vector_bits // 32, _DOT_SPEEDS.get(dtype.name, {})
    usable = (
        dot for dot in dots if contracted % dot.items == 0 and contractions.has_instruction(dot, lanes, cpu)
    )
    return (
        max(map(dots.__getitem__, usable), default=_INTEGER_SPEED if dtype.kind in "iub" else 1)
        * lanes
        / _LANES
    )
