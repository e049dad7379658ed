"""The one convention for what `eigh` and `svd` leave open, and how to bring any routine's results to it.

The largest entry of each eigenvector is positive. So is that of each singular vector on the matrix's shorter
side, or on its right if it is square. Any further vectors on the longer side are those that `qr` gives.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend.decompose.matrices import COLUMN, ROW, positions, total, tracing
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.jax_ir.primitives import group_p

# Symmetry makes entries equal, and rounding must not choose among them. The first of so near a tie counts.
_TIE = 0.999


def of_rows(vectors: Array) -> Array:
    """The factor of size 1 for each row."""
    size, at = jnp.abs(vectors), positions(vectors, COLUMN)
    is_largest = size >= _TIE * size.max(COLUMN, keepdims=True)
    if jnp.iscomplexobj(vectors):
        first = jnp.where(is_largest, at, vectors.shape[COLUMN]).min(COLUMN, keepdims=True)
        entry = total(jnp.where(at == first, vectors, 0), COLUMN)
        return entry.conj() / jnp.abs(entry)
    # The lowest bit carries the sign along.
    first = jnp.where(is_largest, 2 * at + (vectors < 0), 2 * vectors.shape[COLUMN]).min(
        COLUMN, keepdims=True
    )
    return (1 - 2 * (first & 1)).astype(vectors.dtype)


def orthonormal(columns: Array, full_matrices: bool) -> Array:
    """The directions of orthogonal columns, of which the last may be zero, and the further ones if asked."""
    q, r = lax.linalg.qr(columns, full_matrices=full_matrices)
    diagonal = total(jnp.where(positions(r, ROW) == positions(r, COLUMN), r, 0), COLUMN)
    return jnp.where(diagonal.real.mT < 0, -q, q)


def eigh(vectors: Array, values: Array) -> list[Array]:
    return [vectors * of_rows(vectors.mT).mT, values]


def svd(values: Array, u: Array, vt: Array) -> list[Array]:
    is_tall, n = u.shape[ROW] >= vt.shape[COLUMN], values.shape[-1]
    long, short = (u, vt) if is_tall else (vt.mT, u.mT)
    sign = of_rows(short)
    first, short = long[..., :n] * sign.conj().mT, short * sign
    long = orthonormal(first, full_matrices=True) if long.shape[COLUMN] > n else first
    return [values, long, short] if is_tall else [values, short.mT, long.mT]


def convention(name: str | None, params: Mapping[str, Any]) -> Callable[..., list[Array]] | None:
    """What brings the results of a primitive from LAPACK to the convention, if they need it."""
    return eigh if name == "eigh" else svd if name == "svd" and params["compute_uv"] else None


def followed(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """`jaxpr` with the results of each `eigh` and `svd` brought to the convention, for XLA to run."""
    return compat.with_equations(jaxpr, [new for eqn in jaxpr.eqns for new in _followed(eqn)])


def _followed(eqn: JaxprEqn) -> Sequence[JaxprEqn]:
    if bodies := jaxprs.bodies(eqn):
        return [jaxprs.with_bodies(eqn, [followed(body) for _, body in bodies])]
    if (function := convention(compat.own_name(eqn), eqn.params)) is None:
        return [eqn]
    raw = [Var(var.aval) for var in eqn.outvars]
    with tracing([var.aval for var in raw]):
        called = jax.make_jaxpr(function)(*[var.aval for var in raw])
    return [
        eqn.replace(outvars=raw),
        compat.new_equation(eqn, group_p, raw, eqn.outvars, name=eqn.primitive.name, jaxpr=called),
    ]
