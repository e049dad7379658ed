"""The CPU's schedule. From the outside in, a loop may go to threads, be cut into blocks, and get the lanes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import axis
from cinnjax.ir.loops import (
    Alloc,
    Body,
    Fold,
    For,
    Kind,
    Program,
    Stmt,
    While,
    bottom_up,
    rewritten,
    statements,
    with_bodies,
)
from cinnjax.ir.rewrite import substitute
from cinnjax.ir.uniformity import Uniformity
from cinnjax.schedule import products, reshape
from cinnjax.schedule.columns import by_columns
from cinnjax.schedule.cost import Planner, gathers, size, traffic
from cinnjax.schedule.lanes import Tail, Tiling, can_overlap, in_lanes, waste
from cinnjax.schedule.privatise import privatise, shared_folds
from cinnjax.schedule.transpose import runs, through_tiles
from cinnjax.schedule.unroll import unroll
from cinnjax.target import Cpu

# Work is counted in instructions. Moving this many bytes to or from the outer caches takes as long as one.
BYTES_PER_INSTRUCTION = 8

# The least work for which threads pay, and for which they pay when they are likely to be awake already.
_WORTH_WAKING, _WORTH_SHARING = 80_000, 24_000

# More chunks balance the threads better. Each must repay its start, and the merging of its partial results.
_MOST_CHUNKS, _LEAST_CHUNK, _MERGE_SHARE = 64, 10_000, 0.05

# A float32 sum adds at most about this many items to one accumulator.
_LONGEST_SUM = 256

# Code size, in instructions, that interleaving vectors and a separate tail may each lead to.
_INTERLEAVED_SIZE, _TAIL_SIZE = 700, 160

# A loop is cut where its sources change only if that leaves this share of its cost, in so few pieces.
_PARTITION_GAIN, _MOST_PIECES = 0.85, 9

# Accumulators of up to so many vectors are given buffers of their own, which can live in registers.
_REGISTERS = 16


def schedule(program: Program, cpu: Cpu) -> list[Body]:
    """Each of the statements, scheduled."""
    scheduler = _Scheduler(cpu, Planner(cpu.vector_bits), {*program.inputs, *program.outputs})
    scheduled, awake = [], False
    temporaries = [stmt.buffer for stmt in program.body if isinstance(stmt, Alloc)]
    for stmt in program.body:
        tidy = by_columns(stmt, scheduler.planner)
        tidy = bottom_up(bottom_up(tidy, reshape.coalesce), scheduler.partition)
        tidy = bottom_up(tidy, reshape.coalesce)
        scheduled.append(
            unroll(scheduler.body(tidy, _WORTH_SHARING if awake else _WORTH_WAKING), temporaries)
        )
        awake = awake or any(isinstance(s, For) and s.kind is Kind.CHUNKS for s in statements(scheduled[-1]))
    return scheduled


@dataclass(frozen=True, slots=True)
class _Scheduler:
    """`worth` is the least work that is shared among threads at this point."""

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
                inner = min(worth, _WORTH_SHARING) if isinstance(stmt, While) and worth < math.inf else worth
                result.append(with_bodies(stmt, lambda b: self.body(b, inner, has_lanes)))  # noqa: B023
        return tuple(result)

    def work(self, loop: For) -> float:
        return self.planner.plan(loop).cost + traffic(loop) / BYTES_PER_INSTRUCTION

    def loop(self, loop: For, worth: float, has_lanes: bool) -> Body:
        if loop.kind is Kind.PRODUCT:
            return products.in_registers(loop, self.cpu, has_lanes)
        shares = worth < math.inf and loop.kind <= Kind.REDUCTION and self.work(loop) >= worth
        tiling = None if has_lanes else self.tiling(loop, shares)
        if shares and (shared := self.in_chunks(loop, tiling)):
            return shared
        return self.in_blocks(
            loop, tiling, min(worth, _WORTH_SHARING) if worth < math.inf else worth, has_lanes
        )

    def tiling(self, loop: For, shares: bool) -> Tiling | None:
        """Several vectors at once hide latency, which matters most where a loop carries a value."""
        width, trips = self.planner.plan(loop).width, loop.trips
        if width == 1:
            return None
        carries = any(isinstance(s, Fold | For | While) for s in statements(loop.body))
        lanes = Uniformity(loop.axis, loop.body)
        code = size(loop.body) + 3 * width * gathers(loop, lanes)
        private = sum(buffer.bytes for buffer in lanes.varying)
        tiles = sum(run.bytes for run in runs(loop.body, lanes) if run.is_reused or run.length <= 4 * width)
        private += sum(4 * found.size for found in shared_folds(loop) if not found.scatters)
        vectors = 4 if carries or code > 40 else 2
        while vectors > 1 and (
            vectors * code > _INTERLEAVED_SIZE
            or vectors * width * private > self.cpu.l2_bytes / 8
            or vectors * width * tiles > self.cpu.l1_bytes / 2
            or (shares and trips < 4 * vectors * width)
            or (vectors * code > _TAIL_SIZE and waste(trips, vectors * width) > 1.1 * waste(trips, width))
        ):
            vectors //= 2
        if (
            not loop.span
            and not shares
            and trips <= 8 * width
            and math.ceil(trips / width) * code <= _TAIL_SIZE
        ):
            vectors = math.ceil(trips / width)
        count = vectors * width
        if can_overlap(loop) and trips >= count and waste(trips, count) <= 1.1 * waste(trips, width):
            return Tiling(count, width, Tail.OVERLAPS)
        return Tiling(count, width, Tail.OWN_CODE if vectors * code <= _TAIL_SIZE else Tail.MASKED)

    def in_chunks(self, loop: For, tiling: Tiling | None) -> Body:
        """Chunks depend on the loop alone, so that the result has the same bits with any number of threads."""
        while not tiling and loop.kind is Kind.PARALLEL and loop.trips < _MOST_CHUNKS:
            inner = reshape.only_loop(loop.body)
            if not inner or inner.kind is not Kind.PARALLEL or self.planner.plan(inner).width > 1:
                break
            loop = reshape.collapse(loop, inner)
        grain, work, folds = tiling.lanes if tiling else 1, self.work(loop), shared_folds(loop)
        grains = math.ceil(loop.trips / grain)
        if not tiling and grains < 8 and any(self.shares_well(stmt) for stmt in loop.body):
            return ()
        merging = (
            sum(found.size * len(found.fold.accumulators) for found in folds) * 16 / BYTES_PER_INSTRUCTION
        )
        count = min(
            _MOST_CHUNKS,
            grains,
            work / _LEAST_CHUNK,
            max(_MERGE_SHARE * work / (merging + 1), 2 * (work > 8 * merging)),
        )
        if count < 2:
            return ()
        loop, rest = _whole_tiles(loop, tiling)
        outer, inner = reshape.blocks(loop, grain * math.ceil(grains / (1 << int(math.log2(count)))))
        own = privatise(inner.body, shared_folds(inner), outer.axis)
        task = self.body(own.start) + self.in_blocks(replace(inner, body=own.body), tiling)
        chunk = axis(outer.axis.extent, "chunk")
        merges = tuple(
            For(chunk, rewritten([s], substitute({outer.axis: chunk})), Kind.REDUCTION) for s in own.merge
        )
        return (*own.allocs, replace(outer, body=task, kind=Kind.CHUNKS), *self.body(merges + rest))

    def shares_well(self, stmt: Stmt) -> bool:
        is_wide = isinstance(stmt, For) and stmt.kind <= Kind.REDUCTION and stmt.trips >= _MOST_CHUNKS
        return is_wide and isinstance(stmt, For) and self.work(stmt) >= 8 * _WORTH_SHARING

    def in_blocks(
        self, loop: For, tiling: Tiling | None, worth: float = math.inf, has_lanes: bool = False
    ) -> Body:
        """Cuts a long sum into blocks, each with its own accumulators, so that it does not drift."""
        grain = tiling.lanes if tiling else 1
        sums = (
            [s for s in shared_folds(loop) if s.fold.combiner.drifts and not s.scatters]
            if loop.kind is Kind.REDUCTION
            else []
        )
        length = grain * max(1, _LONGEST_SUM // max([_chain(loop.body, s.fold) for s in sums], default=1))
        if not sums or loop.trips <= 2 * length:
            return self.in_registers(loop, tiling, worth, has_lanes)
        loop, rest = _whole_tiles(loop, tiling) if not loop.span else (loop, ())
        outer, inner = reshape.blocks(loop, length)
        own = privatise(
            inner.body, [s for s in shared_folds(inner) if s.fold.combiner.drifts and not s.scatters]
        )
        block = self.in_registers(replace(inner, body=own.body), tiling, worth, has_lanes, promote=False)
        start, merge = (self.body(part, has_lanes=has_lanes) for part in (own.start, own.merge))
        outer = replace(outer, body=(*own.allocs, *start, *block, *merge), kind=Kind.SERIAL)
        return (outer, *self.body(rest, has_lanes=has_lanes))

    def in_registers(
        self, loop: For, tiling: Tiling | None, worth: float, has_lanes: bool, promote: bool = True
    ) -> Body:
        if tiling:
            longest = self.cpu.l1_bytes // 2 // tiling.lanes

            def finish(loop: For) -> Body:
                body = self.body(loop.body, has_lanes=True)
                return through_tiles(body, Uniformity(loop.axis, body), longest)

            return in_lanes(loop, tiling, finish)
        folds = [
            found
            for found in (
                shared_folds(loop) if promote and loop.kind is Kind.REDUCTION and loop.trips > 4 else ()
            )
            if found.size <= _REGISTERS * self.cpu.vector_bits // 32
            and not found.scatters
            and any(
                total.attr.size > found.size or total.attr in self.arguments
                for total in found.fold.accumulators
            )
        ]
        own = privatise(loop.body, folds)
        start, merge = (self.body(part, has_lanes=has_lanes) for part in (own.start, own.merge))
        return (*own.allocs, *start, replace(loop, body=self.body(own.body, worth, has_lanes)), *merge)


def _whole_tiles(loop: For, tiling: Tiling | None) -> tuple[For, Body]:
    """The loop without its short last tile, if that is to have its own code; and that tile."""
    rest = loop.axis.extent % tiling.lanes if tiling and tiling.tail is Tail.OWN_CODE else 0
    if not rest:
        return loop, ()
    (main,) = reshape.piece(loop, 0, loop.axis.extent - rest)
    assert isinstance(main, For)
    return main, reshape.piece(loop, loop.axis.extent - rest, loop.axis.extent)


def _chain(body: Body, fold: Fold) -> int:
    """How many items one run of `body` adds to each of the fold's accumulators, unless a block ends first."""
    for stmt in body:
        if fold.accumulators[0].attr in stmt.writes:
            repeats = isinstance(stmt, For) and stmt.axis not in fold.accumulators[0].args[0].axes
            trips = stmt.trips if repeats and isinstance(stmt, For) and stmt.trips <= 2 * _LONGEST_SUM else 1
            return trips * max([_chain(inner, fold) for inner in stmt.bodies], default=1)
    return 1
