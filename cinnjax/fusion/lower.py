"""Turns the stored nodes into stages. A loop or branch is one stage, with its insides already nested.

Whatever might need a copy gets one here, and `copies.py` removes those that turn out to be needless.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from cinnjax.fusion import copies, products, swaps
from cinnjax.fusion.axes import align
from cinnjax.fusion.batch import lift_batch_axes
from cinnjax.fusion.carries import lineage, origins, unfinished
from cinnjax.fusion.cluster import nest_stages
from cinnjax.fusion.factors import lay_out
from cinnjax.fusion.inline import element, inline, whole
from cinnjax.fusion.simplify import producers, uses
from cinnjax.fusion.stage import Stage
from cinnjax.ir import graph as g
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.folding import TRUE
from cinnjax.ir.index import Shape, digit, ravel
from cinnjax.ir.loops import Body, Check, Fold, For, If, Kind, Program, Store, While
from cinnjax.ir.products import volume
from cinnjax.ir.rewrite import Rewrite, rename

# A carry of so few elements is private to its loop, and so may live in registers, even if it changes in part.
_FEW_ELEMENTS = 32

# So few arms of a branch are tried one after another.
_FEW_ARMS = 16


def lower(graph: g.Graph, donated: Sequence[bool], cache_bytes: int, tiles_products: bool = False) -> Program:
    graph, factors = lay_out(graph) if tiles_products else (graph, set())
    makers, counts = producers(graph.nodes), uses(graph)
    flags = {n: unfinished(n, makers, counts) for n in graph.nodes if isinstance(n, g.Loop)}
    inlining = inline(graph, [*factors, *filter(None, flags.values())], cache_bytes)
    nodes = defaultdict(list)
    for node in graph.nodes:
        if node not in inlining.inlined:
            nodes[node.scope].append(node)
    lowering = _Lowering(nodes, inlining.resolve, origins(graph), flags, cache_bytes, tiles_products, counts)

    outputs = [Buffer(x.dtype, x.size, f"out{n}") for n, x in enumerate(graph.outputs)]
    stages = lowering.stages(graph.scope)
    stages += [
        lowering.copy(*move)
        for move in zip(outputs, graph.outputs, graph.output_shapes, strict=True)
        if move[0].size
    ]
    reusable = {
        x: shape for x, shape, given in zip(graph.inputs, graph.input_shapes, donated, strict=True) if given
    }
    pairs = [
        (x, output)
        for output, shape in zip(outputs, graph.output_shapes, strict=True)
        for x in reusable
        if reusable[x] == shape and x.dtype is output.dtype and x.size
    ]
    stages, names = copies.into_outputs(copies.postpone(stages), outputs, pairs)
    body = nest_stages(lowering.aligned([stages])[0], cache_bytes)
    return Program(graph.inputs, tuple(names.get(output, output) for output in outputs), body)


@dataclass(frozen=True, slots=True)
class _Lowering:
    nodes: dict[g.Scope, list[g.Node]]
    resolve: Rewrite
    origins: dict[Buffer, Buffer]
    flags: dict[g.Loop, Buffer | None]
    cache_bytes: int
    tiles_products: bool
    used: Collection[Buffer]

    def stages(self, scope: g.Scope) -> list[Stage]:
        found: list[Stage] = []
        for node in self.nodes[scope]:
            match node:
                case g.Compute(results=(result,), shape=shape):
                    found.append(_fill(result, shape, self.resolve(element(node, whole(shape)))))
                case g.Reduce() | g.Prefix():
                    found.append(self.reduction(node))
                case g.Update():
                    found += self.update(node)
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
            kind = Kind.REDUCTION if node.combiner.merge else Kind.SERIAL
            kinds, in_order = dict.fromkeys(node.reduced, kind), node.combiner.in_order or kind is Kind.SERIAL
        else:
            rows = [row for row in node.axes if row is not node.along]
            size, offset = (
                node.results[0].size // node.along.extent,
                ravel(rows, [row.extent for row in rows]),
            )
            totals = tuple(Buffer(result.dtype, size, "total")[offset] for result in node.results)
            kinds, in_order = {node.along: Kind.SERIAL}, True
        body: Body = (Fold(totals, tuple(map(self.resolve, node.values)), node.combiner),)
        if totals is not results:
            body += tuple(map(Store, results, totals))
        setup = tuple(map(Store, totals, map(self.resolve, node.inits)))
        return Stage(dict.fromkeys(node.axes, Kind.PARALLEL) | kinds, body, setup, in_order, node.results)

    def update(self, node: g.Update) -> list[Stage]:
        offset, value, guard = map(self.resolve, (node.offset, node.value, node.guard))
        target = node.results[0][offset]
        body: Body = (Fold((target,), (value,), node.combiner) if node.combiner else Store(target, value),)
        axes = dict.fromkeys(node.axes, Kind.PARALLEL)
        arithmetic = set(walk([offset], lambda part: part.op == "load"))
        for clashing in node.clashing:
            if not digit(offset, clashing):
                # Later passes take a fold whose offset moves with an axis for one that never clashes along it.
                mergeable = node.combiner and node.combiner.merge and clashing not in arithmetic
                axes[clashing] = Kind.REDUCTION if mergeable else Kind.ORDERED
        first = [self.copy(node.results[0], node.base, node.shape)] if node.base else []
        return [*first, Stage(axes, body if guard is TRUE else (If(guard, body),))]

    def region(
        self, stages: list[Stage], moves: Sequence[tuple[Buffer, Buffer, Shape]], names: dict[Buffer, Buffer]
    ) -> list[Stage]:
        """`stages`, and then all the moves (target, source) at once. `names` renames buffers from outside."""
        spares = [Buffer(target.dtype, target.size) for target, _, _ in moves]
        stages = stages + [self.copy(spare, *move[1:]) for spare, move in zip(spares, moves, strict=True)]
        stages = copies.postpone(copies.renamed(stages, names))
        return stages + [
            self.copy(move[0], spare, move[2]) for spare, move in zip(spares, moves, strict=True)
        ]

    def loop(self, node: g.Loop) -> list[Stage]:
        outside, before, after, names = [], [], [], {}
        for result, carry in zip(node.results, node.carries, strict=True):
            in_part = carry.state in lineage(carry.next, self.origins)
            if carry.first is None or (in_part and result.size > _FEW_ELEMENTS):
                names[carry.state] = result
                outside += [self.copy(result, carry.first, carry.shape)] if carry.first else []
            else:
                before.append(self.copy(carry.state, carry.first, carry.shape))
                after += [self.copy(result, carry.state, carry.shape)] if result in self.used else []
        states = [names.get(carry.state, carry.state) for carry in node.carries]
        moves = [(state, carry.next, carry.shape) for state, carry in zip(states, node.carries, strict=True)]
        counted = node.control.op == "axis"
        stages = self.stages(node.inner)
        if counted:
            head, body = [], self.region(stages, moves, names)
        else:
            control = rename(names)(self.resolve(node.control))
            head, rest = copies.needed_by(copies.renamed(stages, names), Stage({}, (Check(control),)))
            body = self.region(rest, moves, names)
        ordered, _ = copies.coalesce(head + body, states, states, ())
        cut = 0 if counted else 1 + next(n for n, s in enumerate(ordered) if isinstance(s.body[0], Check))
        any_flag = [node.control.attr] if self.flags[node] else []
        parts = [before, ordered[:cut], ordered[cut:], after]
        axes, parts = self.lifted(parts, node.results, any_flag)
        private = [carry.state for carry in node.carries if carry.state not in names]
        swapped = swaps.final_copies(parts[2], private, volume(axes)) if counted else {}
        parts[2] = [stage for stage in parts[2] if stage not in swapped]
        first, test, step, last = self.nested(parts, axes)
        if counted:
            first, step, last = swaps.alternate((first, step, last), node.control, list(swapped.values()))

        if not counted:
            inner: Body = (While(test + step),)
        elif not before and _each_trip_apart(whole_body := Stage({}, step), node):
            axes, inner = [node.control, *axes], whole_body.body
        else:
            inner = (For(node.control, step, Kind.SERIAL),)
        fresh = [
            r for r, c in zip(node.results, node.carries, strict=True) if c.state not in names or not c.first
        ]
        return [*outside, Stage(dict.fromkeys(axes, Kind.PARALLEL), first + inner + last, overwrites=fresh)]

    def branch(self, node: g.Branch) -> list[Stage]:
        outside, names = [], {}
        for result, shape in zip(node.results, node.shapes, strict=True):
            old = self.origins.get(result)
            if (
                old
                and old not in names
                and result.size > _FEW_ELEMENTS
                and self.resolve(old[whole(shape)]) is old[whole(shape)]
            ):
                names[old] = result
                outside.append(self.copy(result, old, shape))
        arms = []
        for arm, yields in zip(node.arms, node.yields, strict=True):
            stages = self.region(
                self.stages(arm), list(zip(node.results, yields, node.shapes, strict=True)), names
            )
            arms.append(copies.coalesce(stages, list(names.values()), node.results, ())[0])
        axes, arms = self.lifted(arms, node.results, ())
        body = _first_true([*map(self.resolve, node.conditions)], self.nested(arms, axes))
        fresh = [result for result in node.results if result not in names.values()]
        return [*outside, Stage(dict.fromkeys(axes, Kind.PARALLEL), body, overwrites=fresh)]

    def lifted(
        self, parts: list[list[Stage]], results: Sequence[Buffer], per_item: Sequence[Buffer]
    ) -> tuple[list[Expr], list[list[Stage]]]:
        parts = self.aligned(parts)
        axes, stages = lift_batch_axes([stage for part in parts for stage in part], results, per_item)
        return axes, _like(parts, stages)

    def nested(self, parts: list[list[Stage]], axes: Sequence[Expr]) -> list[Body]:
        return [nest_stages(part, self.cache_bytes, volume(axes)) for part in parts]

    def aligned(self, parts: list[list[Stage]]) -> list[list[Stage]]:
        if self.tiles_products:
            parts = [products.in_blocks(part, self.cache_bytes) for part in parts]
        stages = align([stage for part in parts for stage in part])
        return _like(parts, map(products.closed, stages) if self.tiles_products else stages)


def _first_true(conditions: Sequence[Expr], arms: Sequence[Body]) -> Body:
    """The first arm whose condition holds, or else the last. Many are halved, to keep the nesting shallow."""
    if not conditions:
        return arms[0]
    cut = 1 if len(arms) <= _FEW_ARMS else len(arms) // 2
    early, late = _first_true(conditions[: cut - 1], arms[:cut]), _first_true(conditions[cut:], arms[cut:])
    return (If(functools.reduce(operator.or_, conditions[:cut]), early, late),)


def _like(parts: list[list[Stage]], stages: Iterable[Stage]) -> list[list[Stage]]:
    remaining = iter(stages)
    return [[next(remaining) for _ in part] for part in parts]


def _fill(target: Buffer, shape: Shape, value: Expr) -> Stage:
    axes = dict.fromkeys(g.only_axes(g.coordinates(shape)), Kind.PARALLEL)
    return Stage(axes, (Store(target[whole(shape)], value),), overwrites=(target,))


def _each_trip_apart(body: Stage, loop: g.Loop) -> bool:
    """A loop that only fills in its own slice of each result, as `lax.map` does, is parallel."""
    return all(result not in body.accesses or body.digit(result, loop.control) for result in loop.results)
