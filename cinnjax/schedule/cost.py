"""Estimates the instructions that each loop runs with and without the lanes, to say which should get them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.costs import LIKELY_TRIPS, TABLE_VECTORS, weight
from cinnjax.ir.dtypes import BOOL, F32, INDEX
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.loops import Body, Fold, For, Kind, Stmt, While, allocated, loops, statements
from cinnjax.ir.products import volume
from cinnjax.ir.uniformity import Uniformity
from cinnjax.schedule.privatise import Shared, shared_folds
from cinnjax.schedule.transpose import SHUFFLED_STRIDE, Run, runs

# In instructions for each lane: a gather, a scatter, and a fold that must take the lanes one by one.
_GATHER, _SCATTER, _ONE_BY_ONE = 1.5, 2.5, 5

# In instructions: each vector that goes through a tile, and going in and out of vectors at all.
_TRANSPOSE, _ENTRY = 7, 10

# A multiply-add in a register tile, with its share of the loads.
_PRODUCT_STEP = 1.5

# Private buffers beyond this many bytes in all no longer fit the cache, which makes every access dearer.
_MOST_PRIVATE = 1 << 19

# A loop of so few trips is likely to be written out, and so has no upkeep.
_FEW_TRIPS = 4

# In instructions: a look-up in a table that is held in registers, and the upkeep of a body in the code.
_LOOK_UP, _UPKEEP = 3, 3

# Where the size of the code differs from its time: slow single instructions, and sums that go into addresses.
_SIZES = {"div": 1, "sqrt": 1, "linear": 0}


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
            axes = [inner.axis for inner in loops([loop])]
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
        each += _TRANSPOSE * sum(_transposed_vectors(run, width) for run in tiled)
        once += sum(found.size * _across_lanes(found.fold, width) for found in shared)
        crowding = _crowding(width * private_bytes(lanes, shared))
        return Plan(math.ceil(loop.trips / width) * (each + 1) * crowding + once + _ENTRY, width)


def _transposed_vectors(run: Run, width: int) -> float:
    """A run that takes a whole square of shuffles costs at least half of one."""
    return max(run.length, width / 2) if run.length > SHUFFLED_STRIDE else run.length


def _across_lanes(fold: Fold, width: int) -> float:
    """To clear an accumulator, and to merge its lanes by halves: two shuffles and a step for each halving."""
    return 2 + math.log2(width) * (2 * len(fold.accumulators) + _step(fold))


def private_bytes(lanes: Uniformity, shared: Iterable[Shared]) -> int:
    """What each lane holds, once it has its own accumulators for the `shared` folds."""
    return sum(buffer.bytes for buffer in lanes.varying) + F32.bytes * sum(found.size for found in shared)


def _crowding(private: int) -> float:
    """The factor by which so many private bytes slow a loop down."""
    return 1 + min(2, private / _MOST_PRIVATE) if private > _MOST_PRIVATE / 16 else 1


def _can_have_lanes(loop: For) -> bool:
    """Lanes write in their order only if no inner loop brings them back to the same elements."""
    if loop.kind is Kind.ORDERED:
        return all(inner.kind is Kind.PARALLEL for inner in loops(loop.body))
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
    """Counts with the given `lanes`, or lets each inner loop do its best. `plain` buffers are lane-minor."""

    planner: Planner
    lanes: Uniformity | None
    width: int = 1
    plain: set[Buffer] = field(default_factory=set)

    def loop(self, loop: For) -> float:
        each, once = self.body(loop.body, loop)
        return loop.trips * (each + (loop.trips > _FEW_TRIPS)) + once

    def body(self, body: Body, loop: For | None) -> tuple[float, float]:
        """The cost of each iteration, and of what can be done once before the loop."""
        each = once = 0.0
        changes: dict[int, bool] = {}
        for stmt in body:
            for node in stmt.nodes:
                if node.serial not in changes:
                    is_written = node.op == "load" and loop is not None and node.attr in loop.writes
                    own = loop is None or node is loop.axis or is_written
                    changes[node.serial] = own or any(changes[arg.serial] for arg in node.args)
                    cost = self.access(node, _GATHER) if node.op == "load" else weight(node)
                    each, once = (each + cost, once) if changes[node.serial] else (each, once + cost)
            if isinstance(stmt, For):
                each += self.loop(stmt) if self.lanes else self.planner.plan(stmt).cost
            elif stmt.bodies:
                trips = LIKELY_TRIPS if isinstance(stmt, While) else 1
                each += trips * (1 + sum(sum(self.body(inner, None)) for inner in stmt.bodies))
            elif isinstance(stmt, Fold):
                each += sum(self.access(total, _ONE_BY_ONE) for total in stmt.targets) + _step(stmt)
            else:
                each += sum(self.access(target, _SCATTER) for target in stmt.targets)
        return each, once

    def access(self, load: Expr, per_lane: float) -> float:
        """`per_lane` is the cost if the lanes must go one by one, and so tells a read from a write."""
        if not self.lanes:
            return 1
        address, is_read = self.lanes.address(load.args[0]), per_lane == _GATHER
        stride = address.stride
        if address.scattered is None:
            is_scalar = not stride and (is_read or load.attr in self.lanes.private)
            if is_scalar or stride == 1 or load.attr in self.plain:
                return 1
            if stride == -1 or (is_read and abs(stride) <= SHUFFLED_STRIDE):
                return 2 * abs(stride)
        elif is_read and not stride and address.scattered.high < TABLE_VECTORS * self.width:
            return _LOOK_UP
        return 2 + per_lane * self.width


def size(body: Iterable[Stmt]) -> int:
    """The instructions in the code, whether or not they run."""
    total, seen = 0, set()
    for stmt in body:
        total += len(stmt.targets) + (_step(stmt) if isinstance(stmt, Fold) else 0)
        for node in stmt.nodes:
            if node.serial not in seen:
                seen.add(node.serial)
                total += _SIZES.get(node.op, weight(node))
        copies = stmt.vectors if isinstance(stmt, For) and stmt.kind is Kind.LANES else 1
        total += sum(_UPKEEP + copies * size(inner) for inner in stmt.bodies if inner)
    return total


def gathers(loop: For, lanes: Uniformity) -> int:
    """How many loads take the lanes one by one."""
    addresses = [lanes.address(offset) for offsets in loop.reads.values() for offset in offsets]
    return sum(address.scattered is not None for address in addresses)


def traffic(stmt: Stmt) -> int:
    """The bytes that a statement reads and writes in buffers that outlive it, counting each element once."""
    local = allocated([stmt])
    axes = {loop.axis for loop in loops([stmt])}
    repeats = any(isinstance(inner, While) for inner in statements([stmt]))
    total = 0
    for accesses in (stmt.reads, stmt.writes):
        for buffer, offsets in accesses.items():
            if buffer not in local:
                reach = sum(volume(offset.axes & axes) for offset in offsets)
                total += min(buffer.size, reach * (LIKELY_TRIPS if repeats else 1)) * buffer.dtype.bytes
    return total
