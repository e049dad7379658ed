"""Peels the last values off an axis, in one stage and in all that go through their arrays in step with it.

Blocks that do not divide an axis leave a tail. If only the product had one, it could share no loop with its
neighbours. This way the main parts fuse with each other, and so do the tails.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from cinnjax.fusion.interchange import slicing
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr, axis, const
from cinnjax.ir.loops import Dependence
from cinnjax.ir.rewrite import rewriter
from cinnjax.ir.stages import Choice, Control, Repeat, Stage, StagedProgram, Step, Steps


def shared_buffers(program: StagedProgram) -> set[Buffer]:
    """Those that are known outside one list of steps, and so must keep their layout."""

    def seen(steps: Steps) -> Iterator[Buffer]:
        yield from {buffer for step in steps if isinstance(step, Stage) for buffer in step.accesses}
        for step in steps:
            if isinstance(step, Control):
                yield from (*step.results, *(buffer for part in step.parts for buffer in seen(part)))
            if isinstance(step, Repeat):
                yield from (*step.carries, *step.per_item)
            if isinstance(step, Choice):
                yield from (load.buffer for load in loads(step.conditions))

    counts = Counter([*program.inputs, *program.outputs, *seen(program.steps)])
    return {buffer for buffer, count in counts.items() if count > 1}


def peel(
    steps: Sequence[Step], seed: Stage, along: Expr, count: int, shared: Collection[Buffer]
) -> tuple[dict[Step, tuple[Stage, Stage]], Expr]:
    """For each stage, its first `count` values and the rest; and what `along` is in the first of `seed`.

    for i in 9: t[i] = f(i)         for i in 8: t[i] = f(i);     u[0] = f(8)
    for i in 9: y[i] = g(t[i])  ->  for i in 8: y[i] = g(t[i]);  y[8] = g(u[0])
    """
    users = defaultdict(list)
    for stage in (step for step in steps if isinstance(step, Stage)):
        for buffer in stage.accesses:
            users[buffer].append(stage)
    written = {buffer for step in steps for buffer in step.writes}
    chosen = _spread(seed, along, {buffer: found for buffer, found in users.items() if buffer in written})

    # A temporary that all its users slice alike is split too, so that no main part waits for a tail.
    strides = {}
    for buffer in written.intersection(users).difference(shared):
        found = {
            user.slice_stride(buffer, chosen[user]) if user in chosen else None for user in users[buffer]
        }
        if len(found) == 1 and (stride := found.pop()):
            strides[buffer] = stride
    main, axes = _pieces(chosen, strides, 0, count)
    tails, _ = _pieces(chosen, strides, count, along.extent - count)
    return {stage: (main[stage], tails[stage]) for stage in chosen}, axes[seed]


def _spread(seed: Stage, along: Expr, users: dict[Buffer, list[Stage]]) -> dict[Stage, Expr]:
    """Follows the axis from stage to stage, by the buffers that it slices."""
    chosen, pending = {seed: along}, [seed]
    for stage in pending:
        for buffer in stage.accesses:
            stride = stage.slice_stride(buffer, chosen[stage])
            for user in users.get(buffer, ()) if stride else ():
                own = None if user in chosen else slicing(user, buffer, stride or 0, along.extent)
                if own is not None and _can_peel(user, own):
                    chosen[user] = own
                    pending.append(user)
    return chosen


def _can_peel(stage: Stage, along: Expr) -> bool:
    is_free = stage.axes[along] is Dependence.REDUCTION and not stage.in_order
    return stage.blocks is None and (is_free or stage.axes[along] is Dependence.PARALLEL)


def _pieces(
    chosen: dict[Stage, Expr], strides: dict[Buffer, int], start: int, count: int
) -> tuple[dict[Stage, Stage], dict[Stage, Expr]]:
    """Each stage for `count` values of its axis from `start` on, and its new axis."""
    extent = next(iter(chosen.values())).extent
    own = {x: replace(x, size=math.ceil(x.size / (s * extent)) * count * s) for x, s in strides.items()}

    def moved(load: Expr) -> Expr:
        if load.buffer not in own:
            return load
        (offset,), stride = load.args, strides[load.buffer]
        row = offset // (stride * extent) * count + (offset // stride % extent - start)
        return own[load.buffer][row * stride + offset % stride]

    pieces, axes = {}, {stage: axis(count) if count > 1 else const(0) for stage in chosen}
    for stage, old in chosen.items():
        new = axes[stage]
        piece = stage.reindexed(old, new + start, [new] * (count > 1)).rewritten(rewriter(finish=moved))
        is_started = start > 0 and stage.axes[old] is Dependence.REDUCTION
        fresh = [own.get(x, x) for x in stage.overwrites if x in own or not start]
        pieces[stage] = replace(
            piece, setup=() if is_started else piece.setup, overwrites=fresh, partial=True
        )
    return pieces, axes
