"""Computes indices and masks before they are broadcast, not after.

`vmap` often gives every item its own copy of one table. A gather by that copy would go lane by lane, where a
gather by the table itself is a plain load for all the items.
"""

from __future__ import annotations

from dataclasses import replace

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr
from cinnjax.ir.graph import Compute, Graph, Node, coordinates, element_at, only_axes, position, tabulate
from cinnjax.ir.index import ravel, unravel
from cinnjax.ir.rewrite import rewriter, substitute


def sink_broadcasts(graph: Graph) -> Graph:
    """y = f(broadcast(x))    ->    y = broadcast(f(x))"""
    views: dict[Buffer, Compute] = {}  # each reads a smaller array
    nodes: list[Node] = []

    def source(load: Expr) -> Expr:
        return element_at(views[load.buffer], load.args[0]) if load.buffer in views else load

    for node in graph.nodes:
        if isinstance(node, Compute) and not node.results[0].dtype.is_float and node.body.op != "const":
            (result,) = node.results
            if all(x.buffer in views or x.buffer.size < result.size for x in loads([node.body])):
                at = coordinates(node.shape)
                value = rewriter(finish=source)(element_at(node, ravel(at, node.shape)))
                moving = [axis for axis in only_axes(at) if axis in value.axes]
                if len(moving) < len(only_axes(at)) and value.axes <= {*moving} and loads([value]):
                    if value.op != "load" or value.buffer.size >= result.size:
                        small, value = tabulate(value, moving, node.scope)
                        nodes.append(replace(small, pieced=node.pieced))
                    flat = zip(at, unravel(position(result.size), node.shape), strict=True)
                    body = substitute({axis: index for axis, index in flat if axis in moving})(value)
                    node = views[result] = replace(node, body=body, pieced=False)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
