"""The CPU's schedule. From the outside in, a loop may go to threads, be cut into blocks and get lanes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import F32
from cinnjax.ir.expr import axis
from cinnjax.ir.loops import (
    Alloc,
    Body,
    For,
    Kind,
    Program,
    Stmt,
    While,
    bottom_up,
    loops,
    rewritten,
    with_bodies,
)
from cinnjax.ir.rewrite import substitute
from cinnjax.ir.uniformity import Uniformity
from cinnjax.schedule import products, reshape
from cinnjax.schedule.columns import by_columns
from cinnjax.schedule.cost import Planner, traffic
from cinnjax.schedule.lanes import Tail, Tiling, in_lanes
from cinnjax.schedule.privatise import Shared, longest_chain, privatise, shared_folds
from cinnjax.schedule.tiling import choose_tiling
from cinnjax.schedule.transpose import through_tiles
from cinnjax.schedule.unroll import unroll
from cinnjax.target import Cpu

# Work is counted in instructions. Moving this many bytes to or from the outer caches takes as long as one.
BYTES_PER_INSTRUCTION = 8

# The least work for which threads pay, and for which they pay when they are likely to be awake already.
_WORTH_WAKING, _WORTH_SHARING = 80_000, 24_000

# More chunks balance the threads better. Each must repay its start, and the merging of its partial results.
_MOST_CHUNKS, _LEAST_CHUNK, _MERGE_SHARE = 64, 10_000, 0.05

# The work of clearing and merging one partial result. Two chunks pay with so many times all of it.
_MERGE, _TWO_CHUNKS_PAY = 2, 8

# A loop with fewer trips than this leaves the threads to a loop inside it that has this much work.
_FEW_CHUNKS, _AMPLE_WORK = 8, 8 * _WORTH_SHARING

# A float32 sum adds at most about this many items to one accumulator.
_LONGEST_SUM = 256

# A loop is cut where its sources change only if that leaves this share of its cost, in so few pieces.
_PARTITION_GAIN, _MOST_PIECES = 0.85, 9

# Accumulators of up to so many vectors get buffers of their own, which can live in registers, if their loop
# has more than so many trips.
_REGISTERS, _FEW_TRIPS = 16, 4


def schedule(program: Program, cpu: Cpu) -> list[Body]:
    """Each of the statements, scheduled."""
    scheduler = _Scheduler(cpu, Planner(cpu.vector_bits), {*program.inputs, *program.outputs})
    temporaries = {stmt.buffer for stmt in program.body if isinstance(stmt, Alloc)}
    scheduled, worth = [], _WORTH_WAKING
    for stmt in program.body:
        body = by_columns(stmt, scheduler.planner)
        for step in (reshape.coalesce, scheduler.partition, reshape.coalesce):
            body = bottom_up(body, step)
        body = unroll(scheduler.body(body, worth), temporaries)
        scheduled.append(body)
        if any(loop.kind is Kind.CHUNKS for loop in loops(body)):
            worth = _WORTH_SHARING
    return scheduled


@dataclass(frozen=True, slots=True)
class _Scheduler:
    """Its methods go from the outside in: `loop`, `in_chunks`, `in_blocks`, `in_registers`.

    `worth` is the least work that is shared among threads at that point, and infinite inside a chunk.
    `has_lanes` says that a loop further out has taken the lanes.
    """

    cpu: Cpu
    planner: Planner
    arguments: set[Buffer]

    def partition(self, stmt: Stmt) -> Body:
        """Cuts a loop where its sources change, if that pays."""
        if not isinstance(stmt, For) or stmt.kind is Kind.PRODUCT:
            return (stmt,)
        cuts = reshape.breakpoints(stmt)
        # With nothing left of an ordered loop, the one around it could get lanes, and they would reorder it.
        vanishes = stmt.kind is Kind.ORDERED and len(cuts) + 1 == stmt.trips
        if vanishes or not 0 < len(cuts) < _MOST_PIECES:
            return (stmt,)
        cut = reshape.pieces(stmt, cuts)
        return cut if self.planner.cost(cut) < _PARTITION_GAIN * self.planner.plan(stmt).cost else (stmt,)

    def body(self, body: Body, worth: float = math.inf, has_lanes: bool = False) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For):
                result += self.loop(stmt, worth, has_lanes)
            else:
                inner = _when_awake(worth) if isinstance(stmt, While) else worth
                result.append(with_bodies(stmt, partial(self.body, worth=inner, has_lanes=has_lanes)))
        return tuple(result)

    def work(self, loop: For) -> float:
        return self.planner.plan(loop).cost + traffic(loop) / BYTES_PER_INSTRUCTION

    def loop(self, loop: For, worth: float, has_lanes: bool) -> Body:
        if loop.kind is Kind.PRODUCT:
            return products.in_registers(loop, self.cpu, has_lanes)
        shares = worth < math.inf and loop.kind <= Kind.REDUCTION and self.work(loop) >= worth
        width = 1 if has_lanes else self.planner.plan(loop).width
        tiling = choose_tiling(loop, width, shares, self.cpu) if width > 1 else None
        if shares and (shared := self.in_chunks(loop, tiling)):
            return shared
        return self.in_blocks(loop, tiling, _when_awake(worth), has_lanes)

    def in_chunks(self, loop: For, tiling: Tiling | None) -> Body:
        """The loop shared among threads, or nothing if that does not pay."""
        loop = loop if tiling else self.lengthened(loop)
        grain = tiling.lanes if tiling else 1
        grains = math.ceil(loop.trips / grain)
        if not tiling and grains < _FEW_CHUNKS and any(map(self.shares_well, loop.body)):
            return ()
        if not (count := self.chunks(loop, grains)):
            return ()
        loop, rest = _whole_tiles(loop, tiling)
        outer, inner = reshape.blocks(loop, grain * math.ceil(grains / count))
        own = privatise(inner.body, shared_folds(inner), outer.axis)
        task = self.body(own.start) + self.in_blocks(replace(inner, body=own.body), tiling)
        chunk = axis(outer.axis.extent, "chunk")
        merges = rewritten(own.merge, substitute({outer.axis: chunk}))
        after = (*(For(chunk, (merge,), Kind.REDUCTION) for merge in merges), *rest)
        return (*own.allocs, replace(outer, body=task, kind=Kind.CHUNKS), *self.body(after))

    def lengthened(self, loop: For) -> For:
        """A short parallel loop takes in those inside it that have no lanes, so that it makes more chunks."""
        while loop.kind is Kind.PARALLEL and loop.trips < _MOST_CHUNKS:
            inner = reshape.only_loop(loop.body)
            if not inner or inner.kind is not Kind.PARALLEL or self.planner.plan(inner).width > 1:
                break
            loop = reshape.collapse(loop, inner)
        return loop

    def shares_well(self, stmt: Stmt) -> bool:
        if not isinstance(stmt, For) or stmt.kind > Kind.REDUCTION:
            return False
        return stmt.trips >= _MOST_CHUNKS and self.work(stmt) >= _AMPLE_WORK

    def chunks(self, loop: For, grains: int) -> int:
        """A power of two, or 0. It ignores the number of threads, so that cannot change a result."""
        work = self.work(loop)
        merging = _MERGE * sum(found.size * len(found.fold.accumulators) for found in shared_folds(loop))
        affordable = max(_MERGE_SHARE * work / (merging + 1), 2 if work > _TWO_CHUNKS_PAY * merging else 0)
        count = min(_MOST_CHUNKS, grains, work / _LEAST_CHUNK, affordable)
        return 1 << int(math.log2(count)) if count >= 2 else 0

    def in_blocks(
        self, loop: For, tiling: Tiling | None, worth: float = math.inf, has_lanes: bool = False
    ) -> Body:
        """Cuts a long sum into blocks, each with its own accumulators, so that it does not drift."""
        sums = _drifting(loop)
        chain = longest_chain(loop.body, sums, 2 * _LONGEST_SUM)
        length = (tiling.lanes if tiling else 1) * max(1, _LONGEST_SUM // chain)
        if not sums or loop.trips <= 2 * length:
            return self.in_registers(loop, tiling, worth, has_lanes)
        loop, rest = _whole_tiles(loop, tiling) if not loop.span else (loop, ())
        outer, inner = reshape.blocks(loop, length)
        own = privatise(inner.body, _drifting(inner))
        block = self.in_registers(replace(inner, body=own.body), tiling, worth, has_lanes, promote=False)
        start, merge = (self.body(part, has_lanes=has_lanes) for part in (own.start, own.merge))
        outer = replace(outer, body=(*own.allocs, *start, *block, *merge), kind=Kind.SERIAL)
        return (outer, *self.body(rest, has_lanes=has_lanes))

    def in_registers(
        self, loop: For, tiling: Tiling | None, worth: float, has_lanes: bool, promote: bool = True
    ) -> Body:
        """Gives the loop its lanes. Without them, it may `promote` its accumulators to small buffers."""
        if tiling:
            return in_lanes(loop, tiling, partial(self.for_one_lane, lanes=tiling.lanes))
        promotes = promote and loop.kind is Kind.REDUCTION and loop.trips > _FEW_TRIPS
        own = privatise(loop.body, list(filter(self.is_promotable, shared_folds(loop))) if promotes else [])
        start, merge = (self.body(part, has_lanes=has_lanes) for part in (own.start, own.merge))
        return (*own.allocs, *start, replace(loop, body=self.body(own.body, worth, has_lanes)), *merge)

    def for_one_lane(self, loop: For, lanes: int) -> Body:
        body = self.body(loop.body, has_lanes=True)
        return through_tiles(body, Uniformity(loop.axis, body), self.cpu.l1_bytes // 2 // lanes)

    def is_promotable(self, found: Shared) -> bool:
        """Whether the accumulators fit in registers, and LLVM would not put them there by itself."""
        fits = found.size <= _REGISTERS * self.cpu.vector_bits // F32.bits and not found.scatters
        buffers = [total.attr for total in found.fold.accumulators]
        return fits and any(buffer.size > found.size or buffer in self.arguments for buffer in buffers)


def _when_awake(worth: float) -> float:
    """Inside a loop, the threads are still awake from the trip before."""
    return min(worth, _WORTH_SHARING) if worth < math.inf else worth


def _drifting(loop: For) -> list[Shared]:
    folds = shared_folds(loop) if loop.kind is Kind.REDUCTION else []
    return [found for found in folds if found.fold.combiner.drifts and not found.scatters]


def _whole_tiles(loop: For, tiling: Tiling | None) -> tuple[For, Body]:
    """The loop without its short last tile, if that is to have its own code; and that tile."""
    rest = loop.axis.extent % tiling.lanes if tiling and tiling.tail is Tail.OWN_CODE else 0
    if not rest:
        return loop, ()
    (main,) = reshape.piece(loop, 0, loop.axis.extent - rest)
    assert isinstance(main, For)
    return main, reshape.piece(loop, loop.axis.extent - rest, loop.axis.extent)
