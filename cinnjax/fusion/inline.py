"""Decides which arrays are stored, and writes the others into the expressions that use them.

Nodes are visited last to first, so when a node's turn comes it is known at which offsets, in which stages and
how often it would be computed. A node that is inlined passes those demands on to its operands.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.graph import (
    Branch,
    Compute,
    Extern,
    Graph,
    Loop,
    Node,
    Scope,
    Update,
    coordinates,
    expressions,
    position,
)
from cinnjax.ir.index import Shape, ravel, step, volume
from cinnjax.ir.rewrite import Rewrite, rewriter, substitute
from cinnjax.policy import inlining as policy
from cinnjax.policy.plan import Chooser

Element = Callable[[Compute, Expr], Expr]


@dataclass(frozen=True, slots=True)
class Inlining:
    """`resolve` rewrites an expression so that it loads only buffers that are stored."""

    inlined: frozenset[Node]
    resolve: Rewrite
    element: Element


def elements() -> Element:
    """A function that gives a node's element at an offset. Its results live for as long as it does."""
    substitution = functools.cache(lambda axis, value: substitute({axis: value}))

    def element(node: Compute, offset: Expr) -> Expr:
        size = node.results[0].size
        return substitution(position(size), offset)(node.body) if size > 1 else node.body

    return element


def whole(shape: Shape) -> Expr:
    """The offset at which a stage over `shape` reads or writes an array of that shape."""
    return ravel(coordinates(shape), shape)


@dataclass(eq=False, slots=True)
class _Site:
    """A stage that makes demands. Those sure to share their loops, and so their values, are `joined`."""

    scope: Scope
    level: int
    offset: Expr | None = None
    joined: _Site | None = None

    @property
    def root(self) -> _Site:
        site = self
        while site.joined:
            site.joined = site.joined.joined or site.joined  # shortens the way for the next time
            site = site.joined
        return site

    def runs_like(self, other: _Site) -> bool:
        return self.offset is other.offset and (self.scope, self.level) == (other.scope, other.level)


_Counts = dict[_Site, float]


@dataclass(slots=True)
class _Demands:
    """For each load of each buffer, how often each stage would run it. `level` is the current node's."""

    by_buffer: defaultdict[Buffer, dict[Expr, _Counts]] = field(default_factory=lambda: defaultdict(dict))
    level: int = 0

    def add(
        self, exprs: Iterable[Expr], counts: _Counts, pieces_of: int = 0, given: Expr | None = None
    ) -> None:
        """What the `given` offset loads has been counted already."""
        for load in walk(exprs, lambda node: node is given):
            if load.op == "load":
                share = min(1, load.buffer.size / pieces_of) if pieces_of else 1
                found = self.by_buffer[load.buffer].setdefault(load, {})
                for site, count in counts.items():
                    found[site] = max(found.get(site, 0), count * share)

    def copy(self, buffer: Buffer | None, shape: Shape, scope: Scope) -> None:
        if buffer is not None and buffer.size:
            site = _Site(scope, self.level, whole(shape))
            self.add([buffer[whole(shape)]], {site: scope.trips * buffer.size})

    def take(self, buffer: Buffer) -> dict[Expr, _Counts]:
        found = self.by_buffer.pop(buffer, {})
        for load, counts in found.items():
            if any(site.joined for site in counts):
                found[load] = {site.root: count for site, count in counts.items()}
        return found


def inline(
    graph: Graph,
    must_store: Collection[Buffer],
    updated: Collection[Buffer],
    cache_bytes: int,
    chooser: Chooser,
) -> Inlining:
    """The `updated` arrays may be changed in place."""
    stored = {*must_store, *graph.stored, *graph.outputs, *_small_reads(graph, updated), *_passed(graph)}
    prices, levels = policy.prices(graph, stored), policy.levels(graph)
    demands, expansions, inlined, element = _Demands(), {}, set[Node](), elements()
    for node in reversed(graph.nodes):
        demands.level = levels[node]
        if not isinstance(node, Compute):
            _demand_operands(node, demands)
            continue
        (result,) = node.results
        wanted = demands.take(result)
        pieces_of = result.size if node.pieced else 0
        users = [user for counts in wanted.values() for user in counts]
        uses = [
            policy.Use(site.scope, site.level, count, _is_gather(load))
            for load, counts in wanted.items()
            for site, count in counts.items()
        ]
        spread = len(wanted), len(set(users))
        if result not in stored and policy.inlines(chooser, node, prices[result], uses, *spread, cache_bytes):
            inlined.add(node)
            for load, counts in wanted.items():
                expansions[load] = element(node, load.args[0])
                demands.add([expansions[load]], counts, pieces_of, load.args[0])
            continue
        site = _Site(node.scope, levels[node], whole(node.shape))
        if all(load.args[0] is site.offset for load in wanted) and all(map(site.runs_like, users)):
            for user in users:
                user.joined = site
        demands.add([element(node, whole(node.shape))], {site: node.scope.trips * result.size}, pieces_of)
    return Inlining(frozenset(inlined), rewriter(expansions.get), element)


def _is_gather(load: Expr) -> bool:
    """Whether an array gives the offset of neighbouring elements. One that picks whole rows does not."""
    offset = load.args[0]
    return not any(
        abs(step(offset, x)) == 1 and x.extent >= policy.SHORTEST_ROW for x in offset.axes
    ) and any(x.axes for x in loads([offset]))


def _demand_operands(node: Node, demands: _Demands) -> None:
    scope, count = node.inner if isinstance(node, Loop) else node.scope, 1
    if isinstance(node, Loop):
        for carry in node.carries:
            demands.copy(carry.first, carry.shape, node.scope)
            demands.copy(carry.next, carry.shape, node.inner)
    elif isinstance(node, Branch):
        for arm, yields in zip(node.arms, node.yields, strict=True):
            for buffer, shape in zip(yields, node.shapes, strict=True):
                demands.copy(buffer, shape, arm)
    elif isinstance(node, Extern):
        for array, operand, result in node.arrays():
            if operand:
                demands.copy(operand, (*node.batch, *array.shape) if result else (operand.size,), scope)
    elif not isinstance(node, Compute):
        count = volume(node.axes)
        if isinstance(node, Update):
            demands.copy(node.base, node.shape, scope)
    demands.add(expressions(node), {_Site(scope, demands.level): scope.trips * count})


def _passed(graph: Graph) -> list[Buffer]:
    """The arrays that C functions read where they are."""
    arrays = (found for node in graph.nodes if isinstance(node, Extern) for found in node.arrays())
    return [operand for _, operand, result in arrays if operand and not result]


def _small_reads(graph: Graph, updated: Collection[Buffer]) -> list[Buffer]:
    """Inlined, these would read the old array late, and so keep its update from being done in place."""
    found = []
    for node in graph.nodes:
        if isinstance(node, Compute):
            sizes = [load.buffer.size for load in loads([node.body]) if load.buffer in updated]
            if policy.is_small_read(node.results[0].size, max(sizes, default=0)):
                found.append(node.results[0])
    return found
