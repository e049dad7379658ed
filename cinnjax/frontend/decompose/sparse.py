"""The product of a compressed sparse matrix and a dense one, for which XLA calls a library."""

from __future__ import annotations

from typing import Any, cast

from jax import Array


def bcsr_dot_general(
    values: Array, columns: Array, starts: Array, dense: Array, *, lhs_spinfo: Any, **params: Any
) -> Array:
    """By coordinates, which share the entries evenly among lanes and threads, however long each row is."""
    from jax.experimental import sparse

    matrix = sparse.BCSR((values, columns, starts), shape=lhs_spinfo.shape).to_bcoo()
    return cast(Array, sparse.bcoo_dot_general(matrix, dense, **params))
