"""Facts about what loops and branches carry: which arrays change only in part, and which items have finished."""

from __future__ import annotations

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr
from cinnjax.ir.folding import FALSE
from cinnjax.ir.graph import (
    Branch,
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
from cinnjax.ir.rewrite import rewriter


def origins(graph: Graph) -> dict[Buffer, Buffer]:
    """For each array that is an older one with parts changed, in some arm at least, that older one."""
    found: dict[Buffer, Buffer] = {}
    scopes = {result: node.scope for node in graph.nodes for result in node.results}
    for node in graph.nodes:
        if isinstance(node, Update) and node.base:
            found[node.results[0]] = node.base
        elif isinstance(node, Loop):
            for result, carry in zip(node.results, node.carries, strict=True):
                if carry.first and carry.state in lineage(carry.next, found):
                    found[result] = carry.first
        elif isinstance(node, Branch):
            for n, result in enumerate(node.results):
                lines = [[arm[n], *lineage(arm[n], found)] for arm in node.yields]
                outside = [old for line in lines for old in line if scopes.get(old) not in node.arms]
                if outside:
                    found[result] = max(outside, key=outside.count)
    return found


def lineage(buffer: Buffer, found: dict[Buffer, Buffer]) -> list[Buffer]:
    line = []
    while buffer in found:
        line.append(buffer := found[buffer])
    return line


def updated_in_place(graph: Graph) -> set[Buffer]:
    return set(origins(graph).values())


def unfinished(loop: Loop, graph: Graph, makers: dict[Buffer, Node]) -> Buffer | None:
    """P, if the loop runs while `any(P)` and changes no carry where P is false. `vmap` makes such loops.

    If nothing else connects the items, each may then leave the loop as soon as it has finished.
    """
    test = makers.get(loop.control.attr) if loop.control.op == "load" else None
    if not isinstance(test, Reduce) or test.scope is not loop.inner or test.combiner.name != "or":
        return None
    if test.inits != (FALSE,) or test.values[0].op != "load":
        return None
    flags: Buffer = test.values[0].attr
    for node in graph.nodes:
        if test.results[0] in whole_operands(node) or (
            node is not loop and loop.control in loads(expressions(node))
        ):
            return None

    def cleared(load: Expr) -> Expr:
        view = makers.get(load.attr)
        is_view = isinstance(view, Compute) and view.body.op == "load" and view.body.attr is flags
        return FALSE if load.attr is flags or is_view else load

    when_finished = rewriter(finish=cleared)

    def stays(new: Buffer, old: Buffer) -> bool:
        node = makers.get(new)
        if isinstance(node, Update):
            return node.base is old and when_finished(node.guard) is FALSE
        return new is old or (
            isinstance(node, Compute) and when_finished(node.body) is old[position(old.size)]
        )

    return flags if all(stays(carry.next, carry.state) for carry in loop.carries) else None
