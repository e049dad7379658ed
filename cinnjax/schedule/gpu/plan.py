"""The GPU's schedule: each launch as a loop over blocks around a loop over threads, around one thread's code.

A nest's independent iterations are its *items*. Each goes to a *team*: a thread, part of a warp, or a block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from cinnjax.errors import Declined
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import ZERO, clamp
from cinnjax.ir.loops import Alloc, Body, For, If, Kind, Program, Stmt, allocated, bottom_up, rewritten
from cinnjax.ir.rewrite import rewriter
from cinnjax.schedule.gpu import nests
from cinnjax.schedule.gpu import thread as gpu_thread
from cinnjax.schedule.gpu.collectives import Team
from cinnjax.schedule.gpu.cost import WIDTHS, Plan, Planner, describe
from cinnjax.schedule.gpu.jam import Jam
from cinnjax.schedule.gpu.launches import MOST_ARRAYS, arrays, pack
from cinnjax.schedule.gpu.statements import VECTOR_BYTES, WARP, Barrier
from cinnjax.schedule.gpu.team import in_team
from cinnjax.target import Gpu

# The threads of a block whose teams are no wider than a warp: a warp for each of a core's schedulers.
_USUAL_BLOCK = 128

# A kernel may declare 48 KB of shared memory. Temporaries get this much, and the rest is for merging warps.
_SHARED_BYTES = 40 << 10

_MOST_BLOCKS = (1 << 31) - 1


@dataclass(frozen=True, slots=True)
class Launch:
    """Each of `blocks` has the buffers `shared`, and each of its `threads` runs `body`."""

    blocks: Expr
    threads: Expr
    shared: tuple[Buffer, ...]
    body: Body
    schedule: str
    cycles: float
    bytes_moved: int

    @property
    def loop(self) -> For:
        return For(
            self.blocks, (*map(Alloc, self.shared), For(self.threads, self.body, Kind.LANES)), Kind.CHUNKS
        )


def choose(program: Program, gpu: Gpu) -> list[list[Plan]]:
    """The plan for each part of each launch. A launch's costliest team sets the size of its blocks."""
    planner, launches = Planner(gpu), []

    def best(body: Body, widths: Sequence[int]) -> Plan:
        if len(body) == 1:
            return planner.best(body[0], widths)
        items = nests.single(body)
        return min([planner.plan(items, width) for width in widths], key=lambda plan: plan.cycles)

    for parts in pack(program, planner):
        plans = [best(part, WIDTHS) for part in parts]
        if wide := [plan for plan in plans if plan.width > WARP]:
            block = max(wide, key=lambda plan: plan.cycles).width
            widths = [width for width in WIDTHS if width <= WARP or width == block]
            plans = [
                plan if plan.width in widths else best(part, widths)
                for part, plan in zip(parts, plans, strict=True)
            ]
        launches.append(plans)
    return launches


def cycles(plans: Sequence[Plan], gpu: Gpu) -> float:
    """Parts with few threads run beside the others, and those that fill the GPU take turns."""
    shares = [min(1, plan.teams * plan.width / (gpu.cores * _USUAL_BLOCK)) * plan.cycles for plan in plans]
    return gpu.launch_cycles + max(sum(shares), *[plan.cycles for plan in plans])


def launch(plans: Sequence[Plan], gpu: Gpu) -> Launch:
    widest = max(plan.width for plan in plans)
    needed = max(plan.teams * plan.width for plan in plans)
    threads = axis(widest if widest > WARP else min(_USUAL_BLOCK, math.ceil(needed / WARP) * WARP), "thread")
    counts = [math.ceil(plan.teams * plan.width / threads.extent) for plan in plans]
    blocks, start = axis(sum(counts), "block"), 0
    if blocks.extent > _MOST_BLOCKS:
        raise Declined(f"it would need {blocks.extent} blocks, and a launch has at most {_MOST_BLOCKS}")
    shared: list[Buffer] = []
    body: Body = ()
    for plan, count in zip(plans, counts, strict=True):
        code = _part(plan, clamp(blocks - start, 0, count - 1), threads, shared)
        body += _guarded((blocks >= start) & (blocks < start + count), code)
        start += count
    moved = sum(plan.items.traffic for plan in plans)
    notes = "; ".join(dict.fromkeys(describe(plan) for plan in sorted(plans, key=lambda plan: -plan.cycles)))
    result = Launch(blocks, threads, tuple(shared), body, notes, cycles(plans, gpu), moved)
    if (count := len(arrays((result.loop,)))) > MOST_ARRAYS:
        raise Declined(f"one kernel would use {count} arrays, and its parameters hold {MOST_ARRAYS}")
    return result


def _part(plan: Plan, block: Expr, thread: Expr, shared: list[Buffer]) -> Body:
    """One thread's code. What it needs of shared memory is added to `shared`."""
    loop, width, each_block = plan.items.loop, plan.width, thread.extent // plan.width
    number = block * each_block + thread // width
    body, moves = loop.body, dict[Buffer, Callable[[Expr], Expr]]()
    if width > 1:
        team = Team(width, thread % width)
        code = in_team(body, plan.spreads, team)
        body = code.body
        for buffer in sorted(code.common, key=lambda buffer: buffer.bytes):
            if sum(b.bytes + VECTOR_BYTES for b in shared) + buffer.bytes * each_block <= _SHARED_BYTES:
                shared.append(replace(buffer, size=buffer.size * each_block, name="shared"))
                moves[buffer] = _slice(shared[-1], thread // width * buffer.size, 1)
            else:
                scratch = replace(buffer, size=buffer.size * plan.teams, name="scratch")
                moves[buffer] = _slice(scratch, number * buffer.size, 1)
        shared += team.staging.values()
    values = [number * plan.vector + n for n in range(plan.vector)] if loop.trips > 1 else [ZERO]
    body = _moved(body, moves)
    body = gpu_thread.in_registers(Jam(replace(loop, body=body), values)(body))

    # Neighbouring threads have neighbouring elements, as on the stack.
    everyone, own = plan.teams * width, number * width + thread % width
    moves = {
        buffer: _slice(replace(buffer, size=buffer.size * everyone, name="scratch"), own, everyone)
        for buffer in gpu_thread.stack_overflow(body)
    }
    return _guarded(number < plan.teams, _with_barrier_buffers(_moved(body, moves)))


def _slice(buffer: Buffer, start: Expr, stride: int) -> Callable[[Expr], Expr]:
    return lambda offset: buffer[start + offset * stride]


def _moved(body: Body, moves: Mapping[Buffer, Callable[[Expr], Expr]]) -> Body:
    if not moves:
        return body
    move = rewriter(finish=lambda load: moves[load.attr](load.args[0]) if load.attr in moves else load)
    return bottom_up(
        rewritten(body, move), lambda s: [] if isinstance(s, Alloc) and s.buffer in moves else [s]
    )


def _with_barrier_buffers(body: Body) -> Body:
    private = allocated(body)
    written = tuple(dict.fromkeys(b for stmt in body for b in stmt.writes if b not in private))

    def name(stmt: Stmt) -> Body:
        return (replace(stmt, buffers=written) if isinstance(stmt, Barrier) else stmt,)

    return bottom_up(body, name)


def _guarded(condition: Expr, body: Body) -> Body:
    return body if condition.op == "const" else (If(condition, body),)
