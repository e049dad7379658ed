"""Lays out buffers in scratch memory and in outputs not yet written, and reuses the room of dead ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Alloc, Body, Program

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
        start = _lowest_gap(self.spans.values(), size := _padded(size))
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


def lodgings(program: Program, least_bytes: int) -> dict[Buffer, tuple[Buffer, int]]:
    """For large temporaries, an output that is first written after their last use, and an offset in it."""
    body, born, firsts = program.body, {}, dict[Buffer, int]()
    for n, stmt in reversed(list(enumerate(body))):
        if isinstance(stmt, Alloc):
            born[stmt.buffer] = n
        firsts.update(dict.fromkeys(stmt.accesses, n))
    hosts = [x for x in program.outputs if x.bytes >= least_bytes and x not in program.inputs]
    hosts.sort(key=lambda output: output.bytes)
    lives = {x: range(born[x], n + 1) for n, done in last_uses(body).items() for x in done}
    tenants: dict[Buffer, list[Buffer]] = defaultdict(list)
    found: dict[Buffer, tuple[Buffer, int]] = {}
    for buffer in sorted((x for x in lives if x.bytes >= least_bytes), key=lambda x: -x.bytes):
        life = lives[buffer]
        for host in (x for x in hosts if x.bytes >= buffer.bytes and firsts[x] >= life.stop):
            beside = [x for x in tenants[host] if lives[x].start < life.stop and life.start < lives[x].stop]
            start = _lowest_gap([(found[x][1], found[x][1] + _padded(x.bytes)) for x in beside], buffer.bytes)
            if start + buffer.bytes <= host.bytes:
                found[buffer] = host, start
                tenants[host].append(buffer)
                break
    return found


def _padded(size: int) -> int:
    size = -(-size // _ALIGNMENT) * _ALIGNMENT
    return size + _SKEW * (size % _PAGE == 0 < size)


def _lowest_gap(taken: Iterable[tuple[int, int]], size: int) -> int:
    start = 0
    for begin, end in sorted(taken):
        if begin - start >= size:
            break
        start = max(start, end)
    return start
