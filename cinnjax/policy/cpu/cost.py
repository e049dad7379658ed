"""Estimates the instructions that each loop runs with and without the lanes, to say which should get them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.dtypes import BOOL, F32, INDEX
from cinnjax.ir.expr import Expr
from cinnjax.ir.index import volume
from cinnjax.ir.loops import Binding, Body, Fold, For, Invoke, Stmt, Store, While, loops, statements
from cinnjax.ir.uniformity import Uniformity
from cinnjax.policy.cpu.packing import SHUFFLED_STRIDE, worth_packing
from cinnjax.policy.instructions import LIKELY_TRIPS, TABLE_VECTORS, step_weight, weight
from cinnjax.transforms.pack import Run
from cinnjax.transforms.privatise import Shared, shared_folds
from cinnjax.transforms.vectorise import can_vectorise

# In instructions for each lane: a gather, a scatter, and a fold that must take the lanes one by one.
_GATHER, _SCATTER, _ONE_BY_ONE = 1.5, 2.5, 5

# In instructions: each vector that goes through a tile, and going in and out of vectors at all.
_TRANSPOSE, _ENTRY = 7, 10

# A multiply-add in a register tile, with its share of the loads.
_PRODUCT_STEP = 1.5

# Private buffers beyond this many bytes in all no longer fit the cache, which makes every access dearer.
_MOST_PRIVATE = 1 << 19

# A loop of so few trips is likely to be unrolled, and so has no overhead.
_FEW_TRIPS = 4

# In instructions: a look-up in a table that is held in registers.
_LOOK_UP = 3


@dataclass(frozen=True, slots=True)
class Cheapest:
    """The cheapest way found to run a loop. If `width` is 1, the lanes go to loops inside it, or to none."""

    cost: float
    width: int


@dataclass(slots=True)
class CostModel:
    vector_bits: int
    _known: dict[For, Cheapest] = field(default_factory=dict)

    def cheapest(self, loop: For) -> Cheapest:
        if loop.binding is Binding.PRODUCT:
            axes = [inner.axis for inner in loops([loop])]
            return Cheapest(_PRODUCT_STEP * volume(axes) * _element_bits([loop]) / self.vector_bits, 1)
        if loop not in self._known:
            ways = [Cheapest(_Count(self, None).loop(loop), 1)]
            ways += [self._with_lanes(loop)] if can_vectorise(loop) else []
            self._known[loop] = min(ways, key=lambda way: way.cost)
        return self._known[loop]

    def cost(self, body: Body) -> float:
        return sum(_Count(self, None).body(body, None))

    def width(self, loop: For) -> int:
        return min(self.vector_bits // _element_bits(loop.body), 1 << (loop.trips - 1).bit_length())

    def _with_lanes(self, loop: For) -> Cheapest:
        width = self.width(loop)
        lanes = Uniformity(loop.axis, loop.body)
        shared = [found for found in shared_folds(loop) if not found.scatters]
        tiled = worth_packing(loop.body, lanes)
        plain = {run.buffer for run in tiled} | {
            total.buffer for s in shared for total in s.fold.accumulators
        }
        each, once = _Count(self, lanes, width, plain).body(loop.body, loop)
        # A run that is changed in place goes through its tile both ways.
        updated = {
            x.target.buffer
            for x in statements(loop.body)
            if isinstance(x, Store) and x.target in loads([x.value])
        }
        each += _TRANSPOSE * sum(
            _transposed_vectors(run, width) * (1 + (run.is_written and run.buffer in updated))
            for run in tiled
        )
        once += sum(found.size * _across_lanes(found.fold, width) for found in shared)
        crowding = _crowding(width * private_bytes(lanes, shared))
        return Cheapest(math.ceil(loop.trips / width) * (each + 1) * crowding + once + _ENTRY, width)


def _transposed_vectors(run: Run, width: int) -> float:
    """A run that takes a whole square of shuffles costs at least half of one."""
    return max(run.length, width / 2) if run.length > SHUFFLED_STRIDE else run.length


def _across_lanes(fold: Fold, width: int) -> float:
    """To clear an accumulator, and to merge its lanes by halves: two shuffles and a step for each halving."""
    return 2 + math.log2(width) * (2 * len(fold.accumulators) + step_weight(fold))


def private_bytes(lanes: Uniformity, shared: Iterable[Shared]) -> int:
    """What each lane holds, once it has its own accumulators for the `shared` folds."""
    return sum(buffer.bytes for buffer in lanes.varying) + F32.bytes * sum(found.size for found in shared)


def _crowding(private: int) -> float:
    """The factor by which so many private bytes slow a loop down."""
    return 1 + min(2, private / _MOST_PRIVATE) if private > _MOST_PRIVATE / 16 else 1


def _element_bits(body: Iterable[Stmt]) -> int:
    """The width of the values that most of the work is on. Narrower than 32 bits gains little."""
    work: Counter[bool] = Counter()
    for stmt in statements(body):
        for node in stmt.nodes:
            if node.dtype is not INDEX and node.dtype is not BOOL:
                work[node.dtype.bits == 64] += weight(node)
    return 64 if 2 * work[True] > work[False] else 32


@dataclass(slots=True)
class _Count:
    """Counts with the given `lanes`, or lets each inner loop do its best. `plain` buffers are lane-minor."""

    model: CostModel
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
                    is_written = node.op == "load" and loop is not None and node.buffer in loop.writes
                    own = loop is None or node is loop.axis or is_written
                    changes[node.serial] = own or any(changes[arg.serial] for arg in node.args)
                    cost = self.access(node, _GATHER, is_read=True) if node.op == "load" else weight(node)
                    each, once = (each + cost, once) if changes[node.serial] else (each, once + cost)
            if isinstance(stmt, For):
                each += self.loop(stmt) if self.lanes else self.model.cheapest(stmt).cost
            elif stmt.bodies:
                trips = LIKELY_TRIPS if isinstance(stmt, While) else 1
                each += trips * (1 + sum(sum(self.body(inner, None)) for inner in stmt.bodies))
            elif isinstance(stmt, Invoke):
                each += stmt.routine.instructions
            elif isinstance(stmt, Fold):
                each += sum(self.access(total, _ONE_BY_ONE) for total in stmt.targets) + step_weight(stmt)
            else:
                each += sum(self.access(target, _SCATTER) for target in stmt.targets)
        return each, once

    def access(self, load: Expr, per_lane: float, is_read: bool = False) -> float:
        """`per_lane` is the cost if the lanes must go one by one."""
        if not self.lanes:
            return 1
        address = self.lanes.address(load.args[0])
        stride = address.stride
        if address.scattered is None:
            is_scalar = not stride and (is_read or load.buffer in self.lanes.private)
            if is_scalar or stride == 1 or load.buffer in self.plain:
                return 1
            if stride == -1 or (is_read and abs(stride) <= SHUFFLED_STRIDE):
                return 2 * abs(stride)
        elif is_read and not stride and address.scattered.high < TABLE_VECTORS * self.width:
            return _LOOK_UP
        return 2 + per_lane * self.width


def gathers(loop: For, lanes: Uniformity) -> int:
    """How many loads take the lanes one by one."""
    addresses = [lanes.address(offset) for offsets in loop.reads.values() for offset in offsets]
    return sum(address.scattered is not None for address in addresses)
