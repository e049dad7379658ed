"""Who makes and who uses each array of a graph, and what no output needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.graph import Branch, Extern, Graph, Loop, Node, Update, expressions, whole_operands


def uses(graph: Graph) -> Counter[Buffer]:
    """How many nodes or outputs use each array."""
    counts = Counter(graph.outputs)
    for node in graph.nodes:
        counts.update(whole_operands(node))
        counts.update({load.buffer for load in loads(expressions(node))})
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
        elif isinstance(node, Extern):
            wanted += node.operands
        if node is not None and node not in live:
            live.add(node)
            wanted += [load.buffer for load in loads(expressions(node))]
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
