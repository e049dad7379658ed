"""Plain JAX code for primitives that XLA would hand to a library, used only in groups that we compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cinnjax.frontend.decompose import linalg, resize

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "cholesky": linalg.cholesky,
    "lu": linalg.lu,
    "lu_pivots_to_permutation": linalg.lu_pivots_to_permutation,
    "resize": resize.resize,
    "triangular_solve": linalg.triangular_solve,
}
