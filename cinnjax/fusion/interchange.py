"""Loop interchange: finds the axes along which a whole loop or branch falls apart into items that never meet.

Those become the axes of its stage, so that each item, or each tile of items, runs the loop by itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.loops import Body, Dependence, If
from cinnjax.ir.stages import Stage
from cinnjax.policy.nests import interchanges
from cinnjax.policy.plan import Chooser

_Choice = dict[Stage, Expr]


def interchange(
    stages: Sequence[Stage], results: Collection[Buffer], per_item: Collection[Buffer], chooser: Chooser
) -> tuple[list[Expr], list[Stage]]:
    """The axes, and the stages without them. Each item has its own copy of the buffers `per_item`."""
    axes: list[Expr] = []
    stages = list(stages)
    while stages and (choice := _Search.of(stages, results, per_item).run(chooser)):
        item = axis(next(iter(choice.values())).extent, "b")
        axes.append(item)
        stages = [
            stage.reindexed(choice[stage], item) if stage in choice else _once(stage, item, results)
            for stage in stages
        ]
    return axes, stages


def _once(stage: Stage, item: Expr, results: Collection[Buffer]) -> Stage:
    """A result that is the same for all items is written by the first."""
    if not any(buffer in results for buffer in stage.writes):
        return stage

    def guarded(body: Body) -> Body:
        return (If(item < 1, body),) if body else ()

    return replace(stage, body=guarded(stage.body), setup=guarded(stage.setup))


@dataclass(frozen=True, slots=True)
class _Search:
    """`users` has the buffers through which items could meet: those that the stages write and pass on."""

    stages: Sequence[Stage]
    users: dict[Buffer, list[Stage]]
    results: Collection[Buffer]
    per_item: Collection[Buffer]

    @staticmethod
    def of(stages: Sequence[Stage], results: Collection[Buffer], per_item: Collection[Buffer]) -> _Search:
        users, written = defaultdict(list), {buffer for stage in stages for buffer in stage.writes}
        for stage in stages:
            for buffer in stage.accesses:
                users[buffer].append(stage)
        passed_on = {buffer for buffer in written if len(users[buffer]) > 1 or buffer in results}
        shared = {buffer: users[buffer] for buffer in passed_on.difference(per_item)}
        return _Search(stages, shared, results, per_item)

    def run(self, chooser: Chooser) -> _Choice | None:
        heaviest = max(self.stages, key=lambda stage: (bool(stage.axes), stage.work))
        for seed in heaviest.axes:
            if (choice := self.spread({}, heaviest, seed)) is None:
                continue
            for stage in self.stages:  # parts of the loop that are not connected to the first
                for other in stage.axes:
                    if stage not in choice and other.extent == seed.extent:
                        choice = self.spread(choice, stage, other) or choice
            rest = [stage for stage in self.stages if stage not in choice]
            own, repeated = (sum(stage.work for stage in some) for some in (choice, rest))
            if all(map(self.can_repeat, rest)) and interchanges(chooser, seed.extent, own, repeated):
                return choice
        return None

    def can_repeat(self, stage: Stage) -> bool:
        """Only the first item writes a shared result, so none may read it, nor what is written with it."""
        if not any(buffer in self.results for buffer in stage.writes):
            return True
        return not any(buffer in user.reads for buffer in stage.writes for user in self.users.get(buffer, ()))

    def spread(self, start: _Choice, stage: Stage, seed: Expr) -> _Choice | None:
        """Follows an axis from stage to stage, by the buffers that it slices. None if items would meet."""
        choice, pending, seen = start | {stage: seed}, [stage], set()
        while pending:
            stage = pending.pop()
            chosen = choice[stage]
            if stage.axes[chosen] is not Dependence.PARALLEL and not any(
                b in self.per_item for b in stage.writes
            ):
                return None
            for buffer, offsets in stage.accesses.items():
                if buffer not in self.users or buffer in seen:
                    continue
                if buffer not in stage.writes and all(chosen not in offset.axes for offset in offsets):
                    continue
                seen.add(buffer)
                if not (stride := stage.slice_stride(buffer, chosen)):
                    return None
                for user in self.users[buffer]:
                    own = slicing(user, buffer, stride, seed.extent)
                    if own is None or choice.get(user, own) is not own:
                        return None
                    if user not in choice:
                        choice[user] = own
                        pending.append(user)
        return choice


def slicing(stage: Stage, buffer: Buffer, stride: int, extent: int) -> Expr | None:
    """The stage's axis that cuts the buffer into these slices."""
    return next(
        (a for a in stage.axes if a.extent == extent and stage.slice_stride(buffer, a) == stride), None
    )
