"""Takes apart a large kernel whose outermost loop is too short to keep many cores busy."""

from __future__ import annotations

from dataclasses import replace

from cinnjax.fusion.stage import steps
from cinnjax.ir.loops import For, Kind, Program, Stmt

# With fewer trips than this, and more steps than that, the threads are worth more than the shared loop.
_ENOUGH_TRIPS, _MANY_STEPS = 8, 1 << 24


def broaden(program: Program) -> Program:
    """for i in 4: (for j: A; for k: B)    ->    for i in 4: for j: A;  for i in 4: for k: B

    Each nest can then be shared out as a whole. This comes before temporaries shrink to one iteration's.
    """
    return replace(program, body=tuple(part for stmt in program.body for part in _apart(stmt)))


def _apart(stmt: Stmt) -> list[Stmt]:
    if not _is_parallel(stmt) or not isinstance(stmt, For) or stmt.trips >= _ENOUGH_TRIPS:
        return [stmt]
    wide = [inner for inner in stmt.body if _is_parallel(inner)]
    if steps([stmt]) < _MANY_STEPS or steps(wide) < 0.9 * steps(stmt.body):
        return [stmt]
    return [replace(stmt, body=(inner,)) for inner in stmt.body]


def _is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is Kind.PARALLEL
