"""Cuts a long group into pieces: equal ones, which compile once, and others of bounded size.

Nesting stages, LLVM's work on one function, and XLA's on one call's aliases all grow faster than the
program. What crosses a cut has to be stored, so the cuts go where the fewest bytes are live.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from cinnjax.frontend.levels import Node
from cinnjax.frontend.repeats import Repeat, repeats
from cinnjax.policy import partition as limits
from cinnjax.policy.offload import decision


def pieces(nodes: Sequence[Node], levels: Sequence[int]) -> list[int]:
    """For each node, the number of its piece within its group. A piece needs no later one."""
    groups, stored = defaultdict(list), set[int]()
    for n, node in enumerate(nodes):
        stored.update([n] if node.is_result else [], [x for x in node.operands if levels[x] != levels[n]])
        if node.supported:
            groups[levels[n]].append(n)
    numbers = [0] * len(nodes)
    for members in groups.values():
        for number, piece in enumerate(_Group(nodes, members, stored).pieces()):
            for n in piece:
                numbers[n] = number
    return numbers


@dataclass(frozen=True, slots=True)
class _Group:
    """`stored` has the nodes whose results are in memory however the groups are cut."""

    nodes: Sequence[Node]
    members: list[int]
    stored: Collection[int]

    def pieces(self) -> list[list[int]]:
        if not self.members:
            return []
        if sum(self.nodes[n].equations for n in self.members) > 2 * limits.SAVED_EQUATIONS:
            for order in (self.members, self.by_result()):
                if parts := self.in_periods(order):
                    return [piece for part in parts for piece in replace(self, members=sorted(part)).pieces()]
        if sum(map(self.weight, self.members)) <= limits.PIECE_EQUATIONS:
            return [self.members]
        return min((list(self.cut(order)) for order in (self.members, self.by_result())), key=self.traffic)

    def in_periods(self, order: list[int]) -> list[list[int]] | None:
        """What comes before a repeat, its periods, and the rest, if those cuts cost next to no time.

        Where one period is too short for that, a piece has several.
        """
        found = repeats([self.nodes[n].form for n in order])
        prices = self.prices(order) if found else []
        for repeat in found:
            start = self.first_cut(repeat, prices)
            for length in range(repeat.period, (repeat.stop - start) // 2 + 1, repeat.period):
                ends = [*range(start, repeat.stop + 1, length)]
                first = order[start : start + length]
                saved = (len(ends) - 2) * sum(self.nodes[n].equations for n in first)
                handover = decision.cut_seconds(self.shared_bytes(first))
                if limits.cuts_at_periods(saved, handover, sum(self.nodes[n].seconds for n in first)):
                    return [order[begin:end] for begin, end in itertools.pairwise([0, *ends, len(order)])]
        return None

    def shared_bytes(self, piece: Sequence[int]) -> int:
        """Of what both the piece and the rest of the group make or read. Fused, they might move it once."""
        rest = {*self.members}.difference(piece)
        inside, outside = ({x for n in part for x in (n, *self.nodes[n].operands)} for part in (piece, rest))
        return sum(self.nodes[x].size for x in inside & outside)

    def first_cut(self, repeat: Repeat, prices: Sequence[float]) -> int:
        """Where the period is cheapest to cut. A place that leaves one more whole period may cost double."""
        spare = (repeat.stop - repeat.start) % repeat.period
        second = prices[repeat.start + repeat.period :][: repeat.period]
        return repeat.start + min(range(repeat.period), key=lambda n: second[n] * (1 if n <= spare else 2))

    def weight(self, n: int) -> float:
        """A loop cannot be cut, so however long it is, it leaves room for what comes before and after."""
        share = limits.PIECE_EQUATIONS / limits.PIECE_RESULTS * (n in self.stored)
        return max(min(self.nodes[n].equations, limits.PIECE_EQUATIONS / 4), share)

    def by_result(self) -> list[int]:
        """One result after another. It untangles steps that were each mapped over a tree of arrays."""
        order, waiting = [], set(self.members)
        stack = [(n, False) for n in self.members]
        while stack:
            n, is_ready = stack.pop()
            if is_ready:
                order.append(n)
            elif n in waiting:
                waiting.remove(n)
                stack += [(n, True), *((x, False) for x in self.nodes[n].operands)]
        return order

    def cut(self, order: list[int]) -> Iterator[list[int]]:
        """A piece has from half the limit to all of it, or more if it may not be cut there."""
        prices = self.prices(order)
        weights = [0, *itertools.accumulate(map(self.weight, order))]
        start, best = 0, 0
        for end in range(1, len(order) + 1):
            if weights[end] - weights[start] > limits.PIECE_EQUATIONS and best > start:
                yield order[start:best]
                start = best
            is_long = weights[end] - weights[start] >= limits.PIECE_EQUATIONS / 2
            if is_long and prices[end] < math.inf and (best == start or prices[end] <= prices[best]):
                best = end
        yield order[start:]

    def prices(self, order: list[int]) -> list[float]:
        """The bytes that a cut before each position would move, or infinity if one array is too large."""
        first, last = dict[int, int](), dict[int, int]()
        for position, n in enumerate(order):
            for x in (n, *self.nodes[n].operands):
                first.setdefault(x, position)
                last[x] = position
        largest = max([limits.CUT_BYTES, *(self.nodes[x].size for x in first if x in self.stored)])
        moved, barred = [0] * (len(order) + 1), [0] * (len(order) + 1)
        for x in first:
            for position, sign in (first[x] + 1, 1), (last[x] + 1, -1):
                moved[position] += sign * self.price(x)
                barred[position] += sign * (self.nodes[x].size > largest)
        totals = zip(itertools.accumulate(moved), itertools.accumulate(barred), strict=True)
        return [math.inf if is_barred else price for price, is_barred in totals]

    def price(self, n: int) -> int:
        """A value that is stored anyway only has to be read again."""
        return (self.nodes[n].size + limits.HANDOVER_BYTES) * (1 if n in self.stored else 2)

    def traffic(self, pieces: list[list[int]]) -> int:
        needs = ({x for n in piece for x in self.nodes[n].operands}.difference(piece) for piece in pieces)
        return sum(self.price(x) for inputs in needs for x in inputs)
