"""Merges supported nodes into the fewest groups that leave no cycle, in near-linear time.

Nodes run in levels: XLA's in the even ones, and ours in the odd ones, each of which is one group. No node has
an earlier level than its operands, so there is no cycle. With every node first placed as early as it can be,
each group reaches the next through one of XLA's nodes, so no two could merge. What is free to move then sinks
to the group that uses it, if that saves storing a value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cinnjax.policy.partition import SINKING_GROWTH


@dataclass(frozen=True, slots=True)
class Node:
    """`operands` are the positions of earlier nodes. `size` is that of the node's results, in bytes.

    `equations` counts those in the bodies of a loop or branch too. Nodes that do the same to arrays of the
    same types have the same `form`.
    """

    supported: bool
    operands: tuple[int, ...]
    size: int = 0
    is_result: bool = False
    equations: int = 1
    form: int = 0
    seconds: float = 0


def assign(nodes: Sequence[Node]) -> list[int]:
    """The level of each node."""
    level: list[int] = []
    users: list[list[int]] = [[] for _ in nodes]
    for position, node in enumerate(nodes):
        ready = max((level[operand] for operand in node.operands), default=0)
        level.append(ready + (ready % 2 != node.supported))
        for operand in node.operands:
            users[operand].append(position)

    def sink(part: Iterable[int]) -> None:
        inside = set(part)
        now = level[min(inside)]
        leaving = [(n, level[user]) for n in inside for user in users[n] if user not in inside]
        first_use = min((when for _, when in leaving), default=now)
        if first_use % 2 == 0 or first_use == now:
            return
        stored = max(nodes[n].size for n, _ in leaving)
        if all(nodes[x].size <= stored for n in inside for x in nodes[n].operands if x not in inside):
            for n in inside:
                level[n] = first_use

    for component in sorted(components(nodes, level), key=lambda part: -level[part[0]]):
        sink(component)
    # A single node moves only if its operands, which must then be stored in its place, are hardly larger.
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        here = [nodes[x].size for x in node.operands if level[x] == level[position]]
        if node.supported and not node.is_result and sum(here) < SINKING_GROWTH * node.size:
            sink([position])
    return level


def components(nodes: Sequence[Node], level: Sequence[int]) -> list[list[int]]:
    """The connected parts of each group."""
    leader = list(range(len(nodes)))

    def find(n: int) -> int:
        while leader[n] != n:
            leader[n] = leader[leader[n]]
            n = leader[n]
        return n

    for position, node in enumerate(nodes):
        for operand in node.operands:
            if node.supported and level[operand] == level[position]:
                leader[find(position)] = find(operand)
    parts = defaultdict(list)
    for position, node in enumerate(nodes):
        if node.supported:
            parts[find(position)].append(position)
    return list(parts.values())
