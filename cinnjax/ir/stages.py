"""Stages: statements to run for every value of some axes, in an order that is still open.

They lie between the graph and the loop IR. A loop or branch is one step, whose parts are lists of steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Self

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.combiners import LONGEST_SUM
from cinnjax.ir.dependence import common_stride
from cinnjax.ir.expr import Expr
from cinnjax.ir.folding import TRUE
from cinnjax.ir.index import volume
from cinnjax.ir.loops import (
    Body,
    Check,
    Dependence,
    Fold,
    For,
    If,
    Invoke,
    Program,
    Stmt,
    Store,
    While,
    bound_axes,
    nest,
    rewritten,
    statements,
)
from cinnjax.ir.rewrite import Rewrite, substitute

# So few arms of a branch are tested one after another. More are halved, to keep the nesting shallow.
_FEW_ARMS = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """No old value is needed of what it `overwrites`."""

    overwrites: Collection[Buffer] = ()

    def as_loops(self) -> Body:
        """One way to run it, with nothing fused."""
        raise NotImplementedError

    @cached_property
    def whole(self) -> If:
        """A statement with all of the step's accesses."""
        return If(TRUE, self.as_loops())

    @property
    def reads(self) -> dict[Buffer, list[Expr]]:
        return self.whole.reads

    @property
    def writes(self) -> dict[Buffer, list[Expr]]:
        return self.whole.writes

    @property
    def accesses(self) -> dict[Buffer, list[Expr]]:
        return self.whole.accesses


Steps = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Stage(Step):
    """`setup` runs first, over the parallel axes only. If `in_order`, the other axes keep their order.

    A `partial` one leaves elements to later stages. A matrix product names the axes that number its `blocks`.
    """

    axes: Mapping[Expr, Dependence]
    body: Body
    setup: Body = ()
    in_order: bool = True
    partial: bool = False
    blocks: tuple[Expr, ...] | None = None

    def as_loops(self) -> Body:
        body = self.body
        for axis, dependence in reversed(list(self.axes.items())):
            body = (For(axis, body, dependence),)
        parallel = [axis for axis, dependence in self.axes.items() if dependence is Dependence.PARALLEL]
        return (*nest(parallel, self.setup), *body) if self.setup else body

    @cached_property
    def whole(self) -> If:
        return If(TRUE, (*self.setup, *self.body))

    @cached_property
    def inner_axes(self) -> list[Expr]:
        return bound_axes(self.body)

    @cached_property
    def work(self) -> int:
        """Roughly how many statements it runs."""
        return volume(self.axes) * executed(self.body)

    @property
    def is_long_sum(self) -> bool:
        """Whether it would lose accuracy if its items were added one after another."""
        reduced = [axis for axis, dependence in self.axes.items() if dependence is Dependence.REDUCTION]
        folds = (stmt for stmt in statements(self.body) if isinstance(stmt, Fold))
        return volume([*reduced, *self.inner_axes]) > LONGEST_SUM and any(x.combiner.drifts for x in folds)

    def slice_stride(self, buffer: Buffer, axis: Expr) -> int | None:
        return common_stride(self.accesses[buffer], axis)

    def rewritten(self, expr: Rewrite) -> Stage:
        return replace(self, body=rewritten(self.body, expr), setup=rewritten(self.setup, expr))

    def reindexed(self, old: Expr, value: Expr, new: Sequence[Expr] = ()) -> Stage:
        """With `value` for the axis `old`, whose place the axes `new` take."""

        def places(axis: Expr) -> Sequence[Expr]:
            return new if axis is old else [axis]

        axes = {part: dependence for axis, dependence in self.axes.items() for part in places(axis)}
        blocks = self.blocks and tuple(part for axis in self.blocks for part in places(axis))
        return replace(self.rewritten(substitute({old: value})), axes=axes, blocks=blocks)


@dataclass(frozen=True, eq=False)
class Control(Step):
    """A loop or branch. Of what its `parts` write, only the `results` are seen outside."""

    parts: tuple[Steps, ...]
    results: tuple[Buffer, ...]

    def mapped(self, change: Callable[[Steps], Iterable[Step]]) -> Self:
        return replace(self, parts=tuple(tuple(change(part)) for part in self.parts))


@dataclass(frozen=True, eq=False)
class Repeat(Control):
    """Its parts run before the loop, on each trip, and after it. Without a `counter`, a trip has a `Check`.

    The `carries` are results, or private to it. Each item may have its own copy of the buffers `per_item`.
    """

    counter: Expr | None
    carries: tuple[Buffer, ...]
    per_item: tuple[Buffer, ...]

    def as_loops(self) -> Body:
        return self.around(*map(as_loops, self.parts))

    def around(self, before: Body, trip: Body, after: Body) -> Body:
        loop = While(trip) if self.counter is None else For(self.counter, trip, Dependence.SERIAL)
        return (*before, loop, *after)


@dataclass(frozen=True, eq=False)
class Choice(Control):
    """Runs the first part whose condition holds, or else the last."""

    conditions: tuple[Expr, ...]

    def as_loops(self) -> Body:
        return first_true(self.conditions, [*map(as_loops, self.parts)])


@dataclass(frozen=True, slots=True)
class StagedProgram:
    """`reusable` pairs each donated input with each output that could take its place."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: Steps
    reusable: tuple[tuple[Buffer, Buffer], ...]

    def as_loops(self) -> Program:
        return Program(self.inputs, self.outputs, (as_loops(self.steps),))


def as_loops(steps: Iterable[Step]) -> Body:
    return tuple(stmt for step in steps for stmt in step.as_loops())


def first_true(conditions: Sequence[Expr], arms: Sequence[Body]) -> Body:
    if not conditions:
        return arms[0]
    cut = 1 if len(arms) <= _FEW_ARMS else len(arms) // 2
    early, late = first_true(conditions[: cut - 1], arms[:cut]), first_true(conditions[cut:], arms[cut:])
    return (If(reduce(or_, conditions[:cut]), early, late),)


def as_map(step: Step) -> Store | None:
    """The one statement of a stage that only fills an array."""
    if not isinstance(step, Stage) or len(step.body) != 1 or not step.overwrites or step.partial:
        return None
    return step.body[0] if isinstance(step.body[0], Store) else None


def as_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """Source and target, if the step is a plain copy."""
    if store := as_map(step):
        source, target = store.value, store.target
        if source.op == "load" and source.args == target.args and source.buffer.size == target.buffer.size:
            return source.buffer, target.buffer
    return None


def is_check(step: Step) -> bool:
    return isinstance(step, Stage) and any(isinstance(stmt, Check) for stmt in step.body)


def executed(body: Sequence[Stmt]) -> int:
    """Roughly how many statements a body runs."""
    total = 0
    for stmt in body:
        trips = stmt.trips if isinstance(stmt, For) else 1
        own = math.ceil(stmt.routine.instructions) if isinstance(stmt, Invoke) else 1
        total += trips * sum(map(executed, stmt.bodies)) if stmt.bodies else own
    return total


def dependencies(steps: Sequence[Step | Stmt]) -> list[dict[int, Buffer]]:
    """For each step, the earlier ones that it must follow, each with a buffer that makes it so."""
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = {}
    found = []
    for n, step in enumerate(steps):
        earlier = {}
        for buffer in sorted(step.accesses, key=lambda buffer: buffer.bytes):
            if buffer in writer:
                earlier[writer[buffer]] = buffer
            if buffer in step.writes:
                earlier.update(dict.fromkeys(readers.pop(buffer, ()), buffer))
                writer[buffer] = n
            else:
                readers.setdefault(buffer, []).append(n)
        found.append(earlier)
    return found
