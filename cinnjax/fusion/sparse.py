"""Adds a mostly zero array to a loop's carry in place, at the cost of its few other elements.

The gradient of every small read in a loop is such a sum. All that adding the zeros does is to turn -0 into
+0. So only the first trip adds them, and the rewrite is made only where the loop cannot bring a -0 back.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cinnjax.ir import combiners
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, const
from cinnjax.ir.graph import Branch, Carry, Compute, Graph, Loop, Node, Scope, Update, position
from cinnjax.ir.products import volume

# The updates may touch at most 1/this of the array, and this many nodes are followed to find them.
_SPARSITY, _MOST_TERMS = 4, 64


@dataclass(frozen=True, slots=True)
class _Sum:
    """`node` adds to `dense` an array that is zero but for these `updates`."""

    node: Compute
    dense: Buffer
    updates: list[Update]


def add_in_place(graph: Graph, makers: dict[Buffer, Node]) -> Graph:
    search, replaced = _Search(makers), dict[Node, list[Node]]()
    for loop in graph.nodes:
        if not isinstance(loop, Loop) or loop.control.op != "axis":
            continue
        for carry in loop.carries:
            sums = search.sums(carry)
            for found in sums:
                replaced[found.node] = _updates(found, found.dense)
            if sums and search.may_be_minus_zero(carry):
                earliest = sums[-1]
                added, chosen = _zeros_once(earliest, loop)
                replaced[earliest.node] = [added, chosen, *_updates(earliest, chosen.results[0])]
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replaced.get(node, [node])))


def _zeros_once(found: _Sum, loop: Loop) -> tuple[Compute, Branch]:
    """The nodes of `dense + 0 if this is the first trip else dense`."""
    dense, shape, scope = found.dense, found.node.shape, found.node.scope
    first_trip, later = (Scope(scope, scope.depth + 1, trips) for trips in (loop.scope.trips, scope.trips))
    added, result = Buffer(dense.dtype, dense.size), Buffer(dense.dtype, dense.size)
    return (
        Compute((added,), first_trip, shape, dense[position(dense.size)] + 0),
        Branch((result,), scope, (shape,), (loop.control < 1,), (first_trip, later), ((added,), (dense,))),
    )


def _updates(found: _Sum, base: Buffer) -> list[Node]:
    """The sum as a chain of additions to `base`."""
    chain, add = list[Node](), combiners.simple("add", base.dtype)
    for n, update in enumerate(found.updates, 1):
        result = found.node.results[0] if n == len(found.updates) else Buffer(base.dtype, base.size)
        chain.append(replace(update, results=(result,), scope=found.node.scope, base=base, combiner=add))
        base = result
    return chain


@dataclass(frozen=True, slots=True)
class _Search:
    makers: dict[Buffer, Node]

    def sums(self, carry: Carry) -> list[_Sum]:
        """Those on the way back from the carry's next value to the carry, if nothing on it can make a -0."""
        found, buffer = list[_Sum](), carry.next
        while buffer is not carry.state:
            node = self.makers.get(buffer)
            if isinstance(node, Update) and node.base and (_adds(node) or _clears(node)):
                buffer = node.base
            elif isinstance(node, Compute) and not buffer.dtype.is_narrow and (sparse := self.as_sum(node)):
                found.append(sparse)
                buffer = sparse.dense
            else:
                return []
        return found

    def as_sum(self, node: Compute) -> _Sum | None:
        pair = _addends(node)
        for dense, other in zip(pair, reversed(pair), strict=True):
            if updates := self.updates(other):
                return _Sum(node, dense, updates)
        return None

    def updates(self, buffer: Buffer) -> list[Update] | None:
        """Those that the array is the sum of, if it is zero elsewhere."""
        found: list[Update] = []
        pending = [buffer]
        for _ in range(_MOST_TERMS):
            if not pending:
                return found if _SPARSITY * sum(volume(x.axes) for x in found) <= buffer.size else None
            node = self.makers.get(part := pending.pop())
            if isinstance(node, Update) and node.base and (_adds(node) or self.writes_over_zeros(node)):
                found.append(node)
                pending.append(node.base)
            elif addends := _addends(node):
                pending += addends
            elif not self.is_zero(part):
                break
        return None

    def writes_over_zeros(self, node: Update) -> bool:
        return not node.combiner and not node.clashing and self.is_zero(node.base)

    def constant(self, buffer: Buffer | None) -> Expr | None:
        node = self.makers.get(buffer) if buffer else None
        return node.body if isinstance(node, Compute) and node.body.op == "const" else None

    def is_zero(self, buffer: Buffer | None) -> bool:
        return buffer is not None and self.constant(buffer) is const(0, buffer.dtype)

    def may_be_minus_zero(self, carry: Carry) -> bool:
        first, dtype = self.constant(carry.first), carry.state.dtype
        return dtype.is_float and (first is None or first is const(-0.0, dtype))


def _addends(node: Node | None) -> list[Buffer]:
    """The two arrays that the node adds, element by element, if that is what it does."""
    if not isinstance(node, Compute) or node.body.op != "add":
        return []
    size, args = node.results[0].size, node.body.args
    is_plain = all(x.op == "load" and x.attr.size == size and x.args[0] is position(size) for x in args)
    return [x.attr for x in args] if is_plain else []


def _adds(node: Update) -> bool:
    return node.combiner is not None and node.combiner.name == "add"


def _clears(node: Update) -> bool:
    return node.combiner is None and node.value is const(0, node.value.dtype)
