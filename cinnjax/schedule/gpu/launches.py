"""Packs a program's outermost statements into as few launches as pays.

Threads of different blocks cannot wait for each other. So a statement either joins the *part* that it depends
on, or goes in a later launch. Parts that do not depend on each other share a launch, on separate blocks.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cinnjax.fusion.stage import Stage, dependencies
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Alloc, Body, For, Kind, Program, Stmt, allocated, bottom_up
from cinnjax.schedule import reshape
from cinnjax.schedule.cost import traffic
from cinnjax.schedule.gpu import nests
from cinnjax.schedule.gpu.cost import Planner
from cinnjax.schedule.gpu.recompute import without_long_rows, without_scalars
from cinnjax.schedule.privatise import shared_folds

# The numbers of chunks, for each core, among which a reduction chooses.
_CHUNKS_FOR_EACH_CORE = (0.25, 1, 2, 4, 8, 32, 256)

# The width at which statements are tried as one team.
_ONE_TEAM = 256

# A kernel's parameters may take 4 KB, which is 512 pointers. An array that is updated takes two.
MOST_ARRAYS = 240


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """One nest, or statements that a single team runs in order. `as_team` is what they would take then."""

    body: Body
    level: int
    cycles: float
    as_team: float


def pack(program: Program, planner: Planner) -> list[list[Body]]:
    """The parts of each launch."""
    outside = {*program.inputs, *program.outputs}
    body = bottom_up(bottom_up(without_scalars(program.body, outside), reshape.coalesce), without_long_rows)
    steps = [new for stmt in body if not isinstance(stmt, Alloc) for new in _in_chunks(stmt, planner)]
    owners: list[Part] = []
    for stmt, earlier in zip(steps, dependencies([Stage({}, (stmt,)) for stmt in steps]), strict=True):
        level = max([owners[n].level for n in earlier], default=-1)
        as_team = min(planner.plan(nests.single((stmt,)), width).cycles for width in (1, _ONE_TEAM))
        part = Part((stmt,), level + 1, planner.best(stmt).cycles, as_team)
        latest = list(dict.fromkeys(owners[n] for n in earlier if owners[n].level == level))
        if latest:
            apart = max(old.cycles for old in latest) + planner.gpu.launch_cycles + part.cycles
            joined = min(_joined([*latest, part], planner), key=lambda part: part.cycles)
            if joined.cycles <= apart:
                owners, part = [joined if old in latest else old for old in owners], joined
        owners.append(part)

    parts = list(dict.fromkeys(owners))
    users = Counter(b for part in parts for b in {b for stmt in part.body for b in stmt.accesses})
    levels = defaultdict(list)
    for part in parts:
        own = [b for stmt in part.body for b in stmt.writes if users[b] == 1 and b not in outside]
        inner = allocated(part.body)
        allocs = [Alloc(b) for b in dict.fromkeys(own) if b not in inner] if len(part.body) > 1 else []
        levels[part.level].append((*allocs, *part.body))
    return [launch for level in sorted(levels) for launch in _within_limit(levels[level])]


def _in_chunks(stmt: Stmt, planner: Planner) -> Body:
    """The statement, or the two steps of its reduction if that is quicker."""
    gpu, best = planner.gpu, planner.best(stmt).cycles
    result: Body = (stmt,)
    if best <= gpu.launch_cycles:
        return result
    for outer, loop in nests.reductions(stmt):
        each = nests.accumulator_bytes(shared_folds(loop))
        counts = [math.ceil(share * gpu.cores / outer.trips) for share in _CHUNKS_FOR_EACH_CORE]
        for length in dict.fromkeys(_chunk_length(loop.trips, count) for count in counts):
            chunks = math.ceil(loop.trips / length)
            if chunks == 1 or chunks * outer.trips * each > max(traffic(stmt), gpu.l2_bytes // 16):
                continue
            split = nests.split(outer, loop, length)
            merges = bottom_up(split.merges, reshape.coalesce)
            merging = max([planner.best(merge).cycles for merge in merges], default=0)
            if (cycles := planner.best(split.main).cycles + gpu.launch_cycles + merging) < best:
                best, result = cycles, (split.main, *merges)
    return result


def _chunk_length(trips: int, count: int) -> int:
    """A long chunk is whole tiles, of any width that suits it."""
    length = math.ceil(trips / count)
    grain = min(2048, 1 << max(0, length.bit_length() - 2))
    return math.ceil(length / grain) * grain


def _joined(parts: Sequence[Part], planner: Planner) -> Iterator[Part]:
    """The parts as one team's, and as one loop if each iteration then needs only its own results."""
    body, level = tuple(stmt for part in parts for stmt in part.body), parts[0].level
    as_team = sum(part.as_team for part in parts)
    yield Part(body, level, as_team, as_team)
    loops = [stmt for stmt in body if isinstance(stmt, For) and stmt.kind is Kind.PARALLEL]
    if len(loops) == len(body) == len(parts) and len({loop.trips for loop in loops}) == 1:
        axis = loops[0].axis
        fused = replace(loops[0], body=tuple(stmt for loop in loops for stmt in reshape.at(loop, axis)))
        passed = [b for b in fused.writes if sum(b in loop.accesses for loop in loops) > 1]
        if all(Stage({}, fused.body).digit(buffer, axis) for buffer in passed):
            yield Part((fused,), level, planner.best(fused).cycles, as_team)


def arrays(body: Body) -> list[Buffer]:
    """The buffers in global memory that `body` uses."""
    local = allocated(body)
    used = dict.fromkeys(buffer for stmt in body for buffer in stmt.accesses)
    return [buffer for buffer in used if buffer not in local and buffer.data is None]


def _within_limit(parts: Sequence[Body]) -> Iterator[list[Body]]:
    launch: list[Body] = []
    used: set[Buffer] = set()
    for part in parts:
        own = set(arrays(part))
        if launch and len(used | own) > MOST_ARRAYS // 2:
            yield launch
            launch, used = [], set()
        launch.append(part)
        used |= own
    yield launch
