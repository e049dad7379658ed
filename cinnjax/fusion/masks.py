"""Loops over a batch of items that finish one by one. If those that have finished rest, each may leave alone.

`vmap` makes such loops, and so do libraries that keep a mask of the running items in a carry of their own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr
from cinnjax.ir.folding import FALSE, TRUE
from cinnjax.ir.graph import Carry, Compute, Graph, Loop, Node, Reduce, Update, element_at, position
from cinnjax.ir.liveness import producers, uses
from cinnjax.ir.rewrite import Rewrite, rewriter
from cinnjax.policy.graph import PROOF_NODES

_Makers = Mapping[Buffer, Node]


@dataclass(frozen=True, slots=True)
class Unfinished:
    """A loop runs only while `any_flag`, which is `any(flags)`, and changes no item whose flag is false."""

    flags: Buffer
    any_flag: Buffer


def unfinished(loop: Loop, makers: _Makers, used: Counter[Buffer]) -> Unfinished | None:
    test = _test(loop, makers, used)
    if test is None or not _rests(loop, test.values[0].buffer, makers, used):
        return None
    return Unfinished(test.values[0].buffer, test.results[0])


def follow_masks(graph: Graph) -> Graph:
    """Tests a loop by the mask that it carries, if that is false wherever the loop's own condition is.

    while any(x < 9): x = where(m, f(x), x); m &= x < 9    ->    while any(m): ...
    """
    makers, used, new = producers(graph.nodes), uses(graph), dict[Node, Node]()
    for loop in graph.nodes:
        if isinstance(loop, Loop) and (test := _test(loop, makers, used)):
            (flag,) = test.values
            for mask in loop.carries:
                is_alike = (mask.state.dtype, mask.state.size) == (flag.dtype, flag.buffer.size)
                if (
                    is_alike
                    and _rests(loop, mask.state, makers, used)
                    and _implies(loop, mask, flag.buffer, makers)
                ):
                    new[test] = replace(test, values=(mask.state[flag.args[0]],))
    return replace(graph, nodes=tuple(new.get(node, node) for node in graph.nodes)) if new else graph


def _test(loop: Loop, makers: _Makers, used: Counter[Buffer]) -> Reduce | None:
    """The `any` that must hold for the loop to go on, if nothing else reads it."""
    terms = [loop.control]
    for term in terms:
        node = makers.get(term.buffer) if term.op == "load" and used[term.buffer] == 1 else None
        if term.op == "and":
            terms += term.args
        elif isinstance(node, Compute) and term.buffer.size == 1:
            terms.append(node.body)
        elif isinstance(node, Reduce) and node.scope is loop.inner and node.combiner.name == "or":
            flag = node.values[0]
            if node.inits == (FALSE,) and flag.op == "load" and node.results[0].size == 1:
                return node
    return None


def _given(flags: Buffer, value: Expr, makers: _Makers, at: Expr | None = None) -> Rewrite:
    """Gives this value to the flag `at` an offset, or else to all, also where they are read through views."""

    def known(load: Expr) -> Expr:
        source = load
        while source.op == "load" and source.buffer is not flags:
            view = makers.get(source.buffer)
            if not isinstance(view, Compute) or view.body.op != "load":
                return load
            source = element_at(view, source.args[0])
        return value if source.op == "load" and (at is None or source.args[0] is at) else load

    return rewriter(finish=known)


def _rests(loop: Loop, flags: Buffer, makers: _Makers, used: Counter[Buffer]) -> bool:
    """Whether an item whose flag is false keeps that flag, and all that is read after the loop."""
    when_finished = _given(flags, FALSE, makers)

    def stays(new: Buffer, old: Buffer) -> bool:
        while isinstance(node := makers.get(new), Update):
            if node.base is None or when_finished(node.guard) is not FALSE:
                return False
            new = node.base
        if new is old:
            return True
        return isinstance(node, Compute) and when_finished(node.body) is when_finished(
            old[position(old.size)]
        )

    # Flags that are computed on each trip may depend on any carry, such as a count of the trips.
    is_carried = any(carry.state is flags for carry in loop.carries)
    return all(
        stays(carry.next, carry.state) or (is_carried and carry.state is not flags and not used[result])
        for result, carry in zip(loop.results, loop.carries, strict=True)
    )


def _implies(loop: Loop, mask: Carry, flags: Buffer, makers: _Makers) -> bool:
    """Whether an item's flag holds wherever its mask does: at the start, and after a trip that it takes."""
    if any(carry.first is None for carry in loop.carries) or mask.first is None:
        return False
    at = position(flags.size)
    condition, when_running = _expanded(flags[at], makers), _given(mask.state, TRUE, makers, at)

    def made(buffer: Buffer, offset: Expr) -> Expr:
        node = makers.get(buffer)
        return when_running(element_at(node, offset)) if isinstance(node, Compute) else buffer[offset]

    carries = {carry.state: carry for carry in loop.carries}

    def first(load: Expr) -> Expr:
        start = carries[load.buffer].first if load.buffer in carries else None
        return load if start is None else start[load.args[0]]

    def following(load: Expr) -> Expr:
        return made(carries[load.buffer].next, load.args[0]) if load.buffer in carries else load

    # A condition that reads a reduction, say, reads another array on each trip under the same name.
    read = [makers.get(load.buffer) for load in loads([condition])]
    if any(node is not None and node.scope.depth > loop.scope.depth for node in read):
        return False
    at_start, later = (
        _expanded(rewriter(finish=first)(condition), makers),
        rewriter(finish=following)(condition),
    )
    kept = {load.buffer for load in loads([later])}
    return _terms(at_start) <= _terms(_expanded(mask.first[at], makers)) and _terms(later) <= _terms(
        _expanded(made(mask.next, at), makers, kept)
    )


def _expanded(expr: Expr, makers: _Makers, kept: Collection[Buffer] = ()) -> Expr:
    """With element-wise nodes written in, but for the arrays that are `kept`."""
    budget = iter(range(PROOF_NODES))

    def expand(node: Expr) -> Expr | None:
        maker = makers.get(node.buffer) if node.op == "load" and node.buffer not in kept else None
        can_expand = isinstance(maker, Compute) and next(budget, None) is not None
        return element_at(maker, node.args[0]) if isinstance(maker, Compute) and can_expand else None

    return rewriter(expand)(expr)


def _terms(condition: Expr) -> set[Expr]:
    """Those that must all hold."""
    if condition.op == "and":
        return {term for arg in condition.args for term in _terms(arg)}
    return {condition} - {TRUE}
