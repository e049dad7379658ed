"""Where loops keep their carries, and which loops are interchanged, fused or distributed."""

from __future__ import annotations

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import For
from cinnjax.ir.stages import executed
from cinnjax.policy.plan import Chooser

# A carry of so few elements is private to its loop, and so may live in registers, even if it changes in part.
_FEW_ELEMENTS = 32

# A smaller carry is cheap to copy, and may stay in registers.
_DOUBLE_BUFFER_BYTES = 1024

# `lax.map` is chosen to bound memory. Trips that run side by side need at most the first of these in all,
# unless each needs only the second, which any lane of any thread can spare.
_BATCH_BYTES, _LANE_BYTES = 1 << 20, 4 << 10

# Work that is the same for all items is repeated for each tile. It may be this many times one item's own if
# there are enough items for a vector, and otherwise only that share of it.
_MOST_REPEATED = 8

# So many items can fill the lanes.
_ENOUGH_ITEMS = 8

# A cluster gives up its best loop order only to share a buffer that is at least 1/this of its largest.
_SIGNIFICANT = 8

# A second read of a buffer costs this share of a write and a read. So many earlier readers are tried.
READ_SHARE, SIBLINGS = 0.5, 4

# A split in one stage can call for one in its neighbours. Chains longer than this are left unaligned.
ALIGNMENT_ROUNDS = 8

# With fewer trips than this, and more steps than that, the threads are worth more than a fused loop. This
# share of the work must be in inner loops that threads can take.
_ENOUGH_TRIPS, _MANY_STEPS, _WIDE_SHARE = 8, 1 << 24, 0.9

# Each chunk of a shared loop has its own copy of the sums in it. So many chunks are counted on, and sums of
# up to so many bytes cost nothing.
_LIKELY_CHUNKS, _FREE_SUMS = 8, 16 << 10

# A loop that touches no more than this, such as one that clears a few sums, is no kernel of its own.
TRIVIAL_BYTES = 256


def keeps_in_place(chooser: Chooser, result: Buffer, saves_copies: bool) -> bool:
    return chooser.whether("in_place", saves_copies and result.size > _FEW_ELEMENTS)


def double_buffers(chooser: Chooser, carry: Buffer, items: int) -> bool:
    return chooser.whether("double_buffer", carry.bytes >= _DOUBLE_BUFFER_BYTES * items)


def trips_at_once(chooser: Chooser, trips: int, temporary_bytes: int) -> int:
    """How many independent trips may run side by side, if each needs so much memory."""
    fitting = 1 << max((_BATCH_BYTES // max(temporary_bytes, 1)).bit_length() - 1, 0)
    most = trips if temporary_bytes <= _LANE_BYTES else min(trips, fitting)
    return chooser.choose("parallel_trips", most, range(1, most + 1))


def interchanges(chooser: Chooser, items: int, own: int, repeated: int) -> bool:
    """`own` is the work of all the items, and `repeated` that which each of them would do again."""
    allowed = own / items * (_MOST_REPEATED if items >= _ENOUGH_ITEMS else 1 / _MOST_REPEATED)
    return chooser.whether("interchange", repeated <= allowed, repeated <= own / items * _MOST_REPEATED)


def splits_branch(chooser: Chooser, least_work: int, most_work: int) -> bool:
    """Whether each item may test a branch's condition, which is work for each even if the arm has none."""
    return chooser.whether("interchange", least_work * _MOST_REPEATED >= most_work)


def may_serialise(items: int) -> bool:
    """Whether a parallel stage may join a serial loop, with so many items around it to take the lanes."""
    return items >= _ENOUGH_ITEMS


def may_bring_sums(items: int, sum_bytes: int, shared_bytes: float) -> bool:
    """Whether a reduction may join a loop with more work, whose threads would then each copy its sums."""
    return may_serialise(items) or sum_bytes <= max(_FREE_SUMS, shared_bytes / _LIKELY_CHUNKS) * items


def fuses(chooser: Chooser, keeps_best_order: bool, shared_bytes: float, largest_bytes: int) -> bool:
    return chooser.whether("fuse", keeps_best_order or shared_bytes * _SIGNIFICANT >= largest_bytes)


def distributes(chooser: Chooser, loop: For) -> bool:
    """A large kernel comes apart if its outermost loop is too short to keep many cores busy."""
    wide = [inner for inner in loop.body if isinstance(inner, For) and inner.is_reorderable]
    is_narrow = loop.trips < _ENOUGH_TRIPS and executed([loop]) >= _MANY_STEPS
    return chooser.whether("distribute", is_narrow and executed(wide) >= _WIDE_SHARE * executed(loop.body))
