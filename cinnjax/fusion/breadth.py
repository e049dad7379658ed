"""Takes apart a large kernel whose outermost loop is too short to keep many cores busy."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TypeGuard

from cinnjax.fusion.stage import steps
from cinnjax.ir.index import common_digit
from cinnjax.ir.loops import For, Kind, Program, Stmt

# With fewer trips than this, and more steps than that, the threads are worth more than the shared loop.
_ENOUGH_TRIPS, _MANY_STEPS = 8, 1 << 24

# The share of the work that must be in inner loops that threads can take.
_WIDE_SHARE = 0.9


def broaden(program: Program) -> Program:
    """for i in 4: (for j: A; for k: B)    ->    for i in 4: for j: A;  for i in 4: for k: B

    Each nest can then be shared out as a whole. This comes before temporaries shrink to one iteration's.
    """
    return replace(program, body=tuple(part for stmt in program.body for part in _apart(stmt)))


def _apart(stmt: Stmt) -> list[Stmt]:
    if not _is_parallel(stmt) or stmt.trips >= _ENOUGH_TRIPS or steps([stmt]) < _MANY_STEPS:
        return [stmt]
    wide = [inner for inner in stmt.body if _is_parallel(inner)]
    if steps(wide) < _WIDE_SHARE * steps(stmt.body) or not _passes_only_slices(stmt):
        return [stmt]
    return [replace(stmt, body=(inner,)) for inner in stmt.body]


def _is_parallel(stmt: Stmt) -> TypeGuard[For]:
    return isinstance(stmt, For) and stmt.kind is Kind.PARALLEL


def _passes_only_slices(loop: For) -> bool:
    """A temporary of a `lax.map`'s body has room for one iteration only, so its users must stay together."""
    users = Counter(buffer for stmt in loop.body for buffer in stmt.accesses)
    return all(common_digit(loop.accesses[buffer], loop.axis) for buffer in loop.writes if users[buffer] > 1)
