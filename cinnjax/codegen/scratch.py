"""Lays out buffers in a group's scratch memory, and reuses the room of those that are done with."""

from __future__ import annotations

from collections import defaultdict

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Alloc, Body

# Whole cache lines, so that threads never share one.
_ALIGNMENT = 128

# Buffers that lie whole pages apart compete for the same few lines of the cache.
_PAGE, _SKEW = 4096, 3 * _ALIGNMENT


class Arena:
    """`size` is the most that was ever in use."""

    def __init__(self) -> None:
        self.size = 0
        self.spans: dict[object, tuple[int, int]] = {}

    def take(self, owner: object, size: int) -> int:
        """The lowest offset with enough room."""
        self.release(owner)
        start, size = 0, -(-size // _ALIGNMENT) * _ALIGNMENT
        size += _SKEW * (size % _PAGE == 0 < size)
        for begin, end in sorted(self.spans.values()):
            if begin - start >= size:
                break
            start = end
        self.spans[owner] = start, start + size
        self.size = max(self.size, start + size)
        return start

    def release(self, owner: object) -> None:
        self.spans.pop(owner, None)


def last_uses(body: Body) -> dict[int, list[Buffer]]:
    """For a statement's position, the buffers of this body that nothing after it needs."""
    last: dict[Buffer, int] = {}
    for n, stmt in enumerate(body):
        if isinstance(stmt, Alloc):
            last[stmt.buffer] = n
        elif last:
            last.update({buffer: n for buffer in stmt.accesses if buffer in last})
    found = defaultdict(list)
    for buffer, n in last.items():
        found[n].append(buffer)
    return found
