"""Lays out the result of a matrix product so that the least data is transposed.

The lanes run along the result's innermost axis, so one factor must have that axis innermost too. JAX's order
of the result is arbitrary: `einsum` often computes the transpose and turns it afterwards.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from cinnjax.fusion.inline import element, whole
from cinnjax.fusion.simplify import producers
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr
from cinnjax.ir.graph import Compute, Graph, Node, Reduce, expressions, position
from cinnjax.ir.index import ravel, step, terms, unravel
from cinnjax.ir.loops import Fold
from cinnjax.ir.products import Product


def orient(graph: Graph) -> Graph:
    makers, users = producers(graph.nodes), defaultdict(list)
    for node in graph.nodes:
        for buffer in {load.attr for load in loads(expressions(node))}:
            users[buffer].append(node)
    nodes: list[Node] = []
    for node in graph.nodes:
        made = _oriented(node, makers, users[node.results[0]]) if isinstance(node, Reduce) else [node]
        makers.update(producers(made))
        nodes += made
    return replace(graph, nodes=tuple(nodes))


def _is_view(node: Node | None) -> bool:
    return isinstance(node, Compute) and node.body.op == "load"


def _oriented(node: Reduce, makers: dict[Buffer, Node], users: list[Node]) -> list[Node]:
    result = node.results[0]

    def source(factor: Expr) -> Expr:
        while factor.op == "load" and isinstance(view := makers.get(factor.attr), Compute) and _is_view(view):
            factor = element(view, factor.args[0])
        return factor

    fold = Fold((result[node.offset],), tuple(map(source, node.values)), node.combiner)
    product = Product.of(fold, node.axes)
    if not product or not product.reuses_enough or product.right.op != "load":
        return [node]
    wanted = 1
    if len(users) == 1 and isinstance(view := users[0], Compute) and _is_view(view):
        offset = element(view, whole(view.shape)).args[0]
        wanted = terms(offset)[0].get(
            min(offset.axes, key=lambda a: step(whole(view.shape), a), default=offset), 1
        )

    def transposed(innermost: Expr) -> float:
        factor = product.left if innermost in product.rows else product.right
        moved = factor.attr.size * (step(factor.args[0], innermost) != 1)
        moved += result.size * (step(node.offset, innermost) != wanted)
        return float(moved + 4 * (product.left.attr.size + product.right.attr.size) * (innermost.extent < 8))

    best = min([product.columns[-1], *product.rows, *product.columns[:-1]], key=transposed)
    if best is product.columns[-1]:
        return [node]
    kept = sorted(node.offset.axes, key=lambda a: -step(node.offset, a))
    kind = product.rows if best in product.rows else product.columns
    order = sorted(kept, key=lambda a: (a in kind, a is best))
    shape, turned = [a.extent for a in order], Buffer(result.dtype, result.size)
    at = dict(zip(kept, unravel(position(result.size), [a.extent for a in kept]), strict=True))
    body = turned[ravel([at[a] for a in order], shape)]
    return [
        replace(node, results=(turned,), offset=ravel(order, shape)),
        Compute((result,), node.scope, tuple(a.extent for a in kept), body),
    ]
