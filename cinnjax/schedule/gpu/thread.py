"""The last steps, on one thread's code: small things go to registers, and large ones leave the stack."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr
from cinnjax.ir.folding import TRUE
from cinnjax.ir.loops import (
    Alloc,
    Body,
    For,
    If,
    Kind,
    Stmt,
    Store,
    allocated,
    bottom_up,
    rewritten,
    statements,
)
from cinnjax.ir.rewrite import rewriter
from cinnjax.schedule import reshape
from cinnjax.schedule.cost import size
from cinnjax.schedule.gpu.statements import Barrier, Stores
from cinnjax.schedule.privatise import longest_chain, privatise, shared_folds

# A loop is written out if it has at most so many trips, and comes to at most so many instructions.
_UNROLLED = ((4, 2400), (16, 1200), (32, 200))

# A float32 sum adds at most about this many items to one accumulator.
_LONGEST_SUM = 512

# The most elements of one buffer that a loop keeps in registers.
_MOST_KEPT = 32

# The driver sets this much stack aside for every thread anyway. More would come out of memory that XLA lacks.
STACK_BYTES = 1024


def in_registers(body: Body) -> Body:
    private = allocated(body)
    body = bottom_up(bottom_up(body, _unroll), lambda stmt: _keep(stmt, private))
    private = allocated(body)
    return bottom_up(body, lambda stmt: _in_blocks(stmt, private))


def _unroll(stmt: Stmt) -> Body:
    """An array that is indexed only by constants lives in registers."""
    if isinstance(stmt, For) and not stmt.span and stmt.trips <= _UNROLLED[-1][0]:
        code = stmt.trips * size(stmt.body)
        if stmt.trips == 1 or any(stmt.trips <= trips and code <= most for trips, most in _UNROLLED):
            return reshape.unroll(stmt)
    return (stmt,)


def _keep(stmt: Stmt, private: Collection[Buffer]) -> Body:
    """for j: y[i] += f(j)    ->    t = y[i]; (for j: t += f(j)); y[i] = t

    Only elements that the thread writes on every trip, and with no barrier, are sure to be its own.
    """
    inner = list(statements([stmt]))
    if not isinstance(stmt, For) or any(isinstance(s, Barrier) for s in inner):
        return (stmt,)
    axes, local = {s.axis for s in inner if isinstance(s, For)}, allocated(stmt.body)
    always = {target for s in stmt.body for target in s.targets}
    kept: dict[Expr, Expr] = {}
    after: list[Stmt] = []
    for buffer in stmt.writes:
        offsets = stmt.accesses[buffer]
        in_register = buffer in private and all(offset.op == "const" for offset in offsets)
        if in_register or buffer in local or len(offsets) > _MOST_KEPT:
            continue
        fixed = axes.isdisjoint(offsets[0].axes) and not loads(offsets[:1])
        if fixed and all((x - offsets[0]).op == "const" and buffer[x] in always for x in offsets):
            own = Buffer(buffer.dtype, len(offsets), "kept")
            places = {buffer[offset]: own[n] for n, offset in enumerate(offsets)}
            kept |= places
            after.append(Stores(tuple(places), tuple(places.values())))
    if not kept:
        return (stmt,)
    before = (*map(Alloc, dict.fromkeys(x.attr for x in kept.values())), *map(Store, kept.values(), kept))
    return (*before, *rewritten([stmt], rewriter(done=kept)), *after)


def _in_blocks(stmt: Stmt, private: Collection[Buffer]) -> Body:
    """Cuts a long sum into blocks, each with its own accumulators, so that it does not drift.

    Where there is no barrier, the elements that a thread folds into are its own for the whole loop.
    """
    if not isinstance(stmt, For) or stmt.kind is not Kind.REDUCTION:
        return (stmt,)
    alone = not any(isinstance(s, Barrier) for s in statements(stmt.body))
    sums = [
        found
        for found in shared_folds(stmt)
        if found.fold.combiner.drifts
        and all(atom.op == "axis" for atom in found.atoms)
        and (alone or found.fold.accumulators[0].attr in private)
    ]
    length = max(2, _LONGEST_SUM // longest_chain(stmt.body, sums))
    if not sums or stmt.trips <= 2 * length:
        return (stmt,)
    outer, inner = reshape.blocks(stmt, length)
    own, guards = privatise(inner.body, sums), _fixed_guards(stmt)
    merge = [If(guards[found.fold], (part,)) for found, part in zip(sums, own.merge, strict=True)]
    start, end = (bottom_up(rewritten(part, lambda x: x), _unroll) for part in (own.start, merge))
    return _in_blocks(
        replace(outer, body=(*own.allocs, *start, replace(inner, body=own.body), *end)), private
    )


def _fixed_guards(loop: For) -> dict[Stmt, Expr]:
    """For each statement, what must hold for a thread ever to reach it, of what the loop does not change."""
    axes = {s.axis for s in statements([loop]) if isinstance(s, For)}
    guards: dict[Stmt, Expr] = {loop: TRUE}
    for stmt in statements([loop]):
        for arm, body in enumerate(stmt.bodies):
            guard = guards[stmt]
            if isinstance(stmt, If) and axes.isdisjoint(stmt.condition.axes) and not loads([stmt.condition]):
                guard &= ~stmt.condition if arm else stmt.condition
            guards.update(dict.fromkeys(body, guard))
    return guards


def stack_overflow(body: Body) -> list[Buffer]:
    """The private arrays that have no room on the stack. Smaller ones come first for it."""
    whole = If(TRUE, body)
    private = dict.fromkeys(stmt.buffer for stmt in statements(body) if isinstance(stmt, Alloc))
    indexed = [b for b in private if any(offset.op != "const" for offset in whole.accesses.get(b, ()))]
    used, overflow = 0, []
    for buffer in sorted(indexed, key=lambda buffer: buffer.bytes):
        used += buffer.bytes
        if used > STACK_BYTES:
            overflow.append(buffer)
    return overflow
