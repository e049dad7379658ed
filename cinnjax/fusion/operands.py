"""Lays out the operands and results of matrix products as register tiles need them, moving the least data.

The lanes run along the result's innermost axis, so one operand must have that axis innermost too. JAX's order
of the result is arbitrary: `einsum` often computes the transpose and turns it afterwards.

Only a small operand is copied whole. A large one is packed a panel at a time, by the product itself, which
also does any cheap work on the way: see `transforms/panels.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cinnjax.fusion.inline import Element, elements, whole
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.contractions import Contraction, is_contiguous, largest_load
from cinnjax.ir.dots import DOTS
from cinnjax.ir.expr import Expr
from cinnjax.ir.graph import (
    Compute,
    Graph,
    Loop,
    Node,
    Reduce,
    Scope,
    coordinates,
    expressions,
    only_axes,
    tabulate,
)
from cinnjax.ir.index import flatten, step, terms, volume
from cinnjax.ir.liveness import producers, prune
from cinnjax.ir.loops import Fold
from cinnjax.ir.rewrite import rewriter
from cinnjax.policy import contractions as policy
from cinnjax.policy.plan import Chooser
from cinnjax.target import Cpu


def lay_out_operands(graph: Graph, cpu: Cpu, chooser: Chooser) -> Graph:
    layout = _Layout(cpu, chooser, producers(graph.nodes), graph.scope)
    for node in graph.nodes:
        for buffer in {load.buffer for load in loads(expressions(node))}:
            layout.users[buffer].append(node)
        if isinstance(node, Loop):
            layout.homes.update({carry.state: node.inner for carry in node.carries})
    for node in graph.nodes:
        layout.visit(node)
    laid_out = replace(graph, nodes=tuple(layout.nodes), stored=frozenset(layout.operands))
    return prune(laid_out) if layout.operands else graph


@dataclass(slots=True)
class _Layout:
    """Collects the new `nodes`. `homes` has the scopes of carries, and `copies` the packed operands."""

    cpu: Cpu
    chooser: Chooser
    makers: dict[Buffer, Node]
    root: Scope
    users: dict[Buffer, list[Node]] = field(default_factory=lambda: defaultdict(list))
    homes: dict[Buffer, Scope] = field(default_factory=dict)
    copies: dict[tuple[Expr, Scope], Buffer] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    operands: set[Buffer] = field(default_factory=set)
    element: Element = field(default_factory=elements)

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self.makers.update(producers([node]))

    def source(self, value: Expr) -> Expr:
        """What a value loads, past any views."""
        while value.op == "load" and isinstance(view := self.makers.get(value.buffer), Compute):
            if view.body.op != "load":
                break
            value = self.element(view, value.args[0])
        return value

    def visit(self, node: Node) -> None:
        if isinstance(node, Compute) and node.body.op == "fma":
            return self.add(self.unrolled(node))
        if not isinstance(node, Reduce) or len(node.values) != 2:
            return self.add(node)
        result, values = node.results[0], tuple(map(self.source, node.values))
        product = Contraction.of(Fold((result[node.offset],), values, node.combiner), node.axes)
        if not product or any(value.op != "load" for value in values):
            return self.add(node)
        if policy.is_thin(product):
            packed = self.packed(node, product.right, (*product.batch, *product.columns, *product.contracted))
            self.operands.add(packed.buffer)
            return self.add(replace(node, values=(product.left, packed)))
        choices = [product.columns[-1], *product.rows, *product.columns[:-1]]
        moved = {choice: self.moved(node, product, choice) for choice in choices}
        self.tile(node, product, policy.innermost_axis(self.chooser, product, moved))

    def unrolled(self, node: Compute) -> Compute:
        """A product so short that it has become a map."""
        if not (axes := _axes(node)):
            return node
        body, packed = self.element(node, whole(node.shape)), {}
        for load in loads([body]):
            operand = self.source(load)
            if operand.op == "load" and policy.packs_for_map(operand, axes):
                packed[load] = self.packed(node, operand, axes)
                self.operands.add(packed[load].buffer)
        return tabulate(rewriter(done=packed)(body), axes, node.scope, *node.results)[0] if packed else node

    def tile(self, node: Reduce, given: Contraction, innermost: Expr) -> None:
        """Adds the product with this axis innermost, and a view that turns the result back."""
        order = kept = sorted(node.offset.axes, key=lambda a: -step(node.offset, a))
        if innermost is not kept[-1]:
            alike = given.rows if innermost in given.rows else given.columns
            order = sorted(kept, key=lambda a: (a in alike, a is innermost))
        (result,) = node.results
        turned = result if order == kept else Buffer(result.dtype, result.size)
        product = Contraction.of(Fold((turned[flatten(order)],), given.fold.values, node.combiner), node.axes)
        if not product or not (
            product.rows and policy.pays_to_tile(product, self.makers.__contains__, self.cpu.cache_bytes)
        ):
            return self.add(node)

        values = self.laid_out(node, product)
        self.operands.update(load.buffer for load in loads(values))
        self.add(replace(node, results=(turned,), offset=flatten(order), values=values))
        if turned is not result:
            self.add(tabulate(turned[flatten(order)], kept, node.scope, result)[0])

    def laid_out(self, node: Reduce, product: Contraction) -> tuple[Expr, ...]:
        """Each operand as what the product packs in panels, or else as an array that tiles can read."""
        given, found = (product.left, product.right), []
        sizes = [min(x.buffer.size, volume(x.axes & product.axes.difference(product.batch))) for x in given]
        sources = [*map(self.narrowest, given, sizes)]
        width = self.cpu.vector_bits // (8 * product.left.dtype.bytes)
        is_for_dot = any(dot.takes(*sources) and policy.has_instruction(dot, width, self.cpu) for dot in DOTS)
        for operand, source, size in zip(given, sources, sizes, strict=True):
            use = size * operand.dtype.bytes, node.scope.trips / self.home(node, operand).trips, is_for_dot
            if policy.packs_in_panels(self.chooser, *use, self.cpu.cache_bytes):
                operand = source
            elif operand is product.right and not is_contiguous(operand, product.columns[-1]):
                operand = self.packed(node, operand, (*product.batch, *product.contracted, *product.columns))
            found.append(operand)
        return tuple(found)

    def narrowest(self, operand: Expr, size: int) -> Expr:
        """The operand as cheap work on an array that is stored anyway, or else on the narrowest one."""
        best = value = source = operand
        while isinstance(maker := self.makers.get(source.buffer), Compute):
            body = rewriter(finish=self.source)(self.element(maker, source.args[0]))
            value = rewriter(done={source: body})(value)
            large = [x for x in loads([value]) if 2 * min(x.buffer.size, volume(x.axes)) > size]
            if maker.pieced or len(large) != 1 or not policy.is_cheap_to_pack(value):
                return best
            (source,) = large
            best = value if source.dtype.bits < largest_load(best).dtype.bits else best
        return value

    def moved(self, node: Reduce, product: Contraction, innermost: Expr) -> float:
        """The elements that are transposed if this axis is innermost."""
        operand = product.left if innermost in product.rows else product.right
        moved = float(node.results[0].size * (step(node.offset, innermost) != self.wanted(node.results[0])))
        if not is_contiguous(operand, innermost):
            moved += volume(operand.axes & {*node.axes}) * self.home(node, operand).trips / node.scope.trips
        return moved

    def wanted(self, result: Buffer) -> int:
        """The stride of the axis that the result's users have innermost."""
        users = self.users[result]
        if len(users) != 1 or not isinstance(view := users[0], Compute) or view.body.op != "load":
            return 1
        offset = self.element(view, whole(view.shape)).args[0]
        innermost = min(offset.axes, key=lambda a: step(whole(view.shape), a), default=offset)
        return terms(offset)[0].get(innermost, 1)

    def home(self, node: Compute | Reduce, operand: Expr) -> Scope:
        """Weights are packed before the loop that uses them."""
        if not operand.axes <= {*_axes(node)} or loads(operand.args):
            return node.scope
        maker = self.makers.get(operand.buffer)
        return maker.scope if maker else self.homes.get(operand.buffer, self.root)

    def packed(self, node: Compute | Reduce, operand: Expr, order: Sequence[Expr]) -> Expr:
        """The operand as a load from a copy that has its axes in this order."""
        axes = [a for a in order if a in operand.axes]
        copy, _ = tabulate(
            operand, axes, self.home(node, operand), Buffer(operand.dtype, volume(axes), "packed")
        )
        if (copy.body, copy.scope) not in self.copies:
            self.copies[copy.body, copy.scope] = copy.results[0]
            self.add(copy)
        return self.copies[copy.body, copy.scope][flatten(axes)]


def _axes(node: Compute | Reduce) -> tuple[Expr, ...]:
    return node.axes if isinstance(node, Reduce) else only_axes(coordinates(node.shape))
