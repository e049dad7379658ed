"""Each array of the graph is made once, before its uses and in sight of them, and is used within bounds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from cinnjax.errors import CompileError
from cinnjax.ir import graph as g
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.dependence import slice_stride
from cinnjax.ir.expr import Expr
from cinnjax.ir.index import volume
from cinnjax.ir.loops import For
from cinnjax.ir.verify.sampling import Access, is_in_bounds


def verify_graph(graph: g.Graph) -> None:
    homes: dict[Buffer | Expr, g.Scope] = dict.fromkeys(graph.inputs, graph.scope)
    for loop in graph.nodes:
        if isinstance(loop, g.Loop):
            homes |= dict.fromkeys([loop.control, *[carry.state for carry in loop.carries]], loop.inner)

    def require(condition: object, fault: str) -> None:
        if not condition:
            raise CompileError(f"{where} {fault}")

    def use(thing: Buffer | Expr, scope: g.Scope | None) -> None:
        if isinstance(thing, Buffer) and (thing.data is not None or not thing.size):
            return
        while scope and scope is not homes.get(thing):
            scope = scope.parent
        require(scope, f"uses {thing.name}, which is not defined there")

    for n, node in enumerate(graph.nodes):
        where, axes = f"node {n}, a {type(node).__name__},", _own_axes(node)
        scope = node.inner if isinstance(node, g.Loop) else node.scope
        written = [node.results[0][node.offset]] if isinstance(node, g.Reduce | g.Prefix | g.Update) else []
        for axis in {axis for x in (*g.expressions(node), *written) for axis in x.axes}.difference(axes):
            use(axis, scope)
        for element in (*loads(g.expressions(node)), *written):
            if element not in written:
                use(element.buffer, scope)
            loops = tuple(For(axis, ()) for axis in element.axes)
            require(is_in_bounds(Access(element, False, loops, ())), f"reaches outside {element.buffer.name}")
        for source, target, place in _copies(node):
            use(source, place)
            require(
                (source.dtype, source.size) == (target.dtype, target.size), "copies an array of another type"
            )
        if isinstance(node, g.Extern):
            for operand in node.operands:
                use(operand, scope)
            for array, given, result in node.arrays():
                batches = [node.batch] if result else [node.batch, node.batch[:-1]]
                types = [(array.dtype, math.prod(batch) * array.size) for batch in batches]
                require(all((x.dtype, x.size) in types for x in (given, result) if x), "passes another type")
        if isinstance(node, g.Reduce):
            kept = [axis for axis in node.axes if axis not in node.reduced]
            covers = volume(kept) == node.results[0].size and all(slice_stride(node.offset, x) for x in kept)
            require(covers, "does not give each element of its result one value")
        require(homes.keys().isdisjoint(node.results), "makes an array that exists already")
        homes |= dict.fromkeys(node.results, node.scope)
    where = "an output"
    for output in graph.outputs:
        use(output, graph.scope)


def _own_axes(node: g.Node) -> Sequence[Expr]:
    if isinstance(node, g.Compute):
        return [g.position(node.results[0].size)]
    return [] if isinstance(node, g.Extern | g.Loop | g.Branch) else node.axes


def _copies(node: g.Node) -> Iterator[tuple[Buffer, Buffer, g.Scope]]:
    """The arrays that a node takes whole, what each becomes, and where."""
    if isinstance(node, g.Update) and node.base:
        yield node.base, node.results[0], node.scope
    elif isinstance(node, g.Loop):
        for carry, result in zip(node.carries, node.results, strict=True):
            yield from [(carry.first, carry.state, node.scope)] if carry.first else []
            yield carry.next, result, node.inner
    elif isinstance(node, g.Branch):
        for arm, yields in zip(node.arms, node.yields, strict=True):
            yield from ((source, result, arm) for source, result in zip(yields, node.results, strict=True))
