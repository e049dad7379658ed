"""Which of several forms an operation takes in the graph."""

from __future__ import annotations

from collections.abc import Sequence

from cinnjax.ir.graph import Compute, Update
from cinnjax.ir.index import step, volume
from cinnjax.policy.plan import Chooser

# A loop this short and small is unrolled, so that it fuses like any other code. JAX's random bits are one.
_FEW_TRIPS, _FEW_OPS = 5, 400

# To copy a carry of so few elements costs no more than a branch.
_SMALL_CARRY = 64

# A reduction of so few items, or a window of so few taps, is a map. That saves a stage, but copies code.
_FEW_ITEMS, _FEW_TAPS = 4, 9

# Each piece of a concatenation is a copy of its consumers' code. More than these are stored side by side.
_MOST_PIECES = 8

# Blocks cost a prefix a second pass. They are used from the first length with few rows, and from the second
# always, as a longer one would drift.
_LONG, _VERY_LONG, _FEW_ROWS = 2048, 8192, 8
PREFIX_BLOCK = 256

# A product with too few results to fill the lanes is first taken over runs of this many factors.
PRODUCT_RUN, _ENOUGH_RESULTS = 16, 256

# A search through chains of updates stops at so many, which keeps a long program's compile linear.
GUARDED_UPDATES, SPARSE_TERMS = 16, 64

# A proof about a loop's condition looks through at most so many nodes.
PROOF_NODES = 64

# Updates are added in place if they touch at most 1/this of the array.
_SPARSITY = 4

# In the time that a map takes for an element: to find a run of updates, to go over one of them, and to fill
# an element with zero and read it again.
_RUN_COST, _UPDATE_COST, _FILL_COST = 16, 8, 3


def unrolls_loop(chooser: Chooser, trips: int, operations: int, has_regions: bool) -> bool:
    is_small = trips * operations <= _FEW_OPS
    preferred = trips <= 1 or (trips <= _FEW_TRIPS and is_small and not has_regions)
    return chooser.whether("unroll_loop", preferred, trips > 1 and is_small and trips <= 2 * _FEW_TRIPS)


def guards_loop(chooser: Chooser, outer_trips: float, largest_carry: int) -> bool:
    """Whether a loop that may not run at all is first tested, so that it then copies no carry in and out."""
    return chooser.whether("guard_loop", outer_trips > 1 and largest_carry > _SMALL_CARRY)


def unrolls_reduction(chooser: Chooser, items: int, is_window: bool) -> bool:
    preferred = items <= (_FEW_TAPS if is_window else _FEW_ITEMS)
    return chooser.whether("unroll_reduction", preferred, 1 < items <= _FEW_TAPS)


def stores_pieces(chooser: Chooser, pieces: int) -> bool:
    return chooser.whether("store_pieces", pieces > _MOST_PIECES, pieces <= 2 * _MOST_PIECES)


def blocks_prefix(chooser: Chooser, length: int, rows: int) -> bool:
    preferred = length >= (_LONG if rows < _FEW_ROWS else _VERY_LONG)
    return chooser.whether("block_prefix", preferred, PREFIX_BLOCK < length < _VERY_LONG)


def multiplies_in_runs(factors: int, results: int) -> bool:
    return factors > 4 * PRODUCT_RUN and results < _ENOUGH_RESULTS


def adds_in_place(
    chooser: Chooser, updates: Sequence[Update], total: Compute, passes: int, keeps_the_rest: bool
) -> bool:
    """In place, each `total` makes so many `passes` over the updates, and none over the rest if it keeps it.

    Otherwise it maps the whole array, and zeros are filled and updated as often as their own scope runs.
    """
    size, items = total.results[0].size, sum(volume(update.axes) for update in updates)
    fills = [update.scope.trips / total.scope.trips for update in updates]
    added = sum((passes - n) * _scattered_cost(update) for update, n in zip(updates, fills, strict=True))
    pays = _SPARSITY * items <= size and added <= size * (keeps_the_rest + _FILL_COST * max(fills))
    return chooser.whether("add_in_place", pays)


def _scattered_cost(update: Update) -> float:
    run = max((a.extent for a in update.axes if step(update.offset, a) == 1), default=1)
    return volume(update.axes) * (_UPDATE_COST + _RUN_COST / run)


def updates_as_map(chooser: Chooser, updated: int, size: int) -> bool:
    return chooser.whether("update_as_map", not is_small_update(updated, size))


def is_small_update(updated: int, size: int) -> bool:
    """Whether it pays to change an array in place, rather than to make all of it anew."""
    return 2 * updated <= size
