"""Estimates the instructions that a loop runs, with and without the lanes, and so says who should get them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.costs import LIKELY_TRIPS, TABLE_VECTORS, weight
from cinnjax.ir.dtypes import BOOL, INDEX
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.loops import Body, Fold, For, Kind, Stmt, While, allocated, statements
from cinnjax.ir.products import volume
from cinnjax.ir.uniformity import Uniformity
from cinnjax.schedule.privatise import shared_folds
from cinnjax.schedule.transpose import SHUFFLED_STRIDE, runs

# In instructions for each lane: a gather, a scatter, and a fold that must take the lanes one by one.
_GATHER, _SCATTER, _ONE_BY_ONE = 1.5, 2.5, 5

# In instructions: each vector that goes through a tile, and going in and out of vectors at all.
_TRANSPOSE, _ENTRY = 7, 10

# A multiply-add in a register tile, with its share of the loads.
_PRODUCT_STEP = 1.5

# Private buffers beyond this many bytes in all no longer fit the cache, which makes every access dearer.
_MOST_PRIVATE = 1 << 19


@dataclass(frozen=True, slots=True)
class Plan:
    """The cheapest way found to run a loop. If `width` is 1, the lanes go to loops inside it, or to none."""

    cost: float
    width: int


@dataclass(slots=True)
class Planner:
    vector_bits: int
    _plans: dict[For, Plan] = field(default_factory=dict)

    def plan(self, loop: For) -> Plan:
        if loop.kind is Kind.PRODUCT:
            axes = [stmt.axis for stmt in statements([loop]) if isinstance(stmt, For)]
            return Plan(_PRODUCT_STEP * volume(axes) * _element_bits([loop]) / self.vector_bits, 1)
        if loop not in self._plans:
            plan = Plan(_Count(self, None).loop(loop), 1)
            if _can_have_lanes(loop):
                plan = min(plan, self._with_lanes(loop), key=lambda plan: plan.cost)
            self._plans[loop] = plan
        return self._plans[loop]

    def cost(self, body: Body) -> float:
        return sum(_Count(self, None).body(body, None))

    def _with_lanes(self, loop: For) -> Plan:
        width = min(self.vector_bits // _element_bits(loop.body), 1 << (loop.trips - 1).bit_length())
        lanes = Uniformity(loop.axis, loop.body)
        shared = [found for found in shared_folds(loop) if not found.scatters]
        tiled = runs(loop.body, lanes)
        plain = {run.buffer for run in tiled} | {total.attr for s in shared for total in s.fold.accumulators}
        each, once = _Count(self, lanes, width, plain).body(loop.body, loop)
        each += _TRANSPOSE * sum(max(run.length, width / 2 * (run.length > SHUFFLED_STRIDE)) for run in tiled)
        for found in shared:
            once += found.size * (
                2 + math.log2(width) * (2 * len(found.fold.accumulators) + _step(found.fold))
            )
        private = sum(buffer.bytes for buffer in lanes.varying) + 4 * sum(found.size for found in shared)
        crowding = 1 + min(2, private * width / _MOST_PRIVATE) * (private * width > _MOST_PRIVATE / 16)
        return Plan(math.ceil(loop.trips / width) * (each + 1) * crowding + once + _ENTRY, width)


def _can_have_lanes(loop: For) -> bool:
    """Lanes write in their order only if no inner loop brings them back to the same elements."""
    inside = max(
        [stmt.kind for stmt in statements(loop.body) if isinstance(stmt, For)], default=Kind.PARALLEL
    )
    if loop.kind is Kind.ORDERED:
        return inside is Kind.PARALLEL
    return loop.kind <= Kind.REDUCTION and loop.trips > 1


def _element_bits(body: Iterable[Stmt]) -> int:
    """The width of the values that most of the work is on. Narrower than 32 bits gains little."""
    work: Counter[bool] = Counter()
    for stmt in statements(body):
        for node in stmt.nodes:
            if node.dtype is not INDEX and node.dtype is not BOOL:
                work[node.dtype.bits == 64] += weight(node)
    return 64 if 2 * work[True] > work[False] else 32


def _step(fold: Fold) -> int:
    return sum(map(weight, walk(fold.combiner.step.results)))


@dataclass(slots=True)
class _Count:
    """Counts with the given `lanes`, or else lets each inner loop do its best. `plain` buffers are lane-minor."""

    planner: Planner
    lanes: Uniformity | None
    width: int = 1
    plain: set[Buffer] = field(default_factory=set)

    def loop(self, loop: For) -> float:
        each, once = self.body(loop.body, loop)
        return loop.trips * (each + (loop.trips > 4)) + once

    def body(self, body: Body, loop: For | None) -> tuple[float, float]:
        """The cost of each iteration, and of what can be done once before the loop."""
        each = once = 0.0
        changes: dict[int, bool] = {}
        for stmt in body:
            for node in stmt.nodes:
                if node.serial not in changes:
                    own = (
                        loop is None or node is loop.axis or (node.op == "load" and node.attr in loop.writes)
                    )
                    changes[node.serial] = own or any([changes[arg.serial] for arg in node.args])
                    cost = self.access(node, _GATHER) if node.op == "load" else weight(node)
                    each, once = (each + cost, once) if changes[node.serial] else (each, once + cost)
            if isinstance(stmt, For):
                each += self.loop(stmt) if self.lanes else self.planner.plan(stmt).cost
            elif stmt.bodies:
                trips = LIKELY_TRIPS if isinstance(stmt, While) else 1
                each += trips * (1 + sum(sum(self.body(inner, None)) for inner in stmt.bodies))
            else:
                each += sum(
                    self.access(t, _ONE_BY_ONE if isinstance(stmt, Fold) else _SCATTER) for t in stmt.targets
                )
                each += _step(stmt) if isinstance(stmt, Fold) else 0
        return each, once

    def access(self, load: Expr, per_lane: float) -> float:
        if not self.lanes:
            return 1
        address = self.lanes.address(load.args[0])
        if address.scattered is None:
            if load.attr in self.plain or address.stride == 1 or (not address.stride and per_lane == _GATHER):
                return 1
            if not address.stride and load.attr in self.lanes.private:
                return 1
            if address.stride == -1 or (abs(address.stride) <= SHUFFLED_STRIDE and per_lane == _GATHER):
                return 2 * abs(address.stride)
        elif (
            per_lane == _GATHER and address.scattered.high < TABLE_VECTORS * self.width and not address.stride
        ):
            return 3
        return 2 + per_lane * self.width


def size(body: Iterable[Stmt]) -> int:
    """The instructions in the code, whether or not they run."""
    total, seen = 0, set()
    for stmt in body:
        total += len(stmt.targets) + (_step(stmt) if isinstance(stmt, Fold) else 0)
        for node in stmt.nodes:
            if node.serial not in seen:
                seen.add(node.serial)
                total += (
                    min(weight(node), 1)
                    if node.op in ("div", "sqrt")
                    else weight(node) * (node.op != "linear")
                )
        copies = (
            math.ceil(stmt.axis.extent / stmt.width)
            if isinstance(stmt, For) and stmt.kind is Kind.LANES
            else 1
        )
        total += sum(3 + copies * size(inner) for inner in stmt.bodies if inner)
    return total


def gathers(loop: For, lanes: Uniformity) -> int:
    """How many loads take the lanes one by one."""
    return sum(
        lanes.address(offset).scattered is not None for offsets in loop.reads.values() for offset in offsets
    )


def traffic(stmt: Stmt) -> int:
    """The bytes that a statement reads and writes in buffers that outlive it, counting each element once."""
    local = allocated([stmt])
    axes = {inner.axis for inner in statements([stmt]) if isinstance(inner, For)}
    repeats = any(isinstance(inner, While) for inner in statements([stmt]))
    total = 0
    for accesses in (stmt.reads, stmt.writes):
        for buffer, offsets in accesses.items():
            if buffer not in local:
                reach = sum(math.prod(a.extent for a in offset.axes & axes) for offset in offsets)
                total += min(buffer.size, reach * (LIKELY_TRIPS if repeats else 1)) * buffer.dtype.bytes
    return total
