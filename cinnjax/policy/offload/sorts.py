"""The work in a sort or a `top_k`."""

from __future__ import annotations

import math

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import jaxprs
from cinnjax.jax_ir.jaxprs import elements
from cinnjax.policy.estimate import Work
from cinnjax.policy.graph import prefers_passes


def is_selection(eqn: JaxprEqn) -> bool:
    """Whether this is a `top_k` whose few results are found in a pass each."""
    if eqn.primitive.name != "top_k" or jaxprs.dtype(eqn.invars[0]).itemsize > 4:
        return False
    return prefers_passes(eqn.params["k"], jaxprs.sorted_length(eqn))


def work(eqn: JaxprEqn) -> Work:
    """XLA merges, where we compare all pairs."""
    length, in_passes = jaxprs.sorted_length(eqn), is_selection(eqn)
    size, count = elements(eqn.invars[0]), eqn.params.get("k", length)
    pairs = size * (count if in_passes else length) * eqn.params.get("num_keys", 1)
    merged = size * math.log2(1 + count) * len(eqn.invars)
    return {
        "kernel": 1,
        "selected" if in_passes else "ranked": pairs,
        "merged" if count == length else "heaped": merged,
    }
