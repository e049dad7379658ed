"""Decides which arrays are stored, and writes the others into the expressions that use them.

Nodes are visited last to first, so when a node's turn comes it is known at which offsets, in which stages and
how often it would be computed. A node that is inlined passes those demands on to its operands.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from cinnjax.fusion.carries import updated_in_place
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.costs import weight
from cinnjax.ir.dtypes import INDEX
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.graph import (
    Branch,
    Compute,
    Graph,
    Loop,
    Node,
    Scope,
    Update,
    coordinates,
    expressions,
    position,
)
from cinnjax.ir.index import Shape, ravel
from cinnjax.ir.rewrite import Rewrite, rewriter, substitute

# What storing an element and loading it again is taken to cost, in instructions: if the array is tiny, if it
# is likely to shrink to a tile, if it stays whole in the cache, and if it goes to memory.
_STORE_TINY, _STORE_TILE, _STORE_CACHED, _STORE_MEMORY = 2, 6, 10, 24
_TINY = 64

# The most instructions that inlining may copy, even where no element is computed twice.
_MOST_COPIED = 96

# The most instructions that may move into a loop, where they might have no vectors.
_MOST_INTO_LOOP = 4

_substitution = functools.lru_cache(maxsize=1 << 10)(lambda axis, value: substitute({axis: value}))


@dataclass(frozen=True, slots=True)
class Inlining:
    """`resolve` rewrites an expression so that it loads only buffers that are stored."""

    inlined: frozenset[Node]
    resolve: Rewrite


def element(node: Compute, offset: Expr) -> Expr:
    size = node.results[0].size
    return _substitution(position(size), offset)(node.body) if size > 1 else node.body


def whole(shape: Shape) -> Expr:
    """The offset at which a stage over `shape` reads or writes an array of that shape."""
    return ravel(coordinates(shape), shape)


@dataclass(eq=False, slots=True)
class _Site:
    """A stage that makes demands. Those that are sure to share their loops, and so their values, are `joined`."""

    scope: Scope
    offset: Expr | None = None
    joined: _Site | None = None

    @property
    def root(self) -> _Site:
        site = self
        while site.joined:
            site = site.joined
        return site


_Counts = dict[_Site, float]


@dataclass(slots=True)
class _Demands:
    by_buffer: defaultdict[Buffer, dict[Expr, _Counts]] = field(default_factory=lambda: defaultdict(dict))

    def add(
        self, exprs: Iterable[Expr], counts: _Counts, pieces_of: int = 0, given: Expr | None = None
    ) -> None:
        """What the `given` offset loads has been counted already."""
        for load in walk(exprs, lambda node: node is given):
            if load.op == "load":
                share = min(1, load.attr.size / pieces_of) if pieces_of else 1
                found = self.by_buffer[load.attr].setdefault(load, {})
                for site, count in counts.items():
                    found[site] = max(found.get(site, 0), count * share)

    def copy(self, buffer: Buffer | None, shape: Shape, scope: Scope) -> None:
        if buffer is not None and buffer.size:
            self.add([buffer[whole(shape)]], {_Site(scope, whole(shape)): scope.trips * buffer.size})

    def take(self, buffer: Buffer) -> dict[Expr, _Counts]:
        found = self.by_buffer.pop(buffer, {})
        for load, counts in found.items():
            if any(site.joined for site in counts):
                found[load] = {site.root: count for site, count in counts.items()}
        return found


def inline(graph: Graph, must_store: Collection[Buffer], cache_bytes: int) -> Inlining:
    stored = {*must_store, *graph.outputs, *_small_reads_of_updated(graph)}
    costs = _costs(graph, stored)
    demands, expansions, inlined = _Demands(), {}, set[Node]()
    for node in reversed(graph.nodes):
        if not isinstance(node, Compute):
            _demand_operands(node, demands)
            continue
        (result,) = node.results
        wanted = demands.take(result)
        pieces_of = result.size if node.pieced else 0
        if result not in stored and _worth_inlining(node, wanted, *costs[result], cache_bytes):
            inlined.add(node)
            for load, counts in wanted.items():
                expansions[load] = element(node, load.args[0])
                demands.add([expansions[load]], counts, pieces_of, load.args[0])
            continue
        site = _Site(node.scope, whole(node.shape))
        users = [user for counts in wanted.values() for user in counts]
        if all(load.args[0] is site.offset for load in wanted):
            if all(user.offset is site.offset and user.scope is site.scope for user in users):
                for user in users:
                    user.joined = site
        demands.add([element(node, whole(node.shape))], {site: node.scope.trips * result.size}, pieces_of)
    return Inlining(frozenset(inlined), rewriter(expansions.get))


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
    elif not isinstance(node, Compute):
        count = math.prod(axis.extent for axis in node.axes)
        if isinstance(node, Update):
            demands.copy(node.base, node.shape, scope)
    demands.add(expressions(node), {_Site(scope): scope.trips * count})


def _small_reads_of_updated(graph: Graph) -> list[Buffer]:
    """Inlined, these would read the old array late, and so keep its update from being done in place."""
    updated = updated_in_place(graph)
    return [
        node.results[0]
        for node in graph.nodes
        if isinstance(node, Compute)
        and any(
            part.op == "load" and part.attr in updated and part.attr.size > 2 * node.results[0].size
            for part in walk([node.body])
        )
    ]


def _costs(graph: Graph, stored: Collection[Buffer]) -> dict[Buffer, tuple[float, float]]:
    """For each element: the node's own arithmetic, and the whole cost if its operands are inlined as well.

    The second counts shared parts twice. That errs towards storing, which is cheap where stages fuse.
    """
    costs: dict[Buffer, tuple[float, float]] = {}
    for node in graph.nodes:
        if isinstance(node, Compute):
            (result,) = node.results
            own, operands = 0.0, []
            for part in walk([node.body]):
                if part.op != "load":
                    own += weight(part) if part.dtype is not INDEX else 0
                elif (
                    part.attr in costs
                    and part.attr not in stored
                    and (node.pieced or 2 * part.attr.size > result.size)
                ):
                    operands.append(costs[part.attr][1])
                else:
                    operands.append(1)
            total = max(operands, default=0) if node.pieced else own + sum(operands)
            costs[result] = 0 if node.pieced else own, min(total, 4 * _MOST_COPIED)
    return costs


def _worth_inlining(
    node: Compute, wanted: dict[Expr, _Counts], own: float, cost: float, cache_bytes: int
) -> bool:
    (result,) = node.results
    if not own:  # a view passes the question on, unless a chain of them doubles the demands at every link
        return not node.pieced or len(wanted) <= _MOST_COPIED // 4
    sites = [site for counts in wanted.values() for site in counts]
    if (len(sites) - 1) * cost > _MOST_COPIED:
        return False
    if cost > _MOST_INTO_LOOP and any(site.scope.trips > node.scope.trips for site in sites):
        return False
    repeats = sum(sum(counts.values()) for counts in wanted.values()) / (result.size * node.scope.trips) - 1
    if result.size <= _TINY:
        store = _STORE_TINY
    elif len(wanted) <= len(set(sites)):
        store = _STORE_TILE
    else:
        store = _STORE_CACHED if 2 * result.bytes < cache_bytes else _STORE_MEMORY
    return repeats * (cost - 1) <= store
