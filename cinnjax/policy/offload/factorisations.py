"""The work in a factorisation or a solve."""

from __future__ import annotations

import math

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import jaxprs
from cinnjax.jax_ir.jaxprs import shape
from cinnjax.policy.estimate import Work

PRIMITIVES = frozenset({"cholesky", "lu", "triangular_solve"})

# So many small problems fill the lanes of a vector.
_LANES = 8


def work(eqn: JaxprEqn) -> Work:
    """XLA calls LAPACK for each matrix. Ours share vectors, and update a whole matrix on every step."""
    *batch, rows, columns = shape(eqn.invars[-1])
    items, steps = math.prod(batch), min(shape(eqn.invars[0])[-2:])
    words = steps * rows * columns * items * max(1, jaxprs.dtype(eqn.invars[0]).itemsize / 4)
    unit = "batched_update" if items >= _LANES else "lone_update"
    return {"kernel": 1, "library_call": items, "library_row": items * steps, unit: words}
