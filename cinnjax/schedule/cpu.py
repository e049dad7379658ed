"""The CPU's schedule: applies the transforms that the policy asks for.

From the outside in, a loop may go to threads, be cut into blocks and get lanes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.combiners import LONGEST_SUM
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import ZERO
from cinnjax.ir.loops import (
    Binding,
    Body,
    Dependence,
    For,
    Program,
    Stmt,
    While,
    allocated,
    bottom_up,
    loops,
    rewritten,
    with_bodies,
)
from cinnjax.ir.rewrite import substitute
from cinnjax.ir.uniformity import Uniformity
from cinnjax.policy.cpu.loops import LoopPolicy, Threads
from cinnjax.policy.cpu.register_tiles import register_tile
from cinnjax.policy.cpu.unrolling import unrolls
from cinnjax.transforms.collapse import coalesce, collapse
from cinnjax.transforms.columns import pack_columns
from cinnjax.transforms.owners import Key, find_key, for_owner
from cinnjax.transforms.pack import pack_rows
from cinnjax.transforms.privatise import privatise, shared_folds
from cinnjax.transforms.register_tiles import as_contraction, tile_in_registers
from cinnjax.transforms.split import strip_mine
from cinnjax.transforms.sums import block_sums, drifting
from cinnjax.transforms.unroll import unroll
from cinnjax.transforms.vectorise import Tiling, peel_tail, vectorise


def reshape_loops(program: Program, policy: LoopPolicy) -> Program:
    """Transposes short rows before serial loops, coalesces nests, and cuts loops where sources change."""

    def packed(stmt: Stmt) -> Body:
        if isinstance(stmt, While) or (isinstance(stmt, For) and stmt.dependence is Dependence.SERIAL):
            return pack_columns(stmt, partial(policy.packs_columns, stmt))
        return (stmt,)

    def partitioned(stmt: Stmt) -> Body:
        return policy.partitioned(stmt) if isinstance(stmt, For) and stmt.binding is Binding.NONE else (stmt,)

    def distributed(stmt: Stmt) -> Body:
        return policy.distributed(stmt) if isinstance(stmt, For) and stmt.binding is Binding.NONE else (stmt,)

    def reshaped(body: Body) -> Body:
        body = tuple(new for stmt in body for new in packed(stmt))
        for step in (coalesce, partitioned, distributed, coalesce):
            body = bottom_up(body, step)
        return body

    return program.mapped(reshaped)


def bind_loops(program: Program, policy: LoopPolicy) -> Program:
    binder, threads = _Binder(policy, {*program.inputs, *program.outputs}), Threads.ASLEEP

    def bound(body: Body) -> Body:
        nonlocal threads
        result: Body = ()
        for stmt in body:
            result += (new := binder.body((stmt,), threads))
            threads = Threads.AWAKE if any(loop.binding is Binding.CHUNKS for loop in loops(new)) else threads
        return result

    return program.mapped(bound)


def unroll_loops(program: Program, policy: LoopPolicy) -> Program:
    is_wanted = partial(unrolls, policy.chooser, allocated(program.body))
    return program.mapped(lambda body: unroll(body, is_wanted))


@dataclass(frozen=True, slots=True)
class _Binder:
    """Its methods go from the outside in: `loop`, `in_chunks`, `in_blocks`, `in_registers`.

    `has_lanes` says that a loop further out has taken the lanes.
    """

    policy: LoopPolicy
    arguments: set[Buffer]

    def body(self, body: Body, threads: Threads = Threads.BUSY, has_lanes: bool = False) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For):
                result += self.loop(stmt, threads, has_lanes)
            else:
                inner = _on_later_trips(threads) if isinstance(stmt, While) else threads
                result.append(with_bodies(stmt, partial(self.body, threads=inner, has_lanes=has_lanes)))
        return tuple(result)

    def loop(self, loop: For, threads: Threads, has_lanes: bool) -> Body:
        policy = self.policy
        if loop.binding is Binding.PRODUCT:
            product = as_contraction(loop)
            tile = register_tile(policy.chooser, product, policy.cpu, has_lanes)
            return tile_in_registers(product, tile, partial(self.body, has_lanes=has_lanes))
        key = None if threads is Threads.BUSY else policy.key(loop)
        may_share = threads is not Threads.BUSY and (loop.is_reorderable or key is not None)
        shares = may_share and policy.shares(loop, threads)
        tiling = None if has_lanes else policy.tiling(loop, shares and loop.is_reorderable)
        if shares:
            longer, key = loop, None if tiling else key
            while not tiling and policy.takes_in_inner(longer):
                longer = collapse(longer)
            count = policy.chunks(longer, tiling) if loop.is_reorderable else 1
            if count > 1:
                return self.in_chunks(longer, tiling, count, key)
            if key:
                owner = self.owner(loop, key, 1)
                task = self.for_owner(loop, key, owner)
                return task if owner is ZERO else (For(owner, task, binding=Binding.CHUNKS),)
        return self.in_blocks(loop, tiling, _on_later_trips(threads), has_lanes)

    def in_chunks(self, loop: For, tiling: Tiling | None, count: int, key: Key | None) -> Body:
        """Each chunk has accumulators of its own. Those of a scatter may have several owners."""
        outer, inner, rest = _cut(loop, tiling, count)
        own = privatise(inner.body, shared_folds(inner), outer.axis)
        inner = replace(inner, body=own.body)
        key = find_key(inner) if key else None
        if key and (owner := self.owner(loop, key, outer.trips)) is not ZERO:
            clears = tuple(For(outer.axis, (part,)) for part in own.start)
            start = self.body(bottom_up(clears, coalesce), Threads.AWAKE)
            chunks = collapse(For(outer.axis, (For(owner, self.for_owner(inner, key, owner)),)))
        else:
            start, task = (), self.body(own.start) + self.in_blocks(inner, tiling)
            dependence = tiling.dependence(loop) if tiling and loop.is_parallel else Dependence.PARALLEL
            chunks = replace(outer, body=task, dependence=dependence)
        chunk = axis(outer.axis.extent, "chunk")
        merges = rewritten(own.merge, substitute({outer.axis: chunk}))
        after = [stmt for merge in merges for stmt in self.merged(merge, chunk)]
        return (*own.allocs, *start, replace(chunks, binding=Binding.CHUNKS), *after, *self.body(rest))

    def owner(self, loop: For, key: Key, chunks: int) -> Expr:
        count = self.policy.owners(loop, key, chunks)
        return axis(count, "owner") if count > 1 else ZERO

    def for_owner(self, loop: For, key: Key, owner: Expr) -> Body:
        if owner is not ZERO:
            loop = for_owner(loop, key, owner, self.policy.run_of_rows(key, owner.extent))
        return (replace(loop, body=self.body(loop.body)),)

    def merged(self, merge: Stmt, chunk: Expr) -> Body:
        """Runs `merge` for each `chunk` in turn. Threads may each do so for a part of the results."""

        def in_turn(body: Body) -> Body:
            return (For(chunk, body, Dependence.REDUCTION),) if body else ()

        if isinstance(merge, For) and merge.is_parallel and chunk.extent <= LONGEST_SUM:
            whole = replace(merge, body=in_turn(merge.body))
            if self.policy.shares(whole, Threads.AWAKE):
                tiling = self.policy.tiling(merge, is_shared=True)
                if (count := self.policy.chunks(whole, tiling)) > 1:
                    outer, inner, rest = _cut(merge, tiling, count)
                    task = in_turn(self.in_blocks(inner, tiling))
                    return (replace(outer, body=task, binding=Binding.CHUNKS), *self.body(in_turn(rest)))
        return self.body(in_turn((merge,)))

    def in_blocks(
        self, loop: For, tiling: Tiling | None, threads: Threads = Threads.BUSY, has_lanes: bool = False
    ) -> Body:
        sums = drifting(loop)
        length = self.policy.sum_block(loop, sums, tiling.lanes if tiling else 1) if sums else loop.trips
        if loop.trips <= 2 * length:
            return self.in_registers(loop, tiling, threads, has_lanes)
        loop, rest = peel_tail(loop, tiling)
        block = partial(
            self.in_registers, tiling=tiling, threads=threads, has_lanes=has_lanes, promotes=False
        )
        other = partial(self.body, has_lanes=has_lanes)
        return (block_sums(loop, drifting(loop), length, block, other), *other(rest))

    def in_registers(
        self, loop: For, tiling: Tiling | None, threads: Threads, has_lanes: bool, promotes: bool = True
    ) -> Body:
        """Gives the loop its lanes. Without them, its accumulators may get small buffers of their own."""
        if tiling:
            return vectorise(loop, tiling, partial(self.for_one_lane, lanes=tiling.lanes))
        own = privatise(loop.body, self.policy.promoted(loop, self.arguments) if promotes else [])
        start, merge = (self.body(part, has_lanes=has_lanes) for part in (own.start, own.merge))
        return (*own.allocs, *start, replace(loop, body=self.body(own.body, threads, has_lanes)), *merge)

    def for_one_lane(self, loop: For, lanes: int) -> Body:
        body = self.body(loop.body, has_lanes=True)
        return pack_rows(body, self.policy.row_packing(Uniformity(loop.axis, body), lanes))


def _cut(loop: For, tiling: Tiling | None, count: int) -> tuple[For, For, Body]:
    """An empty loop over up to `count` chunks of whole tiles, the loop over one, and what is left over."""
    grain = tiling.lanes if tiling else 1
    size = grain * math.ceil(math.ceil(loop.trips / grain) / count)
    loop, rest = peel_tail(loop, tiling)
    return (*strip_mine(loop, size), rest)


def _on_later_trips(threads: Threads) -> Threads:
    return Threads.AWAKE if threads is Threads.ASLEEP else threads
