"""Adds a mostly zero array to a loop's carry in place, at the cost of its few other elements.

The gradient of every small read in a loop is such a sum. Adding the zeros would only turn -0 into +0, so that
is done once, before the loop, and the rewrite is made only where the loop cannot bring a -0 back.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cinnjax.ir import combiners
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, const
from cinnjax.ir.graph import Carry, Compute, Graph, Loop, Node, Update, position
from cinnjax.ir.products import volume

# The updates may touch at most 1/this of the array, and this many nodes are followed to find them.
_SPARSITY, _MOST_TERMS = 4, 64


def add_in_place(graph: Graph, makers: dict[Buffer, Node]) -> Graph:
    sums, replaced = _Sums(makers), dict[Node, list[Node]]()
    for loop in graph.nodes:
        if isinstance(loop, Loop) and loop.control.op == "axis":
            before, carries = list[Node](), []
            for carry in loop.carries:
                if carry.first and (found := sums.along(carry)):
                    replaced.update(found)
                    first = Buffer(carry.first.dtype, carry.first.size)
                    before.append(Compute((first,), loop.scope, carry.shape, sums.value(carry.first) + 0))
                    carry = replace(carry, first=first)
                carries.append(carry)
            replaced[loop] = [*before, replace(loop, carries=tuple(carries))]
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replaced.get(node, [node])))


@dataclass(frozen=True, slots=True)
class _Sums:
    makers: dict[Buffer, Node]

    def value(self, buffer: Buffer) -> Expr:
        node = self.makers.get(buffer)
        is_constant = isinstance(node, Compute) and node.body.op == "const"
        return node.body if is_constant and isinstance(node, Compute) else buffer[position(buffer.size)]

    def is_zero(self, buffer: Buffer | None) -> bool:
        return buffer is not None and self.value(buffer) is const(0, buffer.dtype)

    def addends(self, node: Node | None) -> list[Buffer]:
        if not isinstance(node, Compute) or node.body.op != "add":
            return []
        size, args = node.results[0].size, node.body.args
        is_plain = all(x.op == "load" and x.attr.size == size and x.args[0] is position(size) for x in args)
        return [x.attr for x in args] if is_plain else []

    def updates(self, buffer: Buffer) -> list[Update] | None:
        """Those that the array is the sum of, if it is zero elsewhere."""
        found, pending = [], [buffer]
        for _ in range(_MOST_TERMS):
            if not pending:
                return found if _SPARSITY * sum(volume(x.axes) for x in found) <= buffer.size else None
            node = self.makers.get(part := pending.pop())
            if isinstance(node, Update) and node.base and (_adds(node) or self.sets_zeros(node)):
                found.append(node)
                pending.append(node.base)
            elif addends := self.addends(node):
                pending += addends
            elif not self.is_zero(part):
                break
        return None

    def sets_zeros(self, node: Update) -> bool:
        return not node.combiner and not node.clashing and self.is_zero(node.base)

    def along(self, carry: Carry) -> dict[Node, list[Node]]:
        """The sums on the way from the carry to its next value, each with the updates that replace it."""
        found: dict[Node, list[Node]] = {}
        buffer = carry.next
        while buffer is not carry.state:
            node = self.makers.get(buffer)
            if (
                isinstance(node, Update)
                and node.base
                and (_adds(node) or (not node.combiner and node.value is const(0, buffer.dtype)))
            ):
                buffer = node.base
                continue
            pair = self.addends(node)
            choices = [
                (dense, few) for dense, x in zip(pair, pair[::-1], strict=True) if (few := self.updates(x))
            ]
            if not choices or not isinstance(node, Compute) or buffer.dtype.is_narrow:
                return {}
            buffer, few = choices[0]
            found[node], base, add = [], buffer, combiners.simple("add", buffer.dtype)
            for n, update in enumerate(few, 1):
                result = node.results[0] if n == len(few) else Buffer(base.dtype, base.size)
                found[node].append(
                    replace(update, results=(result,), scope=node.scope, base=base, combiner=add)
                )
                base = result
        return found


def _adds(node: Update) -> bool:
    return node.combiner is not None and node.combiner.name == "add"
