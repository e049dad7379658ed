"""Does XLA's clean-up on a flat jaxpr, before it is cut into groups.

XLA drops the part of a concatenation that no slice reads, dead carries and repeated work. It cannot once one
end of such a pattern is inside our call, and then a program would pay for work that `jax.jit` never runs.
"""

from __future__ import annotations

from cinnjax.frontend.cleanup.dead import without_dead_work
from cinnjax.frontend.cleanup.scans import with_lean_scans
from cinnjax.frontend.cleanup.simplify import simplify
from cinnjax.jax_ir.compat import Jaxpr


def clean_up(flat: Jaxpr) -> Jaxpr:
    """One sweep each way settles all, unless a scan changes, or two loops that lose carries become equal."""
    while True:
        flat, may_merge = without_dead_work(simplify(flat))
        lean = with_lean_scans(flat)
        if lean is flat and not may_merge:
            return flat
        flat = lean
