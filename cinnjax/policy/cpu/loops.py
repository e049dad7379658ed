"""What becomes of each loop on a CPU: pieces, threads, lanes, blocks and registers."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Collection, Sequence

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.combiners import LONGEST_SUM
from cinnjax.ir.dtypes import F32
from cinnjax.ir.loops import Alloc, Binding, Body, Dependence, For, Stmt, While, only_loop
from cinnjax.ir.uniformity import Uniformity
from cinnjax.policy.cpu import packing, vectors
from cinnjax.policy.cpu.cost import CostModel
from cinnjax.policy.instructions import traffic, waste
from cinnjax.policy.plan import Chooser
from cinnjax.target import Cpu
from cinnjax.transforms.distribute import cut
from cinnjax.transforms.owners import Key, find_key
from cinnjax.transforms.privatise import Shared, shared_folds
from cinnjax.transforms.split import breakpoints, pieces
from cinnjax.transforms.sums import longest_chain
from cinnjax.transforms.vectorise import Tiling, can_vectorise

# Work is counted in instructions. Moving this many bytes to or from the outer caches takes as long as one.
_BYTES_PER_INSTRUCTION = 8

# The least work for which threads pay, and for which they pay when they are likely to be awake already.
_WORTH_WAKING, _WORTH_SHARING = 80_000, 24_000

# More chunks balance the threads better, up to so many for each. A chunk must repay its start.
_CHUNKS_PER_THREAD, _LEAST_CHUNK = 32, 10_000

# What could change a result's bits must not depend on the threads, and is decided as if for so many.
_MANY_THREADS = 64

# To keep those busy, partial results may cost this share of the work. Any more of them must be all but free:
# they fit the first cache, or are this share of the bytes that their loop moves.
_MERGE_SHARE, _FREE_SHARE = 0.05, 1 / 256

# The work of clearing and merging one partial result. Two chunks pay with so many times all of it.
_MERGE, _TWO_CHUNKS_PAY = 2, 8

# A loop with fewer trips than this leaves the threads to a loop inside it that has this much work.
_FEW_CHUNKS, _AMPLE_WORK = 8, 8 * _WORTH_SHARING

# To take apart the index of two collapsed loops costs this much. Every host pays, and few gain, so it counts
# so many times against the idle threads that it avoids.
_DIVISION, _FEW_GAIN = 7, 16

# An owner's work to pass over a scatter's item, and to take one. The processor cannot predict which, and so
# no longer overlaps one item's cache misses with the next one's.
PASS_OVER, MISPREDICTION = 5, 160

# Owners add work, which is lost if the cores are busy, so they must be so many times as fast. More are
# no use once they would spend so little on their own items, beside passing over all.
_OWNERS_GAIN, _LEAST_TAKING = 1.5, 1 / 4

# Owners take turns at runs of about a page, which keeps them out of each other's cache lines, as long as each
# has so many turns, which evens out their items. None has less than a page.
_PAGE_BYTES, _TURNS = 4096, 8

# A loop is cut where its sources change only if that leaves this share of its cost, in so few pieces.
_PARTITION_GAIN, _MOST_PIECES = 0.85, 9

# A short loop is distributed if that leaves this share of its cost. A longer one would lose its locality, and
# it gets at most so many cuts, in a body of so many statements.
_DISTRIBUTION_GAIN, _SHORT_LOOP, _MOST_CUTS, _SHORT_BODY = 0.7, 256, 3, 64

# A point that other axes move across more than this share of a loop is no place to cut it.
_WIDEST_EDGE = 1 / 4

# Accumulators of up to so many vectors get buffers of their own, which can live in registers, if their loop
# has more than so many trips.
_REGISTERS, _FEW_TRIPS = 16, 4


class Threads(enum.Enum):
    """What the other threads are doing when a loop starts."""

    ASLEEP = enum.auto()
    AWAKE = enum.auto()
    BUSY = enum.auto()


class LoopPolicy:
    def __init__(self, cpu: Cpu, chooser: Chooser) -> None:
        self.cpu, self.chooser, self.costs = cpu, chooser, CostModel(cpu.vector_bits)

    def work(self, loop: For) -> float:
        return self.costs.cheapest(loop).cost + traffic(loop) / _BYTES_PER_INSTRUCTION

    def packs_columns(self, around: For | While, loop: For) -> int:
        """The longest rows to transpose before `around`, for the lanes of `loop` inside it."""
        is_long = loop.trips > packing.MOST_COLUMNS and self.costs.cheapest(loop).width > 1
        pays = isinstance(around, While) or around.trips >= packing.FEWEST_TRIPS
        return packing.MOST_COLUMNS * (is_long and self.chooser.whether("pack_columns", pays))

    def partitioned(self, loop: For) -> Body:
        """The loop, or its pieces between the points where its sources change."""
        cuts = breakpoints(loop, _WIDEST_EDGE)
        if not 0 < len(cuts) < _MOST_PIECES:
            return (loop,)
        parts = pieces(loop, cuts)
        pays = self.costs.cost(parts) < _PARTITION_GAIN * self.costs.cheapest(loop).cost
        return parts if self.chooser.whether("partition", pays) else (loop,)

    def distributed(self, loop: For) -> Body:
        """The loop, or several, if some parts of its body want the lanes along it and others inside it."""
        is_short = _FEW_CHUNKS <= loop.trips <= _SHORT_LOOP and len(loop.body) <= _SHORT_BODY
        if not (loop.is_parallel and is_short):
            return (loop,)
        parts: Body = (loop,)
        wide = [
            isinstance(x, For) and self.costs.cheapest(x).width > 1
            for x in loop.body
            if not isinstance(x, Alloc)
        ]
        runs = [len([*run]) for _, run in itertools.groupby(wide)]
        for length in runs[:-1][:_MOST_CUTS]:
            *done, rest = parts
            if isinstance(rest, For) and (halves := cut(rest, length)):
                parts = (*done, *halves)
            else:
                break
        fits = sum(x.buffer.bytes for x in parts if isinstance(x, Alloc)) <= self.cpu.l1_bytes // 2
        if len(parts) == 1 or not fits:
            return (loop,)
        pays = self.costs.cost(parts) < _DISTRIBUTION_GAIN * self.costs.cheapest(loop).cost
        return parts if self.chooser.whether("distribute", pays) else (loop,)

    def shares(self, loop: For, threads: Threads) -> bool:
        least = _WORTH_WAKING if threads is Threads.ASLEEP else _WORTH_SHARING
        has_own_threads = any(call.routine.is_threaded for call in loop.invokes)
        return self.chooser.whether("threads", self.work(loop) >= least and not has_own_threads)

    def tiling(self, loop: For, is_shared: bool) -> Tiling | None:
        if not can_vectorise(loop):
            return None
        width = self.chooser.choose("lanes", self.costs.cheapest(loop).width, (1, self.costs.width(loop)))
        return vectors.tiling(self.chooser, loop, width, is_shared, self.cpu) if width > 1 else None

    def takes_in_inner(self, loop: For) -> bool:
        """A short parallel loop is collapsed with one inside it that has no lanes, to make more chunks."""
        inner = only_loop(loop.body)
        if not (loop.is_parallel and inner and inner.is_parallel and self.costs.cheapest(inner).width == 1):
            return False
        idle = waste(loop.trips, _MANY_THREADS) - 1
        return idle * self.work(loop) > _FEW_GAIN * _DIVISION * loop.trips * inner.trips

    def chunks(self, loop: For, tiling: Tiling | None) -> int:
        """Only a parallel loop's depend on the threads, and never in whether there are several."""
        grains, work = math.ceil(loop.trips / (tiling.lanes if tiling else 1)), self.work(loop)
        if not tiling and grains < _FEW_CHUNKS and self._leaves_threads(loop):
            return 1
        partials = sum(found.size * len(found.fold.accumulators) for found in shared_folds(loop))
        merging, count, threads = _MERGE * partials + 1, max(1, int(work / _LEAST_CHUNK)), self.cpu.threads
        if loop.is_parallel:
            count = min(count - count % threads or count, _CHUNKS_PER_THREAD * threads)
        else:
            paid = max(_MERGE_SHARE * work / merging, 2 if work > _TWO_CHUNKS_PAY * merging else 1)
            free = max(self.cpu.l1_bytes, _FREE_SHARE * traffic(loop)) / (F32.bytes * partials + 1)
            count = 1 << int(math.log2(min(count, paid, max(_MANY_THREADS, free), LONGEST_SUM)))
        most = min(grains, _TWO_CHUNKS_PAY * work / merging)
        return self.chooser.choose("chunks", min(count, grains), range(1, int(most) + 1))

    def owners(self, loop: For, key: Key, chunks: int) -> int:
        """How many threads share each chunk of a scatter by its rows. It changes no bit."""
        work, size = self.work(loop) / chunks, key.rows * key.row_bytes
        passing = loop.trips / chunks * (PASS_OVER + self.costs.cost(key.before))
        taking = work + loop.trips / chunks * MISPREDICTION
        useful = min(taking / passing / _LEAST_TAKING, work / _LEAST_CHUNK, size / _PAGE_BYTES, key.rows)
        count = max(1, min(self.cpu.threads // chunks, int(useful)))
        pays = _OWNERS_GAIN * (passing + taking / count) < work
        return self.chooser.choose("owners", count if pays else 1, range(1, key.rows + 1))

    def run_of_rows(self, key: Key, owners: int) -> int:
        return 1 << int(math.log2(max(1, min(_PAGE_BYTES / key.row_bytes, key.rows / owners / _TURNS))))

    def key(self, loop: For) -> Key | None:
        """The rows by which a scatter may be shared. Items that could take threads themselves keep them."""
        key = find_key(loop) if loop.binding is Binding.NONE and not loop.is_parallel else None
        return key if key and self.work(loop) < _WORTH_SHARING * loop.trips else None

    def _leaves_threads(self, loop: For) -> bool:
        """Whether loops inside it share well, and hold all of its calls."""
        shared = [stmt for stmt in loop.body if self._shares_well(stmt)]
        return bool(shared) and sum(len(stmt.invokes) for stmt in shared) == len(loop.invokes)

    def _shares_well(self, stmt: Stmt) -> bool:
        if not isinstance(stmt, For) or not stmt.is_reorderable:
            return False
        return stmt.trips >= _MANY_THREADS and self.work(stmt) >= _AMPLE_WORK

    def sum_block(self, loop: For, sums: Sequence[Shared], lanes: int) -> int:
        """The iterations in a block. A loop of up to two blocks is left whole."""
        items = self.chooser.choose("sum_block", LONGEST_SUM // 2, range(2, LONGEST_SUM // 2))
        return lanes * max(1, items // longest_chain(loop.body, sums, LONGEST_SUM))

    def promoted(self, loop: For, arguments: Collection[Buffer]) -> list[Shared]:
        """The folds whose accumulators fit in registers, where LLVM would not put them by itself."""

        def pays(found: Shared) -> bool:
            buffers = [total.buffer for total in found.fold.accumulators]
            return loop.trips > _FEW_TRIPS and any(b.size > found.size or b in arguments for b in buffers)

        folds = shared_folds(loop) if loop.dependence is Dependence.REDUCTION else []
        room = _REGISTERS * self.cpu.vector_bits // F32.bits
        return [
            x for x in folds if x.size <= room and not x.scatters and self.chooser.whether("promote", pays(x))
        ]

    def row_packing(self, lanes: Uniformity, count: int) -> packing.RowPacking:
        return packing.RowPacking(self.chooser, lanes, self.cpu.l1_bytes // 2 // count)
