"""Rewrites of the graph that need to know who uses what."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

from cinnjax.fusion.sparse import add_in_place
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.combiners import sum_of_products
from cinnjax.ir.expr import Expr, fma, select, walk
from cinnjax.ir.folding import TRUE
from cinnjax.ir.graph import (
    Branch,
    Carry,
    Compute,
    Graph,
    Loop,
    Node,
    Reduce,
    Update,
    expressions,
    position,
    whole_operands,
)
from cinnjax.ir.index import ZERO, clamp, digit, strides, terms, unravel, within
from cinnjax.ir.products import volume
from cinnjax.ir.rewrite import call, rewriter, substitute


def simplify(graph: Graph) -> Graph:
    graph = prune(add_in_place(graph, producers(graph.nodes), uses(graph)))
    counts, makers = uses(graph), producers(graph.nodes)

    def simpler(node: Node) -> Node:
        match node:
            case Loop():
                return _without_fills(node, makers, counts)
            case Update():
                return _as_map(node)
            case Compute() | Reduce() if node.results[0].dtype.is_float:
                return _contracted(node, makers, counts)
        return node

    return prune(replace(graph, nodes=tuple(map(simpler, graph.nodes))))


def uses(graph: Graph) -> Counter[Buffer]:
    """How many nodes or outputs use each array."""
    counts = Counter(graph.outputs)
    for node in graph.nodes:
        counts.update(whole_operands(node))
        counts.update({load.attr for load in loads(expressions(node))})
    return counts


def producers(nodes: Iterable[Node]) -> dict[Buffer, Node]:
    return {result: node for node in nodes for result in node.results}


def prune(graph: Graph) -> Graph:
    """Drops what no output needs, down to single carries of a loop and results of a branch."""
    live = _live(graph)
    return replace(graph, nodes=tuple(_trimmed(node, live) for node in graph.nodes if node in live))


def _live(graph: Graph) -> set[Buffer | Node]:
    makers = producers(graph.nodes)
    carries = {c.state: c for node in graph.nodes if isinstance(node, Loop) for c in node.carries}
    live: set[Buffer | Node] = set()
    wanted: list[Buffer | None] = list(graph.outputs)
    while wanted:
        if (buffer := wanted.pop()) is None or buffer in live:
            continue
        live.add(buffer)
        node = makers.get(buffer)
        if buffer in carries:
            wanted += [carries[buffer].first, carries[buffer].next]
        elif isinstance(node, Loop):
            wanted.append(node.carries[node.results.index(buffer)].state)
        elif isinstance(node, Branch):
            wanted += [arm[node.results.index(buffer)] for arm in node.yields]
        elif isinstance(node, Update):
            wanted.append(node.base)
        if node is not None and node not in live:
            live.add(node)
            wanted += [load.attr for load in loads(expressions(node))]
    return live


def _trimmed(node: Node, live: set[Buffer | Node]) -> Node:
    if isinstance(node, Loop):
        kept = [carry.state in live for carry in node.carries]
        results, carries = tuple(compress(node.results, kept)), tuple(compress(node.carries, kept))
        return replace(node, results=results, carries=carries)
    if isinstance(node, Branch):
        kept = [result in live for result in node.results]
        results, shapes = tuple(compress(node.results, kept)), tuple(compress(node.shapes, kept))
        yields = tuple(tuple(compress(arm, kept)) for arm in node.yields)
        return replace(node, results=results, shapes=shapes, yields=yields)
    return node


def _without_fills(loop: Loop, makers: dict[Buffer, Node], uses: Counter[Buffer]) -> Loop:
    """A stack that the loop overwrites whole, and never reads, needs no first value."""

    def is_stack(carry: Carry) -> bool:
        write = makers.get(carry.next)
        if not isinstance(write, Update) or write.base is not carry.state or loop.control.op != "axis":
            return False
        axes = (loop.control, *write.axes)
        covers = volume(axes) == carry.state.size and all(digit(write.offset, axis) for axis in axes)
        is_alone = uses[carry.state] == uses[carry.next] == 1
        return covers and is_alone and write.guard is TRUE and write.combiner is None

    return replace(loop, carries=tuple(replace(c, first=None) if is_stack(c) else c for c in loop.carries))


def _as_map(node: Update) -> Node:
    """An update of most of an array, at a fixed place, is a choice for each element, and so a map."""
    (result,), (weights, start) = node.results, terms(node.offset)
    if not node.base or node.guard is not TRUE or node.clashing or 2 * volume(node.axes) <= result.size:
        return node
    at, inside, places = position(result.size), TRUE, {}
    free = {weights.get(a): a for a in node.axes}
    for index, stride, extent in zip(unravel(at, node.shape), strides(node.shape), node.shape, strict=True):
        moving = free.pop(stride, ZERO) if extent > 1 else ZERO  # the axis that runs along this dimension
        low = start // stride % extent
        if low + moving.extent > extent:
            return node
        inside &= within(index, low, low + moving.high)
        places[moving] = clamp(index - low, 0, moving.high)
    if free or len(weights) != len(node.axes):  # it is no box, or its place is not fixed
        return node
    new = substitute({a: places[a] for a in node.axes})(node.value)
    (new,) = call(node.combiner.step, (node.base[at], new)) if node.combiner else (new,)
    return Compute((result,), node.scope, node.shape, select(inside, new, node.base[at]), pieced=True)


def _contracted(node: Compute | Reduce, makers: dict[Buffer, Node], uses: Counter[Buffer]) -> Node:
    """Folds a product into the sum that is its only use.

    This is settled here, once, so that a value has the same bits in every stage that computes it.
    """
    parts = list(walk(expressions(node)))
    references = Counter(arg for part in parts for arg in part.args)
    reads = Counter(part.attr for part in parts if part.op == "load")

    def factors(term: Expr) -> tuple[Expr, ...]:
        maker = makers.get(term.attr) if term.op == "load" else None
        if not isinstance(maker, Compute) or maker.body.op != "mul" or maker.scope is not node.scope:
            return ()
        is_broadcast = reads[term.attr] * node.results[0].size > term.attr.size
        if uses[term.attr] > 1 or references[term] > 1 or is_broadcast:
            return ()
        at = substitute({position(term.attr.size): term.args[0]} if term.attr.size > 1 else {})
        return tuple(map(at, maker.body.args))

    if isinstance(node, Reduce):
        pair = factors(node.values[0]) if node.combiner.name == "add" and len(node.values) == 1 else ()
        return replace(node, values=pair, combiner=sum_of_products(pair[0].dtype)) if pair else node

    def fused(part: Expr) -> Expr | None:
        if part.op not in ("add", "sub") or not part.dtype.is_float:
            return None
        left, right = part.args
        if pair := factors(right):
            return fma(pair[0] if part.op == "add" else -pair[0], pair[1], left)
        if pair := factors(left):
            return fma(pair[0], pair[1], right if part.op == "add" else -right)
        return None

    has_sums = any(part.op in ("add", "sub") for part in parts)
    return replace(node, body=rewriter(fused)(node.body)) if has_sums else node
