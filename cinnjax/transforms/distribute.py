"""Loop distribution, and its inverse, loop fusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cinnjax.ir.dependence import are_separable
from cinnjax.ir.loops import Alloc, Body, Dependence, For, Stmt
from cinnjax.transforms import require
from cinnjax.transforms.privatise import shared_folds
from cinnjax.transforms.split import at


def can_distribute(loop: For) -> bool:
    """A temporary with room for only one iteration keeps its users together."""
    has_parts = len(loop.body) > 1 and not any(isinstance(stmt, Alloc) for stmt in loop.body)
    return loop.is_reorderable and has_parts and are_separable(loop, loop.body)


def distribute(loop: For) -> Body:
    """for i in 4: (A; B)    ->    for i in 4: A;  for i in 4: B"""
    require(can_distribute(loop), "distribute this loop")
    parts = [replace(loop, body=(stmt,)) for stmt in loop.body]
    return tuple(
        part if shared_folds(part) else replace(part, dependence=Dependence.PARALLEL) for part in parts
    )


def fuse(body: Sequence[Stmt]) -> For | None:
    """for i in 4: A;  for j in 4: B    ->    for i in 4: (A; B)

    None unless all are parallel loops of one length, and each iteration then needs only its own results.
    """
    loops = [stmt for stmt in body if isinstance(stmt, For) and stmt.is_parallel and not stmt.span]
    if len(loops) < len(body) or len({loop.trips for loop in loops}) > 1:
        return None
    fused = replace(loops[0], body=tuple(stmt for loop in loops for stmt in at(loop, loops[0].axis)))
    return fused if are_separable(fused, loops) else None
