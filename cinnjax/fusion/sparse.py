"""Adds a mostly zero array to another in place, at the cost of its few other elements.

The gradient of every small read is such a sum. The updates are then added one by one, which rounds them more
coarsely, so repeated ones are added this way only in the form in which `jax.jit` does the same.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from cinnjax.ir import combiners
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.dtypes import F32
from cinnjax.ir.expr import Expr, const, convert
from cinnjax.ir.graph import Compute, Graph, Node, Update, position
from cinnjax.ir.products import volume

# The updates may touch at most 1/this of the array, and this many nodes are followed to find them.
_SPARSITY, _MOST_TERMS = 4, 64


@dataclass(frozen=True, slots=True)
class _Sum:
    """`node` adds to `dense` an array that is zero but for these `updates`."""

    node: Compute
    dense: Buffer
    updates: list[Update]


def add_in_place(graph: Graph, makers: dict[Buffer, Node], uses: Counter[Buffer]) -> Graph:
    search, nodes = _Search(makers, uses), list[Node]()
    for node in graph.nodes:
        found = search.as_sum(node) if isinstance(node, Compute) else None
        nodes += _updates(found) if found else [node]
    return replace(graph, nodes=tuple(nodes))


def _updates(found: _Sum) -> list[Node]:
    """The sum as a chain of additions."""
    chain, base, dtype = list[Node](), found.dense, found.dense.dtype
    if dtype.is_narrow:
        add = combiners.Combiner("combine", combiners.function("combine", [dtype] * 2, lambda *x: [_sum(*x)]))
    else:
        add = combiners.simple("add", dtype)
    for n, update in enumerate(found.updates, 1):
        result = found.node.results[0] if n == len(found.updates) else Buffer(base.dtype, base.size)
        chain.append(replace(update, results=(result,), scope=found.node.scope, base=base, combiner=add))
        base = result
    return chain


@dataclass(frozen=True, slots=True)
class _Search:
    makers: dict[Buffer, Node]
    uses: Counter[Buffer]

    def as_sum(self, node: Compute) -> _Sum | None:
        pair = _addends(node)
        for dense, other in zip(pair, reversed(pair), strict=True):
            updates = self.updates(other) or []
            if updates and all(x.shape == node.shape and self.is_zero(x.base) for x in updates if x.clashing):
                return _Sum(node, dense, updates)
        return None

    def updates(self, buffer: Buffer) -> list[Update] | None:
        """Those that the array is the sum of, if it is zero elsewhere and has no other use."""
        found: list[Update] = []
        pending = [buffer]
        for _ in range(_MOST_TERMS):
            if not pending:
                return found if _SPARSITY * sum(volume(x.axes) for x in found) <= buffer.size else None
            node = self.makers.get(part := pending.pop())
            if self.is_zero(part):
                continue
            if self.uses[part] > 1:
                break
            if isinstance(node, Update) and node.base and (_adds(node) or self.writes_over_zeros(node)):
                found.append(node)
                pending.append(node.base)
            elif addends := _addends(node):
                pending += addends
            else:
                break
        return None

    def writes_over_zeros(self, node: Update) -> bool:
        return not node.combiner and not node.clashing and self.is_zero(node.base)

    def is_zero(self, buffer: Buffer | None) -> bool:
        node = self.makers.get(buffer) if buffer else None
        return isinstance(node, Compute) and node.body is const(0, node.body.dtype)


def _sum(a: Expr, b: Expr) -> Expr:
    return convert(convert(a, F32) + convert(b, F32), a.dtype) if a.dtype.is_narrow else a + b


def _addends(node: Node | None) -> list[Buffer]:
    """The two arrays that the node adds, element by element, if that is what it does."""
    if not isinstance(node, Compute) or node.body.op != ("convert" if node.body.dtype.is_narrow else "add"):
        return []
    (result,), args = node.results, loads([node.body])
    is_plain = len(args) == 2 and all(
        (x.dtype, x.attr.size) == (result.dtype, result.size) and x.args[0] is position(result.size)
        for x in args
    )
    return [x.attr for x in args] if is_plain and node.body is _sum(*args) else []


def _adds(node: Update) -> bool:
    return node.combiner is not None and node.combiner.name == "add"
