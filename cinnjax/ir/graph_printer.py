"""The graph as text: a line for each node, indented by the depth of its loops and branches."""

from __future__ import annotations

from collections.abc import Iterable

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.folding import TRUE
from cinnjax.ir.graph import (
    Branch,
    Compute,
    Extern,
    Graph,
    Loop,
    Node,
    Prefix,
    Reduce,
    Update,
    coordinates,
    element_at,
)
from cinnjax.ir.index import ravel
from cinnjax.ir.printer import Printer, bare


def show_graph(graph: Graph) -> str:
    p = _GraphPrinter()
    lines = [f"inputs {p.declared(graph.inputs)}"]
    lines += [f"{'  ' * node.scope.depth}{p.declared(node.results)} = {p.node(node)}" for node in graph.nodes]
    return "\n".join([*lines, f"outputs {p.listed(graph.outputs)}"])


class _GraphPrinter(Printer):
    def listed(self, buffers: Iterable[Buffer | None]) -> str:
        return ", ".join(self.buffer(buffer) if buffer else "undefined" for buffer in buffers)

    def declared(self, buffers: Iterable[Buffer]) -> str:
        return ", ".join(f"{self.buffer(buffer)}: {buffer.dtype}[{buffer.size}]" for buffer in buffers)

    def text(self, *roots: Expr) -> str:
        """A part that is used again is named where it first appears."""
        nodes, texts = list(walk(roots)), dict[Expr, str]()
        shared = self.shared(nodes)

        def use(node: Expr) -> str:
            text = texts[node]
            if node in shared:
                shared.remove(node)
                texts[node] = self.name(object(), "v")
                return f"({texts[node]} := {bare(text)})"
            return text

        for node in nodes:
            texts[node] = self.expression(node, [*map(use, node.args)])
        return ", ".join(bare(use(root)) for root in roots)

    def over(self, axes: Iterable[Expr]) -> str:
        return "".join(f" for {self.text(axis)} < {axis.extent}" for axis in axes if axis.op == "axis")

    def node(self, node: Node) -> str:
        match node:
            case Compute(shape=shape):
                at = coordinates(shape)
                return f"compute {self.text(element_at(node, ravel(at, shape)))}{self.over(at)}"
            case Reduce() | Prefix():
                how = f"{type(node).__name__.lower()} {node.combiner.name} from {self.text(*node.inits)}"
                return (
                    f"{how}: [{self.text(node.offset)}] takes {self.text(*node.values)}{self.over(node.axes)}"
                )
            case Update():
                how = f"[{self.text(node.offset)}] {node.combiner.name if node.combiner else ''}="
                guard = "" if node.guard is TRUE else f" if {self.text(node.guard)}"
                value = f"{self.text(node.value)}{self.over(node.axes)}{guard}"
                return f"update {self.listed([node.base])}: {how} {value}"
            case Extern():
                return (
                    f"{node.routine.symbol}({self.listed(node.operands)}){self.over(coordinates(node.batch))}"
                )
            case Loop():
                carries = [f"{self.buffer(c.state)} = {self.listed([c.first, c.next])}" for c in node.carries]
                control = self.over([node.control]) or f" while {self.text(node.control)}"
                return f"loop{control}, first and next: {'; '.join(carries)}"
            case Branch():
                arms = " | ".join(map(self.listed, node.yields))
                return f"branch on {self.text(*node.conditions)}: {arms}"
