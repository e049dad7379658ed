"""What loops and branches carry: which arrays change only in part, and which decide when a loop ends."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.graph import Branch, Graph, Loop, Node, Update, operands


def origins(graph: Graph, kept_whole: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """For each array that is an older one with parts changed, in some arm at least, that older one.

    Carries whose states are `kept_whole` count as such, however much of them changes.
    """
    found: dict[Buffer, Buffer] = {}
    states = {c.state: node.inner for node in graph.nodes if isinstance(node, Loop) for c in node.carries}
    scopes = {result: node.scope for node in graph.nodes for result in node.results} | states
    destinations = _destinations(graph)

    def origin(branch: Branch, n: int) -> Buffer | None:
        """It must be free to change: not needed by later trips, and not the home of another carry."""
        arms, wanted, votes = set(branch.arms), destinations[branch.results[n]], Counter[Buffer]()
        for yields in branch.yields:
            line = [yields[n], *lineage(yields[n], found)]
            is_invariant = scopes.get(line[-1], graph.scope).trips < branch.scope.trips
            if line[-1] in wanted or not (is_invariant or (wanted and line[-1] in states)):
                weight = len(arms) + 1 if line[-1] in wanted else 1
                votes.update({old: weight for old in line if scopes.get(old) not in arms})
        return max(votes, key=votes.__getitem__, default=None)

    for node in graph.nodes:
        if isinstance(node, Update) and node.base:
            found[node.results[0]] = node.base
        elif isinstance(node, Loop):
            for result, carry in zip(node.results, node.carries, strict=True):
                if carry.first and (carry.state in kept_whole or carry.state in lineage(carry.next, found)):
                    found[result] = carry.first
        elif isinstance(node, Branch):
            found |= {result: old for n, result in enumerate(node.results) if (old := origin(node, n))}
    return found


def _destinations(graph: Graph) -> defaultdict[Buffer, set[Buffer]]:
    """For each array, the states of the carries that it, or a changed form of it, ends up in."""
    found = defaultdict[Buffer, set[Buffer]](set)
    for node in reversed(graph.nodes):
        if isinstance(node, Update) and node.base:
            found[node.base] |= found[node.results[0]]
        elif isinstance(node, Loop):
            for result, carry in zip(node.results, node.carries, strict=True):
                found[carry.next].add(carry.state)
                if carry.first:
                    found[carry.first] |= found[result]
        elif isinstance(node, Branch):
            for yields in node.yields:
                for result, given in zip(node.results, yields, strict=True):
                    found[given] |= found[result]
    return found


def lineage(buffer: Buffer, found: dict[Buffer, Buffer]) -> list[Buffer]:
    """The ever older arrays that `buffer` is a changed form of, given the `origins`."""
    line = []
    while buffer in found:
        line.append(buffer := found[buffer])
    return line


def tested(loop: Loop, makers: Mapping[Buffer, Node]) -> set[Buffer]:
    """The states on which it depends when the loop ends."""
    nexts = {carry.state: carry.next for carry in loop.carries}
    found, wanted = set[Buffer](), [load.buffer for load in loads([loop.control])]
    while wanted:
        if (buffer := wanted.pop()) not in found:
            found.add(buffer)
            if buffer in nexts:
                wanted.append(nexts[buffer])
            elif buffer in makers and makers[buffer].scope.depth > loop.scope.depth:
                wanted += operands(makers[buffer])
    return found & nexts.keys()
