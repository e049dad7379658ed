"""Adds a mostly zero array to another in place, at the cost of its few other elements.

The gradient of every small read is such a sum. Floats keep their association: updates that may meet are
summed first. Only the repeated indices of one scatter are added one by one, where XLA adds them so.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from cinnjax.ir import combiners
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.dtypes import BF16
from cinnjax.ir.expr import Expr, const
from cinnjax.ir.graph import Compute, Graph, Node, Update, position, tabulate
from cinnjax.ir.liveness import producers, prune, uses
from cinnjax.ir.rewrite import rewriter
from cinnjax.policy.graph import SPARSE_TERMS, adds_in_place
from cinnjax.policy.plan import Chooser


@dataclass(frozen=True, slots=True)
class _Sum:
    """`node` adds to `dense` an array that is zero but for these `updates`, or a multiple of it."""

    node: Compute
    dense: Buffer
    updates: list[Update]
    multiple: _Multiple | None = None

    @property
    def is_direct(self) -> bool:
        """Integers are simply added, and so is one update if it `_may_go_one_by_one`."""
        is_alone = len(self.updates) == 1 and _may_go_one_by_one(self.updates[0], self.node)
        return not self.multiple and (is_alone or not self.dense.dtype.is_float)

    @property
    def passes(self) -> int:
        """Those that `_updates` makes over each update."""
        return 1 if self.is_direct else 5

    @property
    def keeps_the_rest(self) -> bool:
        return not self.multiple or self.multiple.keeps_the_rest


@dataclass(frozen=True, slots=True)
class _Multiple:
    """The sum's element as a `formula` of that of the `sparse` array. Adding its zeros may change nothing."""

    formula: Expr
    sparse: Expr
    keeps_the_rest: bool


def add_in_place(graph: Graph, chooser: Chooser) -> Graph:
    search, nodes = _Search(producers(graph.nodes), uses(graph)), list[Node]()
    for node in graph.nodes:
        found = search.as_sum(node) if isinstance(node, Compute) else None
        pays = found and adds_in_place(chooser, found.updates, found.node, found.passes, found.keeps_the_rest)
        nodes += _updates(found) if found and pays else [node]
    return prune(replace(graph, nodes=tuple(nodes)))


def _updates(found: _Sum) -> list[Node]:
    """x + (u + v)    ->    old = x[u, v]; x[u, v] = 0; x[u] += u; x[v] += v; x[u, v] = old + x[u, v]"""
    nodes, array, scope, dtype = list[Node](), found.dense, found.node.scope, found.dense.dtype
    add = combiners.adding(dtype)

    def write(values: Sequence[Expr], combiner: combiners.Combiner | None = None) -> None:
        nonlocal array
        for update, value in zip(found.updates, values, strict=True):
            old, array = array, Buffer(dtype, array.size)
            nodes.append(
                replace(update, results=(array,), scope=scope, base=old, value=value, combiner=combiner)
            )

    def read() -> list[Expr]:
        tables = [tabulate(array[update.offset], update.axes, scope) for update in found.updates]
        nodes.extend(node for node, _ in tables)
        return [load for _, load in tables]

    def total(old: Expr, new: Expr) -> Expr:
        if not multiple:
            return combiners.rounded_sum(old, new)
        return rewriter(done={dense: old, multiple.sparse: new})(multiple.formula)

    values, multiple, zero = [update.value for update in found.updates], found.multiple, const(0, dtype)
    dense = array[position(array.size)]
    if found.is_direct:
        write(values, add)
    else:
        before = read()
        if not found.keeps_the_rest:
            array = Buffer(dtype, array.size)
            nodes.append(replace(found.node, results=(array,), body=total(dense, zero)))
        write([zero] * len(values))
        write(values, add)
        write(list(map(total, before, read())))
    last = nodes.pop()
    assert isinstance(last, Update)
    return [*nodes, replace(last, results=found.node.results)]


def _may_go_one_by_one(update: Update, total: Compute) -> bool:
    """Whether its items never meet, or XLA too would add them straight to the dense array.

    It does not in bfloat16, nor across the edge of a loop or branch, nor through a `select`. That leaves a
    guard which tests more than the indices.
    """
    is_selected = not {*loads([update.guard])} <= {*loads([update.offset])}
    is_folded_by_xla = update.value.dtype is not BF16 and update.scope is total.scope and not is_selected
    return not update.non_unique or is_folded_by_xla


@dataclass(frozen=True, slots=True)
class _Search:
    makers: dict[Buffer, Node]
    uses: Counter[Buffer]

    def as_sum(self, node: Compute) -> _Sum | None:
        pair = _addends(node)
        plain = [(dense, other, None) for dense, other in zip(pair, reversed(pair), strict=True)]
        for dense, other, multiple in (*plain, *self.multiples(node)):
            updates = self.updates(other) or []
            if updates and all(
                x.shape == node.shape for x in updates if x.non_unique and self.is_zero(x.base)
            ):
                return _Sum(node, dense, updates, multiple)
        return None

    def multiples(self, node: Compute) -> Iterator[tuple[Buffer, Buffer, _Multiple]]:
        """The ways to see the node as `dense + scalar * other` or `dense - scalar * other`, as in descent."""
        at, body = position(node.results[0].size), node.body
        is_sum = body.op in ("add", "sub") and body.dtype.is_float
        if not is_sum or not all(x.op == "load" and x.args[0] is at for x in body.args):
            return
        for dense, term in [body.args, body.args[::-1]][: 1 + (body.op == "add")]:
            formula, sign = body, -1.0 if body.op == "sub" else 1.0
            while self.uses[term.buffer] == 1 and (scaling := self.scaling(term, at)):
                product, inner, factor = scaling
                formula, term = rewriter(done={term: product})(formula), inner
                sign *= factor
            if term is not dense and (formula is not body or body.op == "sub"):
                yield dense.buffer, term.buffer, _Multiple(formula, term, -math.inf < sign < 0)

    def scaling(self, term: Expr, at: Expr) -> tuple[Expr, Expr, float] | None:
        """If `term` is a scalar times an element: that product, the element, and the scalar or else NaN."""
        maker = self.makers.get(term.buffer)
        if not isinstance(maker, Compute) or maker.body.op not in ("mul", "div", "neg"):
            return None
        makers = {load: self.makers.get(load.buffer) for load in loads([maker.body])}
        scalars = {x: m.body for x, m in makers.items() if isinstance(m, Compute) and not m.body.axes}
        product = rewriter(done=scalars)(maker.body)
        varying = [x for x in product.args if x.axes]
        if len(varying) != 1 or varying[0].op != "load" or varying[0].args[0] is not at:
            return None
        known = [float(x.value) for x in product.args if x.op == "const" and product.op == "mul"]
        return product, varying[0], -1 if product.op == "neg" else next(iter(known), math.nan)

    def updates(self, buffer: Buffer) -> list[Update] | None:
        """Those that give the array if they are added to zeros in order, if it has no other use."""
        found: list[Update] = []
        rest = buffer
        while not self.is_zero(rest):
            node = self.makers.get(rest)
            if self.uses[rest] > 1 or len(found) == SPARSE_TERMS:
                return None
            if isinstance(node, Update) and node.base and (_adds(node) or self.is_lone(rest)):
                update, rest = node, node.base
            elif any(map(self.is_lone, addends := _addends(node))):
                rest, lone = sorted(addends, key=self.is_lone)
                update = cast(Update, self.makers[lone])
            else:
                return None
            found.append(update)
        return found[::-1]

    def is_lone(self, buffer: Buffer) -> bool:
        """Whether the array is zeros with one update, which could as well be an addition, and has one use."""
        node = self.makers.get(buffer)
        if not isinstance(node, Update) or not self.is_zero(node.base) or self.uses[buffer] > 1:
            return False
        return _adds(node) or not (node.combiner or node.non_unique)

    def is_zero(self, buffer: Buffer | None) -> bool:
        node = self.makers.get(buffer) if buffer else None
        return isinstance(node, Compute) and node.body is const(0, node.body.dtype)


def _addends(node: Node | None) -> list[Buffer]:
    """The two arrays that the node adds, element by element, if that is what it does."""
    if not isinstance(node, Compute) or node.body.op != ("convert" if node.body.dtype.is_narrow else "add"):
        return []
    (result,), args = node.results, loads([node.body])
    is_plain = len(args) == 2 and all(
        (x.dtype, x.buffer.size) == (result.dtype, result.size) and x.args[0] is position(result.size)
        for x in args
    )
    return [x.buffer for x in args] if is_plain and node.body is combiners.rounded_sum(*args) else []


def _adds(node: Update) -> bool:
    return node.combiner is not None and node.combiner == combiners.adding(node.value.dtype)
