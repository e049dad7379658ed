"""Finds where a sequence repeats itself, as the equations of equal layers do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# A period shows as the distance between equal runs of so many items. So many of the commonest are tried.
_WINDOW, _CANDIDATES = 8, 8


@dataclass(frozen=True, slots=True)
class Repeat:
    """From `start` to `stop`, each item equals the one that is `period` before it."""

    start: int
    stop: int
    period: int

    @property
    def saved(self) -> int:
        """The items in whole periods after the first."""
        return ((self.stop - self.start) // self.period - 1) * self.period


def repeats(items: Sequence[int]) -> list[Repeat]:
    """For some periods, the longest stretch of at least two. Those that save the most come first."""
    distances, seen = Counter[int](), dict[tuple[int, ...], int]()
    for n in range(len(items) - _WINDOW + 1):
        if (window := tuple(items[n : n + _WINDOW])) in seen:
            distances[n - seen[window]] += 1
        seen[window] = n
    array, found = np.array(items), []
    for period, _ in distances.most_common(_CANDIDATES):
        breaks = np.flatnonzero(np.r_[True, array[period:] != array[:-period], True])
        longest = int(np.diff(breaks).argmax())
        found.append(Repeat(int(breaks[longest]), int(breaks[longest + 1]) - 1 + period, period))
    return sorted((repeat for repeat in found if repeat.saved > 0), key=lambda repeat: -repeat.saved)
