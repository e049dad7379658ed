"""The work in a factorisation or a solve: in our decompositions, or in a call of LAPACK for each matrix.

A CPU kernel takes the cheaper of the two. XLA always calls a LAPACK, which need not be SciPy's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import catalogue, compat
from cinnjax.jax_ir.compat import Aval
from cinnjax.policy import lapack
from cinnjax.policy.estimate import Work
from cinnjax.policy.offload.rates import RATES
from cinnjax.target import Cpu

PRIMITIVES = frozenset(
    "cholesky eigh geqrf householder_product lu ormqr qr svd triangular_solve tridiagonal_solve".split()
)

# So many small problems fill the lanes of a vector.
_LANES = 8

# jaxlib shares a batch among threads, which makes each call so many times as quick as a lone one.
_BATCH_GAIN = 2

# OpenBLAS takes a lock in each of the many small calls of an iterative method, so those share less well.
_ITERATIVE_GAIN = 1.4

# Its small calls take so many times as long on complex numbers.
_COMPLEX_ROW = 2.5

# Each of OpenBLAS's own threads needs so many multiply-adds, and the gain is this power of their number.
_THREAD_MULTIPLIES, _SCALING = 1 << 23, 0.6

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


class Use(NamedTuple):
    """One of the `PRIMITIVES` on operands of some types."""

    name: str
    operands: Sequence[Aval]
    results: Sequence[Aval]
    params: Mapping[str, Any]

    @property
    def dtype(self) -> Any:
        return self.operands[0].dtype

    @property
    def items(self) -> int:
        return math.prod(self.operands[-1 if self.name == "tridiagonal_solve" else 0].shape[:-2])


def work(eqn: JaxprEqn, cpu: Cpu | None) -> Work:
    operands, results = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
    use = Use(eqn.primitive.name, operands, results, eqn.params)
    problem, threads = _problem(use), cpu.threads if cpu else 1
    ours = (
        _in_kernel(use, threads) if cpu and calls_library(use) else _in_lanes(problem, use.items, use.dtype)
    )
    theirs = problem
    if use.items < _LANES and not compat.has_own_lapack():  # XLA calls the very routine that we would
        rows, elements = (RATES[f"lapack_{x}"][0] / RATES[f"library_{x}"][1] for x in ("row", "element"))
        theirs = problem._replace(rows=rows * problem.rows, elements=elements * problem.elements)
        theirs = _in_pieces(theirs, use) if use.name == "triangular_solve" else _in_openblas(theirs, threads)
    return {"kernel": 1} | ours | _in_library(theirs, use.items, use.dtype)


def calls_library(use: Use) -> bool:
    """Whether a CPU kernel is to call LAPACK."""
    if not can_call_library(use):
        return False
    if use.dtype.kind == "c" and use.name in catalogue.COMPLEX_IN_LAPACK:
        return True
    ways = _in_kernel(use), _in_lanes(_problem(use), use.items, use.dtype)
    library, lanes = (sum(count * RATES[unit][0] for unit, count in way.items()) for way in ways)
    return library < lanes


def can_call_library(use: Use) -> bool:
    has_type = use.dtype.name in ("float32", "float64", "complex64", "complex128")
    return use.name in catalogue.CALLED_IN_KERNELS and has_type and all(x.size for x in use.operands)


def _in_kernel(use: Use, threads: int = 1) -> Work:
    gain = _ITERATIVE_GAIN if use.name in ("eigh", "svd") else _BATCH_GAIN
    problem, (n, m) = _problem(use), sorted(use.operands[0].shape[-2:])
    if use.name == "svd" and use.params["compute_uv"] and use.params["full_matrices"] and n < m:
        problem = _together(problem, _reflections(n, m, n), _reflections(n, m, m))  # for the convention
    if use.name == "triangular_solve":
        problem = _in_pieces(problem, use)
    elif lapack.is_threaded(problem.blocked + problem.unblocked, use.items):
        problem = _in_openblas(problem, threads)
    if use.dtype.kind == "c":
        problem = problem._replace(rows=_COMPLEX_ROW * problem.rows)
    found = _in_library(problem, use.items, use.dtype, gain)
    return {unit.replace("library", "lapack"): count for unit, count in found.items()}


def _in_pieces(problem: _Problem, use: Use) -> _Problem:
    """The multiply-adds that are left for one thread, where several share a solve's right-hand sides."""
    side = use.operands[0].shape[-1]
    pieces = lapack.solve_pieces(side, math.prod(use.operands[1].shape[-2:]) // max(side, 1), use.items)
    return problem._replace(blocked=problem.blocked / min(pieces, _BATCH_GAIN if use.items == 1 else 1))


def _in_openblas(problem: _Problem, threads: int) -> _Problem:
    """The same where OpenBLAS shares a factorisation among its own threads."""
    used = min(threads, (problem.blocked + problem.unblocked) / _THREAD_MULTIPLIES)
    gain = max(1, used) ** _SCALING
    return problem._replace(blocked=problem.blocked / gain, unblocked=problem.unblocked / gain)


def _in_lanes(problem: _Problem, items: int, dtype: np.dtype[np.generic]) -> Work:
    """Too few matrices for a vector each have its lanes along their rows."""
    words = items * max(1, dtype.itemsize / 4)
    updates = words * (problem.blocked + problem.unblocked + problem.jacobi) * (2 if dtype.kind == "c" else 1)
    if items >= _LANES:
        return {"batched_element": words * problem.elements, "batched_update": updates}
    return {"lone_step": items * problem.steps, "lone_update": updates}


def _in_library(
    problem: _Problem, items: float, dtype: np.dtype[np.generic], gain: float = _BATCH_GAIN
) -> Work:
    items = max(items / gain, min(items, 1))
    words = items * max(1, dtype.itemsize / 4) * (2 if dtype.kind == "c" else 1)
    return {
        "library_call": items,
        "library_row": items * problem.rows,
        "library_element": items * problem.elements,
        "library_rotation": items * problem.rotations,
        "library_multiply": words * problem.blocked,
        "library_update": words * problem.unblocked,
    }


def _problem(use: Use) -> _Problem:
    name = use.name
    if name == "tridiagonal_solve":
        n, columns = use.operands[-1].shape[-2:]
        return _Problem(n, n * (3 + columns), unblocked=6 * n * columns, rotations=n * (1 + columns) / 8)
    (n, m), last = sorted(use.operands[0].shape[-2:]), math.prod(use.operands[-1].shape[-2:])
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
            return _reflections(use.operands[1].shape[-1], m, n)
        case "ormqr":
            return _Problem(n, m * n + last, unblocked=2 * n * last, rows=n)
        case "qr":
            return _together(_reflections(n, m, n), _reflections(n, *use.results[0].shape[-2:]))
    pairs = n * (n - 1) / 2 * (_SWEEPS + math.log2(n))
    if name == "eigh":
        return _Problem(pairs, 3 * n * n, rows=n, jacobi=8 * n * pairs, rotations=n * n, unblocked=2 * n**3)
    rotated = _Problem(pairs, m * n, jacobi=(6 * m + 4 * n) * pairs, rotations=n * n)
    if not use.params["compute_uv"]:
        return _together(rotated._replace(rotations=n * n / 3), _reflections(n, m, n))
    columns = m if use.params["full_matrices"] else n
    return _together(rotated, _reflections(n, m, n), _reflections(n, m, columns))


def _reflections(count: int, rows: int, columns: int) -> _Problem:
    multiplies = 2 * count * (rows * columns - count * (rows + columns) / 2 + count**2 / 3)
    return _Problem(count, 2 * rows * columns, unblocked=multiplies, rows=count)


def _together(*parts: _Problem) -> _Problem:
    return _Problem(*map(sum, zip(*parts, strict=True)))
