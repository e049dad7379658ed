"""Estimates a nest's cycles for each way of dealing it out, and takes the least.

A thread's instructions cost more as more threads share a core, and its waits for memory as they come in more
waves. An access costs more for each cache line that its warp touches, which is what makes accesses coalesce.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.costs import LIKELY_TRIPS, weight
from cinnjax.ir.expr import Expr, axis, walk
from cinnjax.ir.index import step, terms
from cinnjax.ir.loops import Body, Fold, For, Kind, Stmt, While, allocated, statements
from cinnjax.ir.rewrite import substitute
from cinnjax.schedule import gpu_nests
from cinnjax.schedule.cost import size, traffic
from cinnjax.schedule.gpu_nests import Items, Sharing
from cinnjax.schedule.gpu_statements import VECTOR_BYTES, WARP
from cinnjax.target import Gpu

# A block of 512 threads leaves each of them 128 registers.
WIDTHS = tuple(1 << power for power in range(10))

# For each core: instructions in a cycle, and the threads that are likely to fit on it at once.
LANES, _RESIDENT = 128, 1024

# In cycles: an instruction that waits for the one before, and a load of which a few are in flight at once.
_LATENCY, _WAIT = 3, 150

# A cache line, what each one costs a warp in instructions, and the size of an array that stays in L1.
_LINE, _PER_LINE, _CACHED_BYTES = 128, 3, 32 << 10

# In instructions: one step of a merge across threads, passing between warps, and sharing a loop at all.
_SHUFFLE, _BARRIER, _SHARING = 8, 30, 12

# A thread's share of a row stays in registers up to this length. Each further doubling costs this much.
_IN_REGISTERS, _BEYOND = 16, 0.15

# The most iterations that a thread takes side by side, and the code size that they may come to.
_MOST_VECTOR, _VECTOR_SIZE = 8, 1200

# A shorter loop is repeated by every thread, which keeps its arrays in registers.
_SHORTEST_SHARED = 8


@dataclass(frozen=True, slots=True)
class Spread:
    """Each thread takes `vector` neighbouring iterations at a time."""

    sharing: Sharing
    vector: int


@dataclass(frozen=True, slots=True)
class Plan:
    """Teams of `width` threads take an item each, or single threads take `vector` items."""

    items: Items
    width: int
    vector: int
    spreads: Mapping[For, Spread]
    cycles: float

    @property
    def teams(self) -> int:
        return self.items.loop.axis.extent // self.vector


@dataclass(slots=True)
class Planner:
    gpu: Gpu
    _items: dict[Stmt, list[Items]] = field(default_factory=dict)
    _spreads: dict[tuple[For, Items], list[Spread]] = field(default_factory=dict)
    _profiles: dict[Body, tuple[int, list[Expr]]] = field(default_factory=dict)
    _plans: dict[tuple[Items, int], Plan] = field(default_factory=dict)

    def best(self, stmt: Stmt, widths: Sequence[int] = WIDTHS) -> Plan:
        if stmt not in self._items:
            self._items[stmt] = list(gpu_nests.items(stmt))
        plans = [self.plan(items, width) for items in self._items[stmt] for width in widths]
        return min(plans, key=lambda plan: plan.cycles)

    def plan(self, items: Items, width: int) -> Plan:
        if (items, width) not in self._plans:
            vectors = _vectors(items.loop) if width == 1 else [1]
            plans = [self._plan(items, width, vector) for vector in vectors]
            self._plans[items, width] = min(plans, key=lambda plan: plan.cycles)
        return self._plans[items, width]

    def _plan(self, items: Items, width: int, vector: int) -> Plan:
        loop = items.loop
        each_core = max(width, loop.axis.extent // vector * width / self.gpu.cores)
        issue, wait = max(_LATENCY, each_core / LANES), _WAIT * max(1, each_core / _RESIDENT)
        count = _Count(self, items, allocated(loop.body), width, issue, wait)
        if width == 1:
            count = replace(count, across=loop.axis, vector=vector)
        spreads: dict[For, Spread] = {}
        busy = count.body(loop.body, spreads) * vector + _SHARING * issue
        if width > 1 and not spreads:
            busy = math.inf
        memory = traffic(loop) / self.gpu.bytes_per_cycle
        # The two overlap, though never quite, and that settles ties.
        return Plan(items, width, vector, spreads, max(busy, memory) + min(busy, memory) / 10)

    def spreads(self, loop: For, items: Items) -> list[Spread]:
        if (loop, items) not in self._spreads:
            self._spreads[loop, items] = [
                Spread(sharing, vector)
                for sharing in gpu_nests.sharings(loop, items.owned)
                if sharing.loop.trips >= _SHORTEST_SHARED
                for vector in _vectors(sharing.loop)
            ]
        return self._spreads[loop, items]

    def profile(self, body: Body) -> tuple[int, list[Expr]]:
        """The instructions and the accesses of the statements themselves."""
        if body not in self._profiles:
            nodes = dict.fromkeys(node for stmt in body for node in stmt.nodes)
            steps = [node for s in body if isinstance(s, Fold) for node in walk(s.combiner.step.results)]
            count = sum(weight(node) for node in (*nodes, *steps) if node.op not in ("load", "linear"))
            stores = [target for stmt in body if not isinstance(stmt, Fold) for target in stmt.targets]
            self._profiles[body] = count, [node for node in nodes if node.op == "load"] + stores
        return self._profiles[body]


def _vectors(loop: For) -> list[int]:
    """1, and the number of iterations that fills the widest access, if some access can be one."""
    inner = [s for outer in loop.body for body in outer.bodies for s in statements(body)]
    if any(isinstance(s, Fold) and s.combiner.in_order for s in inner):
        return [1]  # an inner loop would take the items out of their order
    if any(isinstance(s, While) for s in statements(loop.body)):
        return [1]
    local, code, best = allocated(loop.body), size(loop.body), 1
    for buffer, offsets in loop.accesses.items():
        if buffer not in local and step(offsets[0], loop.axis) == 1:
            vector = math.gcd(_MOST_VECTOR, VECTOR_BYTES // buffer.dtype.bytes, loop.trips, buffer.size)
            while vector > best and not (code * vector <= _VECTOR_SIZE and _aligned(offsets, loop, vector)):
                vector //= 2
            best = max(best, vector)
    return sorted({1, best})


def _aligned(offsets: Sequence[Expr], loop: For, vector: int) -> bool:
    first = substitute({loop.axis: axis(loop.trips // vector) * vector})
    return any(all(w % vector == 0 for w in terms(first(offset))[0].values()) for offset in offsets)


@dataclass(frozen=True, slots=True)
class _Count:
    """Counts one thread's cycles. Neighbours are `vector` apart along `across`, once that is set."""

    planner: Planner
    items: Items
    local: set[Buffer]
    width: int
    issue: float
    wait: float
    across: Expr | None = None
    vector: int = 1

    def body(self, body: Body, spreads: dict[For, Spread], loop: For | None = None) -> float:
        instructions, accesses = self.planner.profile(body)
        total = instructions * self.issue + sum(self.access(element, loop) for element in accesses)
        for stmt in body:
            if isinstance(stmt, For):
                cycles, chosen = min(self.ways(stmt), key=lambda way: way[0])
                total += cycles
                spreads |= chosen
            else:
                trips = LIKELY_TRIPS if isinstance(stmt, While) else 1
                total += trips * sum(self.body(inner, spreads) for inner in stmt.bodies if inner)
        return total

    def ways(self, loop: For) -> Iterator[tuple[float, dict[For, Spread]]]:
        inside: dict[For, Spread] = {}
        yield loop.trips * (self.body(loop.body, inside, loop) + self.issue * (loop.trips > 4)), inside
        if self.across is None:
            for spread in self.planner.spreads(loop, self.items):
                yield self.shared(spread), {loop: spread}

    def shared(self, spread: Spread) -> float:
        sharing, loop = spread.sharing, spread.sharing.loop
        tiles = math.ceil(loop.trips / (self.width * spread.vector))
        each = replace(self, across=loop.axis, vector=spread.vector).body(loop.body, {}, loop)
        share = tiles * spread.vector
        crowding = 1 + _BEYOND * max(0, math.log2(share / _IN_REGISTERS))
        merges = sum(found.size * len(found.fold.accumulators) for found in sharing.folds)
        merges += 2 * tiles * sum(len(fold.accumulators) for fold in sharing.prefixes)
        merge = _SHUFFLE * math.log2(self.width) + _BARRIER * (self.width > WARP)
        return share * each * crowding + (merges * merge + _SHARING) * self.issue

    def access(self, element: Expr, loop: For | None) -> float:
        buffer, (offset,) = element.attr, element.args
        if buffer in self.local:
            fits = buffer.size <= 2 * _IN_REGISTERS * self.width
            return self.issue * (buffer.size > 1) if fits else _PER_LINE * self.issue + self.wait / 4
        gathers = bool(loads([offset]))
        if loop and loop.axis not in offset.axes and not gathers and len(loop.accesses[buffer]) == 1:
            return self.issue / 4  # it stays in a register
        item, bytes_each = self.items.loop.axis, buffer.dtype.bytes
        apart = math.inf if gathers else step(offset, item)
        along = apart if self.across is item else 0 if self.across is None else step(offset, self.across)
        lanes = WARP if self.across is item else min(self.width, WARP)
        lines = _lines(lanes, along * self.vector * bytes_each) * _lines(WARP // lanes, apart * bytes_each)
        cycles = (1 + _PER_LINE * lines) * self.issue + self.wait / (
            8 if buffer.bytes <= _CACHED_BYTES else 1
        )
        return float(cycles / self.vector if along <= 1 else cycles)


def _lines(threads: int, stride: float) -> float:
    return max(1, threads * min(1, stride / _LINE))


def describe(plan: Plan) -> str:
    teams, spreads = plan.teams, plan.spreads.values()
    if plan.width == 1:
        notes = [f"a thread for each of {teams} items" if teams > 1 else "one thread"]
    else:
        notes = [f"{plan.width} threads" + (f" for each of {teams} items" if teams > 1 else " as one team")]
    if (vector := max([plan.vector, *[spread.vector for spread in spreads]])) > 1:
        notes.append(f"{vector} elements to an access")
    if any(spread.sharing.prefixes for spread in spreads):
        notes.append("running totals by shuffles")
    elif any(spread.sharing.folds for spread in spreads):
        notes.append("totals by shuffles")
    serial = [s for s in statements(plan.items.loop.body) if s not in plan.spreads]
    if any(isinstance(s, While) or (isinstance(s, For) and s.kind is Kind.SERIAL) for s in serial):
        notes.append("whole loops inside")
    return ", ".join(notes)
