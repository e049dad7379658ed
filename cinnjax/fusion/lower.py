"""Turns the graph into stages: one for each array that is stored, with the others inlined into them.

Whatever might need a copy gets one here, and `copies.py` removes those that turn out to be needless.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cinnjax.fusion import copies
from cinnjax.fusion.carries import origins, tested
from cinnjax.fusion.inline import Element, inline, whole
from cinnjax.fusion.masks import Unfinished, unfinished
from cinnjax.ir import graph as g
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dependence import slice_stride
from cinnjax.ir.expr import Expr, axis, walk
from cinnjax.ir.folding import FALSE, TRUE
from cinnjax.ir.index import ZERO, Shape, ravel, volume
from cinnjax.ir.liveness import producers, uses
from cinnjax.ir.loops import Body, Check, Dependence, Fold, If, Invoke, Store
from cinnjax.ir.rewrite import Rewrite, rename
from cinnjax.ir.stages import Choice, Repeat, Stage, StagedProgram, Step, Steps
from cinnjax.policy.nests import keeps_in_place
from cinnjax.policy.plan import Chooser


class _Move(NamedTuple):
    target: Buffer
    source: Buffer
    shape: Shape


def to_stages(graph: g.Graph, donated: Sequence[bool], cache_bytes: int, chooser: Chooser) -> StagedProgram:
    makers, used = producers(graph.nodes), uses(graph)
    flags = {node: unfinished(node, makers, used) for node in graph.nodes if isinstance(node, g.Loop)}
    # Items that share one test run their loop together, so they gain nothing from carries of their own.
    older = origins(graph, {x for loop, found in flags.items() if not found for x in tested(loop, makers)})
    inlining = inline(
        graph, [found.flags for found in flags.values() if found], {*older.values()}, cache_bytes, chooser
    )
    nodes = defaultdict(list)
    for node in graph.nodes:
        if node not in inlining.inlined:
            nodes[node.scope].append(node)
    unstored = {result for node in inlining.inlined for result in node.results}
    lowering = _Lowering(nodes, unstored, inlining.resolve, inlining.element, older, flags, used, chooser)

    outputs = [Buffer(x.dtype, x.size, f"out{n}") for n, x in enumerate(graph.outputs)]
    moves = [move for move in map(_Move, outputs, graph.outputs, graph.output_shapes) if move.target.size]
    steps = copies.postpone([*lowering.steps(graph.scope), *[lowering.copy(*move) for move in moves]])
    return StagedProgram(
        graph.inputs, tuple(outputs), tuple(steps), tuple(_reusable(graph, donated, outputs))
    )


def _reusable(graph: g.Graph, donated: Sequence[bool], outputs: list[Buffer]) -> list[tuple[Buffer, Buffer]]:
    """Each donated input with each output that could take its place."""
    alike = defaultdict(list)
    for x, kind in itertools.compress(zip(graph.inputs, graph.input_types, strict=True), donated):
        alike[kind].append(x)
    return [
        (x, y) for y, kind in zip(outputs, graph.output_types, strict=True) if y.size for x in alike[kind]
    ]


@dataclass(frozen=True, slots=True)
class _Lowering:
    """`nodes` are the stored ones of each scope. `origins` is from `carries.py`."""

    nodes: dict[g.Scope, list[g.Node]]
    unstored: Collection[Buffer]
    resolve: Rewrite
    element: Element
    origins: dict[Buffer, Buffer]
    flags: dict[g.Loop, Unfinished | None]
    used: Collection[Buffer]
    chooser: Chooser

    def steps(self, scope: g.Scope) -> list[Step]:
        found: list[Step] = []
        for node in self.nodes[scope]:
            match node:
                case g.Compute(results=(result,), shape=shape):
                    found.append(_fill(result, shape, self.resolve(self.element(node, whole(shape)))))
                case g.Reduce() | g.Prefix():
                    found.append(self.reduction(node))
                case g.Update():
                    found += self.update(node)
                case g.Extern():
                    found += self.extern(node)
                case g.Loop():
                    found += self.loop(node)
                case g.Branch():
                    found += self.branch(node)
        return found

    def copy(self, target: Buffer, source: Buffer, shape: Shape) -> Stage:
        return _fill(target, shape, self.resolve(source[whole(shape)]))

    def reduction(self, node: g.Reduce | g.Prefix) -> Stage:
        totals = results = tuple(result[node.offset] for result in node.results)
        if isinstance(node, g.Reduce):
            kind = Dependence.REDUCTION if node.combiner.merge else Dependence.SERIAL
            kinds, in_order = (
                dict.fromkeys(node.reduced, kind),
                node.combiner.in_order or kind is Dependence.SERIAL,
            )
        else:
            rows = [row for row in node.axes if row is not node.along]
            offset = ravel(rows, [row.extent for row in rows])
            totals = tuple(Buffer(result.dtype, volume(rows), "total")[offset] for result in node.results)
            kinds, in_order = {node.along: Dependence.SERIAL}, True
        body: Body = (Fold(totals, tuple(map(self.resolve, node.values)), node.combiner),)
        if totals is not results:
            body += tuple(map(Store, results, totals))
        setup = tuple(map(Store, totals, map(self.resolve, node.inits)))
        return Stage(
            dict.fromkeys(node.axes, Dependence.PARALLEL) | kinds,
            body,
            setup,
            in_order,
            overwrites=node.results,
        )

    def update(self, node: g.Update) -> list[Stage]:
        offset, value, guard = map(self.resolve, (node.offset, node.value, node.guard))
        target = node.results[0][offset]
        body: Body = (Fold((target,), (value,), node.combiner) if node.combiner else Store(target, value),)
        axes = dict.fromkeys(node.axes, Dependence.PARALLEL)
        arithmetic = set(walk([offset], lambda part: part.op == "load"))
        for non_unique in node.non_unique:
            if not slice_stride(offset, non_unique):
                # To later passes, a reduction never clashes along an axis that moves its offset.
                mergeable = node.combiner and node.combiner.merge and non_unique not in arithmetic
                axes[non_unique] = Dependence.REDUCTION if mergeable else Dependence.ORDERED
        body = body if guard is TRUE else (If(guard, body),)
        if node.base is None:
            return [Stage(axes, body, partial=True, overwrites=node.results)]
        first = self.copy(node.results[0], node.base, node.shape)
        return [first] if guard is FALSE else [first, Stage(axes, body)]

    def extern(self, node: g.Extern) -> list[Stage]:
        """What the routine changes in place is first copied to its result."""
        stages, slices, elements, fresh = [], [], [], []
        for array, operand, result in node.arrays():
            if operand and result:
                stages.append(self.copy(result, operand, (*node.batch, *array.shape)))
            elif result:
                fresh.append(result)
            buffer, along = result or operand, axis(array.size, "e") if array.size > 1 else ZERO
            assert buffer
            item = whole(node.batch) // (math.prod(node.batch) * array.size // buffer.size)
            slices.append(buffer[item * array.size + along])
            elements.append(along)
        axes = dict.fromkeys(g.only_axes(g.coordinates(node.batch)), Dependence.PARALLEL)
        return [
            *stages,
            Stage(axes, (Invoke(node.routine, tuple(slices), tuple(elements)),), overwrites=fresh),
        ]

    def region(self, steps: list[Step], moves: Sequence[_Move], names: dict[Buffer, Buffer]) -> Steps:
        """`steps`, and then all the moves at once. `names` renames buffers from outside."""
        spares = [(Buffer(move.target.dtype, move.target.size), move) for move in moves]
        saves = [self.copy(spare, move.source, move.shape) for spare, move in spares]
        stores = [self.copy(move.target, spare, move.shape) for spare, move in spares]
        return (*copies.postpone(copies.renamed([*steps, *saves], names)), *stores)

    def loop(self, node: g.Loop) -> list[Step]:
        """A carry in place lives in the loop's result. Any other is copied in before it, and out after."""
        in_place, fresh = dict[Buffer, Buffer](), list(node.results)
        outside, before, after = list[Step](), list[Step](), list[Step]()
        for result, carry in zip(node.results, node.carries, strict=True):
            if carry.first is None:
                in_place[carry.state] = result
            elif keeps_in_place(self.chooser, result, result in self.origins):
                in_place[carry.state] = result
                fresh.remove(result)
                outside.append(self.copy(result, carry.first, carry.shape))
            else:
                before.append(self.copy(carry.state, carry.first, carry.shape))
                after += [self.copy(result, carry.state, carry.shape)] if result in self.used else []

        # A loop that does not count starts each trip with what its check needs, and the check.
        moves = [_Move(in_place.get(c.state, c.state), c.next, c.shape) for c in node.carries]
        head, rest = list[Step](), self.steps(node.inner)
        counter = node.control if node.control.op == "axis" else None
        if counter is None:
            check = Stage({}, (Check(rename(in_place)(self.resolve(node.control))),))
            head, rest = copies.needed_by(copies.renamed(rest, in_place), check)
        parts = tuple(before), (*head, *self.region(rest, moves, in_place)), tuple(after)
        per_item = (found.any_flag,) if (found := self.flags[node]) else ()
        carries = tuple(move.target for move in moves)
        return [*outside, Repeat(parts, node.results, counter, carries, per_item, overwrites=fresh)]

    def branch(self, node: g.Branch) -> list[Step]:
        """A large result that is a stored array with parts changed starts as that array."""
        outside, in_place = [], dict[Buffer, Buffer]()
        for result, shape in zip(node.results, node.shapes, strict=True):
            old = self.origins.get(result)
            can_start = old and old not in in_place and old not in self.unstored
            if old and can_start and keeps_in_place(self.chooser, result, saves_copies=True):
                in_place[old] = result
                outside.append(self.copy(result, old, shape))
        arms = tuple(
            self.region(self.steps(arm), [*map(_Move, node.results, yields, node.shapes)], in_place)
            for arm, yields in zip(node.arms, node.yields, strict=True)
        )
        fresh = [result for result in node.results if result not in in_place.values()]
        return [
            *outside,
            Choice(arms, node.results, tuple(map(self.resolve, node.conditions)), overwrites=fresh),
        ]


def _fill(target: Buffer, shape: Shape, value: Expr) -> Stage:
    axes = dict.fromkeys(g.only_axes(g.coordinates(shape)), Dependence.PARALLEL)
    return Stage(axes, (Store(target[whole(shape)], value),), overwrites=(target,))
