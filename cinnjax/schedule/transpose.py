"""When each lane works through its own run of a buffer, moves the runs through a lane-minor tile.

A block transposed in registers costs a few shuffles for each vector. A gather or scatter costs a load or a
store for each lane.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.costs import LIKELY_TRIPS
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import linear, terms
from cinnjax.ir.loops import Alloc, Body, For, If, Kind, Stmt, Store, While, loops, rewritten, statements
from cinnjax.ir.rewrite import rewriter
from cinnjax.ir.uniformity import Uniformity
from cinnjax.schedule.reshape import at, piece

SHUFFLED_STRIDE = 4
"""A load with a stride up to this is a few plain loads and shuffles, and needs no tile."""

# A run is worth a tile if at least 1/this of it is used.
_SPARSEST = 4

# A run counts as reused past so many visits to each element, and may then be this many times too long.
_VISITS, _REUSED = 1.5, 16

# A loop whose runs are too long for a tile is cut into blocks with runs of about this many elements.
_BLOCK = 64


@dataclass(frozen=True, slots=True)
class Run:
    """Each lane reaches `length` elements from `start` on, by these `offsets`."""

    buffer: Buffer
    start: Expr
    length: int
    offsets: tuple[Expr, ...]
    is_reused: bool

    @property
    def bytes(self) -> int:
        return self.length * self.buffer.dtype.bytes


def runs(body: Body, lanes: Uniformity, done: Collection[Buffer] = ()) -> list[Run]:
    """The dense runs that lanes have to themselves in `body`, however long."""
    inner = {loop.axis for loop in loops(body)}
    whole = For(lanes.lane, body)
    found = []
    for buffer, offsets in whole.accesses.items():
        if buffer in lanes.private or buffer in done:
            continue
        groups: dict[Expr, list[Expr]] = defaultdict(list)
        for offset in offsets:
            groups[_fixed_part(offset, inner)].append(offset)
        for base, group in groups.items():
            if not (run := _run(body, lanes, buffer, base, group)):
                continue
            if buffer not in whole.writes:
                wanted = abs(lanes.address(base).stride) > SHUFFLED_STRIDE
            else:  # all of it is written back, so no other lane or thread may have a claim on it
                is_alone = len(groups) == 1 and _owns(base, run.length)
                wanted = is_alone and _guards(body, buffer) <= inner | base.axes
            if wanted:
                found.append(run)
    return found


def _fixed_part(offset: Expr, inner: set[Expr]) -> Expr:
    """The terms that stay the same while the `inner` axes move."""

    def is_fixed(atom: Expr) -> bool:
        return inner.isdisjoint(atom.axes) and (atom.op == "axis" or not loads([atom]))

    return linear({atom: weight for atom, weight in terms(offset)[0].items() if is_fixed(atom)})


def _run(body: Body, lanes: Uniformity, buffer: Buffer, base: Expr, offsets: list[Expr]) -> Run | None:
    """What the offsets reach from `base`, if lanes have it at even spaces and use enough of it."""
    address, moves = lanes.address(base), [offset - base for offset in offsets]
    low, high = min(move.low for move in moves), max(move.high for move in moves)
    length = high - low + 1
    if address.scattered is not None or not 1 < length <= abs(address.stride):
        return None
    is_inside = base.low + low >= 0 and base.high + high < buffer.size
    if not is_inside or any(lanes.lane in move.axes for move in moves):
        return None
    visits = _visits(body, buffer)
    reached = sum(math.prod(atom.high - atom.low + 1 for atom in terms(move)[0]) for move in moves)
    if min(reached, visits) * _SPARSEST < length:
        return None
    return Run(buffer, base + low, length, tuple(offsets), visits > _VISITS * length)


def _visits(body: Body, buffer: Buffer) -> int:
    """Roughly how often the body reads or writes the buffer."""
    total = 0
    for stmt in body:
        if buffer in stmt.accesses:
            trips = stmt.trips if isinstance(stmt, For) else LIKELY_TRIPS if isinstance(stmt, While) else 1
            inside = sum(_visits(inner, buffer) for inner in stmt.bodies)
            total += trips * (inside or len(stmt.accesses[buffer]))
    return total


def _guards(body: Body, buffer: Buffer) -> set[Expr]:
    """The axes that decide whether the buffer is written."""
    branches = [stmt for stmt in statements(body) if isinstance(stmt, If) and buffer in stmt.writes]
    return {found for branch in branches for found in branch.condition.axes}


def _owns(base: Expr, length: int) -> bool:
    """Whether runs at different values of `base` never overlap, so that writing one back whole is safe."""
    for weight, atom in sorted(((abs(w), a) for a, w in terms(base)[0].items()), key=lambda pair: pair[0]):
        if weight < length or atom.op != "axis":
            return False
        length += weight * atom.high
    return True


def through_tiles(body: Body, lanes: Uniformity, longest: int, done: frozenset[Buffer] = frozenset()) -> Body:
    """`longest` is the most bytes that a lane's run may have.

    for k in 9: S(x[9*lane + k])    ->    for k in 9: tile[k] = x[9*lane + k]; for k in 9: S(tile[k])
    """
    fits = lambda run: run.bytes <= longest * (_REUSED if run.is_reused else 1)
    found = list(filter(fits, runs(body, lanes, done)))
    before: list[Stmt] = []
    after: list[Stmt] = []
    moved: dict[Expr, Expr] = {}
    whole = For(lanes.lane, body)
    for run in found:
        tile, k = Buffer(run.buffer.dtype, run.length, "tile"), axis(run.length, "k")
        before.append(Alloc(tile))
        if (run.buffer in whole.reads and not _is_set_first(body, run)) or not _fills(body, run):
            before.append(For(k, (Store(tile[k], run.buffer[run.start + k]),), Kind.TRANSPOSE))
        if run.buffer in whole.writes:
            after.append(For(k, (Store(run.buffer[run.start + k], tile[k]),), Kind.TRANSPOSE))
        moved.update({run.buffer[offset]: tile[offset - run.start] for offset in run.offsets})
    done |= {run.buffer for run in found}

    inner: list[Stmt] = []
    for stmt in rewritten(body, rewriter(moved.get)) if moved else body:
        inner += _in_loop(stmt, lanes, longest, done) if isinstance(stmt, For) else [stmt]
    return (*before, *inner, *after)


def _in_loop(loop: For, lanes: Uniformity, longest: int, done: frozenset[Buffer]) -> Body:
    """A loop that walks along runs that are too long is cut into blocks first."""
    offsets = [offset for run in runs((loop,), lanes, done) for offset in run.offsets]
    steps = [abs(terms(offset)[0].get(loop.axis, 0)) for offset in offsets]
    size = _BLOCK // max(steps) if any(steps) else 0
    if size < 2 or loop.span or loop.axis.extent < 2 * size:
        return (replace(loop, body=through_tiles(loop.body, lanes, longest, done)),)
    count = loop.axis.extent // size
    block, within = axis(count, "block"), axis(size, loop.axis.attr)
    main = through_tiles((For(within, at(loop, block * size + within), loop.kind),), lanes, longest, done)
    rest = through_tiles(piece(loop, count * size, loop.axis.extent), lanes, longest, done)
    return (For(block, main, Kind.SERIAL), *rest)


def _is_set_first(body: Body, run: Run) -> bool:
    """Whether each element is stored before it is read, as a sum is."""
    first = next(stmt for stmt in body if run.buffer in stmt.accesses)
    if isinstance(first, For) and not first.span:
        return len(run.offsets) == 1 and _is_set_first(first.body, run)
    return isinstance(first, Store) and run.buffer not in first.reads and len(run.offsets) == 1


def _fills(body: Body, run: Run) -> bool:
    """Whether stores that are sure to run cover the whole run."""
    covered: set[int] = set()
    pending = list(body)
    while pending:
        stmt = pending.pop()
        if isinstance(stmt, For) and not stmt.span:
            pending += stmt.body
        elif isinstance(stmt, Store) and stmt.target.attr is run.buffer:
            atoms, constant = terms(stmt.target.args[0] - run.start)
            if all(atom.op == "axis" for atom in atoms):
                ranges = [range(0, weight * atom.extent, weight) for atom, weight in atoms.items()]
                covered.update(constant + sum(parts) for parts in itertools.product(*ranges))
    return len(covered) == run.length
