"""The work in a factorisation or a solve: in our decompositions, and in LAPACK's call for each matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import jaxprs
from cinnjax.jax_ir.jaxprs import shape
from cinnjax.policy.estimate import Work

PRIMITIVES = frozenset(
    "cholesky eigh geqrf householder_product lu ormqr qr svd triangular_solve tridiagonal_solve".split()
)

# So many small problems fill the lanes of a vector.
_LANES = 8

# jaxlib shares a batch among threads, which makes each call so many times as quick as a lone one.
_BATCH_GAIN = 2

# Jacobi's method takes about so many sweeps, and one more each time that the side doubles.
_SWEEPS = 2


class _Problem(NamedTuple):
    """One matrix. Each of our `steps` waits for the last, and LAPACK calls BLAS for each of its `rows`.

    Of the multiply-adds, LAPACK does those that are `blocked` at the speed of a matrix product.
    """

    steps: float
    elements: float
    blocked: float = 0
    unblocked: float = 0
    rows: float = 0
    jacobi: float = 0
    rotations: float = 0


def work(eqn: JaxprEqn) -> Work:
    dtype, problem = jaxprs.dtype(eqn.invars[0]), _problem(eqn)
    items = math.prod(shape(eqn.invars[-1 if eqn.primitive.name == "tridiagonal_solve" else 0])[:-2])
    return {"kernel": 1} | _in_lanes(problem, items, dtype) | _in_library(problem, items, dtype)


def _in_lanes(problem: _Problem, items: int, dtype: np.dtype[np.generic]) -> Work:
    """Too few matrices for a vector each have its lanes along their rows."""
    words = items * max(1, dtype.itemsize / 4)
    updates = words * (problem.blocked + problem.unblocked + problem.jacobi) * (2 if dtype.kind == "c" else 1)
    if items >= _LANES:
        return {"batched_element": words * problem.elements, "batched_update": updates}
    return {"lone_step": items * problem.steps, "lone_update": updates}


def _in_library(problem: _Problem, items: float, dtype: np.dtype[np.generic]) -> Work:
    items = max(items / _BATCH_GAIN, min(items, 1))
    words = items * max(1, dtype.itemsize / 4) * (2 if dtype.kind == "c" else 1)
    return {
        "library_call": items,
        "library_row": items * problem.rows,
        "library_element": items * problem.elements,
        "library_rotation": items * problem.rotations,
        "library_multiply": words * problem.blocked,
        "library_update": words * problem.unblocked,
    }


def _problem(eqn: JaxprEqn) -> _Problem:
    name = eqn.primitive.name
    if name == "tridiagonal_solve":
        n, columns = shape(eqn.invars[-1])[-2:]
        return _Problem(n, n * (3 + columns), unblocked=6 * n * columns, rotations=n * (1 + columns) / 8)
    (n, m), last = sorted(shape(eqn.invars[0])[-2:]), math.prod(shape(eqn.invars[-1])[-2:])
    match name:
        case "cholesky":
            return _Problem(n, n * n, n**3 / 6, rows=n)
        case "triangular_solve":
            return _Problem(n, (n * n + last) / 2, n * last / 2)
        case "lu":
            return _Problem(3 * n, 4 * m * n, n * n * (m - n / 3) / 2, rows=n)
        case "geqrf":
            return _reflections(n, m, n)
        case "householder_product":
            return _reflections(shape(eqn.invars[1])[-1], m, n)
        case "ormqr":
            return _Problem(n, m * n + last, unblocked=2 * n * last, rows=n)
        case "qr":
            return _together(_reflections(n, m, n), _reflections(n, *shape(eqn.outvars[0])[-2:]))
    pairs = n * (n - 1) / 2 * (_SWEEPS + math.log2(n))
    if name == "eigh":
        return _Problem(pairs, 3 * n * n, rows=n, jacobi=8 * n * pairs, rotations=n * n, unblocked=2 * n**3)
    rotated = _Problem(pairs, m * n, jacobi=(6 * m + 4 * n) * pairs, rotations=n * n)
    if not eqn.params["compute_uv"]:
        return _together(rotated._replace(rotations=n * n / 3), _reflections(n, m, n))
    columns = m if eqn.params["full_matrices"] else n
    return _together(rotated, _reflections(n, m, n), _reflections(n, m, columns))


def _reflections(count: int, rows: int, columns: int) -> _Problem:
    multiplies = 2 * count * (rows * columns - count * (rows + columns) / 2 + count**2 / 3)
    return _Problem(count, 2 * rows * columns, unblocked=multiplies, rows=count)


def _together(*parts: _Problem) -> _Problem:
    return _Problem(*map(sum, zip(*parts, strict=True)))
