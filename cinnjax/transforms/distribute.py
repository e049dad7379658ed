"""Loop distribution, and its inverse, loop fusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cinnjax.ir.dependence import are_separable
from cinnjax.ir.expr import Expr
from cinnjax.ir.loops import Alloc, Body, Dependence, For, Stmt, with_buffers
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


def cut(loop: For, count: int) -> Body | None:
    """Two loops, for so many statements and for the rest. None if their iterations could meet.

    A temporary that crosses the cut gets a slice for each iteration.

    for i in 4: (t: [1]; t[0] = A; B(t[0]))    ->    t: [4];  for i in 4: t[i] = A;  for i in 4: B(t[i])
    """
    if not loop.is_parallel or loop.span:
        return None
    own = [stmt.buffer for stmt in loop.body if isinstance(stmt, Alloc)]
    work = tuple(stmt for stmt in loop.body if not isinstance(stmt, Alloc))
    parts = work[:count], work[count:]
    used = [[buffer for buffer in own if any(buffer in stmt.accesses for stmt in part)] for part in parts]
    wide = {x: replace(x, size=x.size * loop.trips) for x in used[0] if x in used[1]}
    if not wide.keys().isdisjoint(buffer for call in loop.invokes for buffer in call.accesses):
        return None  # The slices interleave, and a routine takes only contiguous arrays.

    def sliced(load: Expr) -> Expr:
        return wide[load.buffer][load.args[0] * loop.trips + loop.axis]

    halves = [
        replace(loop, body=(*(Alloc(x) for x in local if x not in wide), *with_buffers(part, wide, sliced)))
        for part, local in zip(parts, used, strict=True)
    ]
    whole = replace(loop, body=halves[0].body + halves[1].body)
    return (*map(Alloc, wide.values()), *halves) if all(parts) and are_separable(whole, halves) else None
