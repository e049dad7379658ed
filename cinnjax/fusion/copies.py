"""Removes copies by giving source and target one buffer, wherever the two are never needed at once.

That one rule is what makes updates happen in place, carries stay where they are, results go straight to the
outputs, and outputs take the place of donated inputs.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from cinnjax.fusion.stage import Stage, dependencies
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Check, Store
from cinnjax.ir.rewrite import rename

_Spans = list[tuple[int, int]]


def as_copy(stage: Stage) -> tuple[Buffer, Buffer] | None:
    """Source and target, if the stage is a plain copy."""
    if len(stage.body) == 1 and isinstance(store := stage.body[0], Store) and stage.overwrites:
        source, target = store.value, store.target
        if source.op == "load" and source.args == target.args and source.attr.size == target.attr.size:
            return source.attr, target.attr
    return None


def postpone(stages: Sequence[Stage]) -> list[Stage]:
    """Puts copies as late as they can be, so that other readers of their sources come first."""
    waiting = [set(earlier) for earlier in dependencies(stages)]
    followers = defaultdict(list)
    for n, earlier in enumerate(waiting):
        for other in earlier:
            followers[other].append(n)
    ready = sorted((as_copy(stages[n]) is not None, n) for n, earlier in enumerate(waiting) if not earlier)
    order = []
    while ready:
        _, done = heapq.heappop(ready)
        order.append(stages[done])
        for n in followers[done]:
            waiting[n].remove(done)
            if not waiting[n]:
                heapq.heappush(ready, (as_copy(stages[n]) is not None, n))
    return order


def needed_by(stages: Sequence[Stage], last: Stage) -> tuple[list[Stage], list[Stage]]:
    """The stages that `last` depends on, followed by it; and the others."""
    earlier, needed = dependencies([*stages, last]), {len(stages)}
    for n in reversed(range(len(earlier))):
        if n in needed:
            needed.update(earlier[n])
    others = [stage for n, stage in enumerate(stages) if n not in needed]
    return [*(stage for n, stage in enumerate(stages) if n in needed), last], others


def renamed(stages: Iterable[Stage], names: Mapping[Buffer, Buffer]) -> list[Stage]:
    change = rename(names)

    def one(stage: Stage) -> Stage:
        overwrites = [names.get(buffer, buffer) for buffer in stage.overwrites]
        return replace(stage.rewritten(change), overwrites=overwrites)

    return [one(stage) if any(buffer in names for buffer in stage.accesses) else stage for stage in stages]


def _lives(
    stages: Sequence[Stage], given: Collection[Buffer], wanted: Collection[Buffer]
) -> dict[Buffer, _Spans]:
    """When each buffer that we may write holds something. Stage n reads at time 2n and writes at 2n + 1.

    Only a stage that reads each element just where it writes is done with it before the write.
    """
    lives = {buffer: [(-1, -1)] for buffer in given}
    for n, stage in enumerate(stages):
        is_map = len(stage.body) == 1 and isinstance(stage.body[0], Store) and bool(stage.overwrites)
        if isinstance(stage.body[0], Check):  # the loop may end here, with its carries as its results
            lives.update({buffer: [(-1, 2 * n + 1)] for buffer in given})
        for buffer, offsets in stage.accesses.items():
            if buffer in stage.overwrites or (buffer in stage.writes and buffer not in lives):
                lives.setdefault(buffer, []).append((2 * n + 1, 2 * n + 1))
            elif buffer in lives:
                in_step = is_map and [offsets] == list(stage.writes.values())
                lives[buffer][-1] = lives[buffer][-1][0], 2 * n + (not in_step)
    for buffer in wanted:
        if buffer in lives:
            lives[buffer][-1] = lives[buffer][-1][0], 2 * len(stages)
    return lives


def coalesce(
    stages: Sequence[Stage],
    given: Collection[Buffer],
    wanted: Collection[Buffer],
    reusable: Sequence[tuple[Buffer, Buffer]],
) -> tuple[list[Stage], dict[Buffer, Buffer]]:
    """The stages that remain, and the new names of buffers.

    `given` buffers hold values at the start and may be overwritten; `wanted` ones must hold them at the end.
    Both are known outside by name, so two of them may become one only if they are a `reusable` pair.
    """
    pinned = {buffer: [buffer] for buffer in (*given, *wanted)}
    allowed, parents = set(reusable), dict[Buffer, Buffer]()

    def find(buffer: Buffer) -> Buffer:
        while buffer in parents:
            buffer = parents[buffer]
        return buffer

    def does_nothing(stage: Stage) -> bool:
        pair = as_copy(stage)
        return not stage.body or (pair is not None and find(pair[0]) is find(pair[1]))

    stages = [stage for stage in stages if not does_nothing(stage)]
    lives = _lives(stages, given, wanted)
    taken: set[Buffer] = set()  # inputs and outputs that have a partner
    for pair in itertools.chain(filter(None, map(as_copy, stages)), filter(taken.isdisjoint, reusable)):
        keep, drop = sorted(map(find, pair), key=lambda buffer: (buffer not in given, buffer not in pinned))
        if keep is drop or keep not in lives or drop not in lives:
            continue
        if drop in pinned and (*pinned[keep], *pinned[drop]) not in allowed:
            continue
        if all(a[1] < b[0] or b[1] < a[0] for a in lives[keep] for b in lives[drop]):
            parents[drop] = keep
            lives[keep] += lives.pop(drop)
            if drop in pinned:
                pinned[keep] += pinned[drop]
                taken.update(pinned[keep])
    names = {buffer: find(buffer) for buffer in parents}
    return renamed([stage for stage in stages if not does_nothing(stage)], names), names


def into_outputs(
    stages: Sequence[Stage], outputs: Collection[Buffer], reusable: Sequence[tuple[Buffer, Buffer]]
) -> tuple[list[Stage], dict[Buffer, Buffer]]:
    """`coalesce` for a whole group. An input is written only if it ends as an output.

    XLA learns of a write only through that alias. Without one, the input may still be the caller's array.
    """
    while True:
        inputs = dict(reusable).keys()
        result, names = coalesce(stages, inputs, outputs, reusable)
        written = {buffer for stage in result for buffer in stage.writes}
        stray = (written & inputs) - {names.get(output) for output in outputs}
        if not stray:
            return result, names
        reusable = [pair for pair in reusable if pair[0] not in stray]
