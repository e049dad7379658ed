"""The ways in which a loop nest may be dealt out to GPU threads. This is legality; `cost.py` chooses."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import axis
from cinnjax.ir.index import ZERO, digit
from cinnjax.ir.loops import (
    Alloc,
    Body,
    Fold,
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
from cinnjax.ir.rewrite import substitute
from cinnjax.schedule.cost import traffic
from cinnjax.schedule.privatise import Shared, privatise, shared_folds
from cinnjax.schedule.reshape import collapse, only_loop

# The registers that a thread may give to the accumulators of a loop that its team shares.
_ACCUMULATOR_BYTES = 256


@dataclass(frozen=True, eq=False)
class Items:
    """A parallel loop whose iterations each go to a team. Each has its own slice of the buffers `owned`."""

    loop: For
    owned: frozenset[Buffer]

    @functools.cached_property
    def local(self) -> set[Buffer]:
        return allocated(self.loop.body)

    @functools.cached_property
    def traffic(self) -> int:
        return traffic(self.loop)


@dataclass(frozen=True, slots=True, eq=False)
class Sharing:
    """A loop that a team may share, if it merges the `folds` and keeps running totals of the `prefixes`."""

    loop: For
    folds: Sequence[Shared]
    prefixes: Sequence[Fold]


def single(body: Body) -> Items:
    """Any statements at all can run as one item."""
    loop = For(axis(1), body)
    return Items(loop, frozenset(loop.writes))


def items(stmt: Stmt) -> Iterator[Items]:
    """The statement with none, one or more of its independent axes as the items."""
    yield single((stmt,))
    apart, rest = _hoisted(stmt)
    for count in range(1, len(apart) + 1):
        outer = _nested(apart, rest)
        owned = frozenset(b for b in outer.writes if all(_slices(outer, b, loop) for loop in apart[:count]))
        yield Items(_collapsed(outer, count), owned | allocated(outer.body))


def _chain(stmt: Stmt) -> list[For]:
    """The loops of a perfect nest."""
    loops: list[For] = []
    while (loop := only_loop(loops[-1].body if loops else (stmt,))) and not loop.span:
        loops.append(loop)
    return loops


def _slices(stmt: Stmt, buffer: Buffer, loop: For) -> bool:
    strides = {digit(offset, loop.axis) for offset in stmt.accesses[buffer]}
    return len(strides) == 1 and None not in strides


def _hoisted(stmt: Stmt) -> tuple[list[For], Body]:
    """The loops of a perfect nest that can go outermost as parallel ones, and what then goes inside them.

    for r: for c: s[c] += x[r, c]    ->    [c],  for r: s[c] += x[r, c]
    """
    loops, written = _chain(stmt), stmt.writes.keys() - allocated([stmt])
    apart: list[For] = []
    others: list[For] = []
    for loop in loops:
        free = loop.kind is Kind.PARALLEL and (not others or all(_slices(stmt, b, loop) for b in written))
        (apart if free else others).append(loop)
    body = loops[-1].body if loops else (stmt,)
    return apart, (_nested(others, body),) if others else body


def _nested(loops: Sequence[For], body: Body) -> For:
    return replace(loops[0], body=(_nested(loops[1:], body),) if loops[1:] else body)


def _collapsed(loop: For, count: int) -> For:
    return functools.reduce(lambda outer, _: collapse(outer, _chain(outer)[1]), range(count - 1), loop)


def _widenings(loop: For) -> Iterator[For]:
    """The loop, and then with more and more of the loops inside it collapsed into it."""
    yield loop
    while len(loops := _chain(loop)) > 1 and loops[1].kind is loop.kind <= Kind.REDUCTION:
        folds = [[found.fold for found in shared_folds(each)] for each in loops[:2]]
        every = [s for s in statements(loop.body) if isinstance(s, Fold)]
        local = allocated(loop.body)
        outside = [fold for fold in every if fold.accumulators[0].attr not in local]
        # A fold that moves with one of the axes would look shared, and scattered, once they are one axis.
        if loop.kind is Kind.REDUCTION and not folds[0] == folds[1] == outside:
            return
        yield (loop := collapse(*loops[:2]))


def accumulator_bytes(folds: Sequence[Shared]) -> int:
    return sum(found.size * total.dtype.bytes for found in folds for total in found.fold.accumulators)


def sharings(loop: For, owned: Collection[Buffer]) -> Iterator[Sharing]:
    """A merge touches every element that its fold might, so a scatter's target must be the team's own."""
    if loop.span or loop.kind not in (Kind.PARALLEL, Kind.REDUCTION, Kind.SERIAL):
        return
    for wide in _widenings(loop):
        folds = shared_folds(wide)
        prefixes = _prefixes(wide, folds) if wide.kind is Kind.SERIAL else []
        if prefixes is None or accumulator_bytes(folds) > _ACCUMULATOR_BYTES:
            continue
        strays = [s for s in folds if any(atom.op != "axis" for atom in s.atoms)]
        if all(total.attr in owned for s in strays for total in s.fold.accumulators):
            yield Sharing(wide, [s for s in folds if s.fold not in prefixes], prefixes)


def _prefixes(loop: For, folds: Sequence[Shared]) -> list[Fold] | None:
    """The folds whose running totals are read, if nothing else passes from one iteration to the next."""
    found, carried = [], set()
    everything = list(statements(loop.body))
    for shared in folds:
        fold = shared.fold
        totals = {total.attr for total in fold.accumulators}
        carried |= totals
        if any(load.attr in totals for load in loads([*fold.values, *fold.accumulators[0].args])):
            return None
        others = [s for s in everything if s is not fold]
        if any(target.attr in totals for s in others for target in s.targets):
            return None
        if not any(node.op == "load" and node.attr in totals for s in others for node in s.nodes):
            continue
        if shared.atoms or fold not in loop.body or any(len(loop.accesses[b]) > 1 for b in totals):
            return None
        if any(not totals.isdisjoint(s.reads) for s in loop.body[: loop.body.index(fold)]):
            return None
        found.append(fold)
    rest = loop.writes.keys() - allocated(loop.body) - carried
    return found if found and all(_slices(loop, buffer, loop) for buffer in rest) else None


@dataclass(frozen=True, slots=True)
class Split:
    """A reduction whose `main` loop leaves `partials`, which a later launch `merges`."""

    partials: tuple[Buffer, ...]
    main: For
    merges: Body


def reductions(stmt: Stmt) -> Iterator[tuple[For, For]]:
    """Pairs of a parallel loop, which may have one trip, and the reduction that is all of its body."""
    apart, rest = _hoisted(stmt)
    outers = [For(axis(1), (stmt,))]
    if apart:
        outers.append(_collapsed(_nested(apart, rest), len(apart)))
    for outer in outers:
        if (inner := only_loop(outer.body)) and inner.kind is Kind.REDUCTION:
            *_, widest = _widenings(inner)
            yield outer, widest


def split(outer: For, loop: For, length: int) -> Split:
    """Cuts a reduction into chunks of `length` iterations.

    for r in 8: s += x[r]    ->    for c in 2: (own = 0; for k in 4: own += x[4*c + k]; partial[c] = own)
                                   for c in 2: s += partial[c]
    """
    breadth, count = outer.axis.extent, math.ceil(loop.axis.extent / length)
    item, within = axis(count * breadth, "chunk"), axis(length)
    stored = privatise(loop.body, shared_folds(loop), item)
    own = privatise(stored.body, shared_folds(replace(loop, body=stored.body)))

    position = item // breadth * length + within
    values = substitute({loop.axis: position, outer.axis: item % breadth})
    step = rewritten([If(position < loop.axis.extent, own.body)], values)
    keep = bottom_up(
        own.merge, lambda s: map(Store, s.accumulators, s.values) if isinstance(s, Fold) else [s]
    )
    main = For(item, (*own.allocs, *own.start, For(within, step, Kind.REDUCTION), *keep))

    merges: Body = ()
    for merge in stored.merge:
        chunk, place = axis(count, "chunk"), axis(breadth) if breadth > 1 else ZERO
        body = rewritten([merge], substitute({item: chunk * breadth + place, outer.axis: place}))
        body = bottom_up(body, lambda s: [For(chunk, (s,), Kind.REDUCTION) if isinstance(s, Fold) else s])  # noqa: B023
        merges += (For(place, body),) if breadth > 1 else body
    return Split(tuple(s.buffer for s in stored.allocs if isinstance(s, Alloc)), main, merges)
