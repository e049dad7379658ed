"""How a sort is done: each method's work is counted and priced, and the cheapest is taken."""

from __future__ import annotations

import enum
import functools
import math
from collections import Counter
from dataclasses import dataclass, replace

from cinnjax.policy.estimate import Work
from cinnjax.policy.offload.rates import RATES
from cinnjax.policy.plan import Chooser

LONGEST_RANKED = 4096
"""All pairs are compared in no longer a row."""

LEAST_PIECE = 4096
"""A thread's piece of one row must repay its wake-up and the merge."""

SHORT_RANGE = 96
"""A selection sorts a range whole once it could skip no more elements than this."""

MOST_WINDOWS = 32
"""Of more separate ranks, all those between count as read too. It bounds the search for them."""

FOLLOWED_MAPS = 6
"""Reads of a sort's result are followed through so many maps and views."""

# Each pass is code of its own.
_MOST_PASSES = 16

_GROUP_SIZES = (4, 8, 16, 32, 64)

# Fewer rows than this are sorted in turn, each on all threads, if they are so long that the merges are a
# small part. It must not depend on the threads, as it decides how the sums around the sort are cut.
_FEW_ROWS, _LONG_ROW = 8, 1 << 18

# Elements that must be fetched from the input are looked for in a pass of their own if at least 1/this of
# the row is read.
_PATCHED_SHARE = 8

# The instructions in a nanosecond of the rates, which are for two threads.
_INSTRUCTIONS = 12

Windows = tuple[tuple[int, int], ...]
"""Ranges of ranks, each a start and a stop, in rising order and apart."""


class Method(enum.IntEnum):
    RANKS = enum.auto()  # each element counts those that go before it
    PASSES = enum.auto()  # each pass finds the next element from one end
    GROUPS = enum.auto()  # the k first elements lie in the k groups whose own first come first
    SELECTION = enum.auto()  # partitions around the ranks that are read
    LIBRARY = enum.auto()


@dataclass(frozen=True, slots=True)
class Problem:
    """Rows to be sorted by keys of so many bits, of which only the ranks in `windows` are read.

    One that `is_bare` wants only its key back, and so needs no positions.
    """

    rows: int
    length: int
    key_bits: tuple[int, ...]
    windows: Windows
    has_library: bool
    is_bare: bool = False

    @property
    def position_bits(self) -> int:
        return (self.length - 1).bit_length()

    @property
    def head(self) -> int:
        """How far the windows reach from the nearer end."""
        return min(self.windows[-1][1], self.length - self.windows[0][0])

    @property
    def wanted(self) -> int:
        return sum(stop - start for start, stop in self.windows)

    @property
    def digits(self) -> list[int]:
        """The bits of the keys that fit in a word beside a position, from the most significant."""
        room = 64 - self.position_bits
        whole, rest = divmod(sum(self.key_bits), room)
        return [room] * whole + [rest] * bool(rest)

    def in_groups(self, size: int) -> tuple[Problem, Problem, Problem]:
        """To choose the groups, to put them back in order, and to choose among their elements."""
        first = replace(self, windows=((0, self.head),), is_bare=False)
        return (
            replace(first, length=-(-self.length // size)),
            replace(first, length=self.head, key_bits=(32,), is_bare=True),
            replace(first, length=self.head * size),
        )


def method(chooser: Chooser, problem: Problem) -> Method | None:
    """None if no method can do it."""
    if not (found := _ways(problem)):
        return None
    return Method(chooser.choose("sort_method", min(found, key=lambda way: _time(found[way])), found))


def work(problem: Problem) -> Work | None:
    """That of the cheapest method."""
    return min(_ways(problem).values(), key=_time, default=None)


def group_size(problem: Problem) -> int:
    sizes = _groupings(problem)
    return min(sizes, key=lambda size: _time(sizes[size]))


def is_threaded(problem: Problem) -> bool:
    least = 2 * LEAST_PIECE if problem.rows == 1 else _LONG_ROW
    return problem.rows < _FEW_ROWS and problem.length >= least


def patches(problem: Problem) -> bool:
    return _PATCHED_SHARE * problem.wanted >= problem.length


def instructions(problem: Problem, bits: int, way: Method) -> float:
    """For one call, on words of so many bits."""
    return _INSTRUCTIONS * _time(_call(replace(problem, rows=1), bits, way))


def refining_instructions(problem: Problem) -> float:
    """Ties are taken to be few."""
    return _INSTRUCTIONS * _time({"sort_call": 1, "sort_key": problem.length})


def _time(work: Work) -> float:
    return sum(count * RATES[unit][0] for unit, count in work.items())


@functools.lru_cache(maxsize=4096)
def _ways(problem: Problem) -> dict[Method, Work]:
    size, ways = problem.rows * problem.length, dict[Method, Work]()
    if problem.length <= LONGEST_RANKED:
        words = sum(max(1, bits // 32) for bits in problem.key_bits)
        ways[Method.RANKS] = {"ranked": size * problem.length * words, "sort_key": 1.5 * size}
    if problem.head <= _MOST_PASSES and len(problem.digits) == 1:
        ways[Method.PASSES] = {"selected": size * problem.head}
    if problem.has_library:
        ways[Method.LIBRARY] = _in_words(problem, Method.LIBRARY)
        if problem.wanted < problem.length and len(problem.digits) == 1:
            ways[Method.SELECTION] = _in_words(problem, Method.SELECTION)
        if groupings := _groupings(problem):
            ways[Method.GROUPS] = min(groupings.values(), key=_time)
    return ways


def _groupings(problem: Problem) -> dict[int, Work]:
    found = {}
    for size in _GROUP_SIZES if len(problem.key_bits) == 1 else ():
        if problem.head * size <= problem.length // 2:
            parts = problem.in_groups(size)
            scanned = problem.rows * problem.length * max(1, problem.key_bits[0] // 32)
            own: Work = {
                "grouped_key": scanned,
                "sort_key": problem.rows * (parts[0].length + parts[2].length),
            }
            found[size] = _total(own, *filter(None, map(work, parts)))
    return found


def _in_words(problem: Problem, way: Method) -> Work:
    """Each word is packed and unpacked. With a position in it, something is then fetched from there."""
    size = problem.rows * problem.length
    if problem.is_bare:
        return _total({"sort_key": size}, _call(problem, problem.key_bits[0], way))
    moved = size * (2 * len(problem.digits) - 1) + problem.rows * problem.wanted
    return _total({"sort_key": moved}, _call(problem, problem.digits[0] + problem.position_bits, way))


def _call(problem: Problem, bits: int, way: Method) -> Work:
    count, partitioned = problem.length, 0.0
    if way is Method.SELECTION:
        # One pass takes off an end. A window in the middle takes about two, and each doubling one more.
        inner = sum(start > 0 and stop < problem.length for start, stop in problem.windows)
        partitioned = problem.length * (1.2 + math.log2(1 + inner))
        count = min(count, problem.wanted + SHORT_RANGE * len(problem.windows))
    words = count * math.log2(count + 1) * (1 if bits <= 32 else 2)
    return {
        "sort_call": problem.rows,
        "sorted_word": problem.rows * words,
        "partitioned": problem.rows * partitioned,
    }


def _total(*parts: Work) -> Work:
    total = Counter[str]()
    for part in parts:
        total.update(part)
    return dict(total)
