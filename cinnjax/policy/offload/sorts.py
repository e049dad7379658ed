"""The work in a sort or a `top_k`."""

from __future__ import annotations

import math

from jax.extend.core import JaxprEqn

from cinnjax import libraries
from cinnjax.jax_ir import jaxprs
from cinnjax.jax_ir.jaxprs import elements
from cinnjax.policy import sorting
from cinnjax.policy.estimate import Work

# Positions are 32-bit integers.
_LONGEST = (1 << 31) - 1


def ours(eqn: JaxprEqn, is_cpu: bool) -> Work | None:
    """None if kernels cannot do it. All of a sort is taken to be read."""
    length, bits = jaxprs.sorted_length(eqn), list[int]()
    count = eqn.params.get("k", length)
    if length > _LONGEST:
        return None
    if not count or not elements(eqn.invars[0]):
        return {}
    for key in eqn.invars[: eqn.params.get("num_keys", 1)]:
        dtype = jaxprs.dtype(key)
        bits += (
            [4 * dtype.itemsize] * 2
            if dtype.kind == "c"
            else [1 if dtype.kind == "b" else 8 * dtype.itemsize]
        )
    rows, has_library = elements(eqn.invars[0]) // length, is_cpu and libraries.has(*libraries.SORTS)
    is_bare = len(eqn.outvars) == len(bits) == 1
    return sorting.work(sorting.Problem(rows, length, tuple(bits), ((0, count),), has_library, is_bare))


def work(eqn: JaxprEqn, is_cpu: bool) -> Work:
    """XLA merges. For `top_k` it looks at each element, and keeps a heap of the best so far."""
    length, size = jaxprs.sorted_length(eqn), elements(eqn.invars[0])
    count = eqn.params.get("k", length)
    theirs = {"merged": size * math.log2(1 + length)}
    if "k" in eqn.params and size and count:
        entries = size / length * count * (1 + math.log(length / count))
        theirs = {"sifted": size, "heaped": entries * math.log2(1 + count)}
    return {"kernel": 1, **theirs, **(ours(eqn, is_cpu) or {})}
