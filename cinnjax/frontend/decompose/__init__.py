"""Plain JAX code for primitives that XLA would hand to a library, used only in groups that we compile."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cinnjax.frontend.decompose import householder, jacobi, pivoting, resize, sparse, triangular
from cinnjax.jax_ir import catalogue, compat

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "bcsr_dot_general": sparse.bcsr_dot_general,
    "cholesky": triangular.cholesky,
    "eigh": jacobi.eigh,
    "geqrf": householder.geqrf,
    "householder_product": householder.householder_product,
    "lu": pivoting.lu,
    "lu_pivots_to_permutation": pivoting.lu_pivots_to_permutation,
    "ormqr": householder.ormqr,
    "resize": resize.resize,
    "svd": jacobi.svd,
    "triangular_solve": triangular.triangular_solve,
    "tridiagonal_solve": pivoting.tridiagonal_solve,
}


def obstacle(
    name: str, operands: Sequence[compat.Aval], params: Mapping[str, Any], is_cpu: bool
) -> str | None:
    """Why no kernel can stand for a use of one of these primitives, or of `qr`, which JAX expands."""
    in_lapack = is_cpu and name in catalogue.COMPLEX_IN_LAPACK and all(aval.size for aval in operands)
    if (
        name not in catalogue.ON_COMPLEX
        and not in_lapack
        and any(aval.dtype.kind == "c" for aval in operands)
    ):
        return "it is not supported on complex numbers"
    if params.get("pivoting") or params.get("perturb_singular"):
        return f"{name} with {'pivoting' if name == 'qr' else 'perturb_singular'} is a library call"
    if name in ("eigh", "svd"):
        if getattr(params.get("algorithm"), "name", "DEFAULT") != "DEFAULT":
            return "it asks for a given algorithm"
        if params["subset_by_index"] not in (None, (0, min(operands[0].shape[-2:]))) or not operands[0].size:
            return "it asks for some of the values, or none"
    return None
