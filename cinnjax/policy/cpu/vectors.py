"""Chooses how many vectors a lanes loop runs at once, and what becomes of its last tile.

Several vectors hide latency, which matters most where a loop carries a value. They cost code and cache.
"""

from __future__ import annotations

import math

from cinnjax.ir.dependence import is_idempotent
from cinnjax.ir.loops import Fold, For, While, statements
from cinnjax.ir.uniformity import Uniformity
from cinnjax.policy.cpu.cost import gathers, private_bytes
from cinnjax.policy.cpu.packing import is_reused, worth_packing
from cinnjax.policy.instructions import size, waste
from cinnjax.policy.plan import Chooser
from cinnjax.target import Cpu
from cinnjax.transforms.privatise import shared_folds
from cinnjax.transforms.vectorise import Tail, Tiling

# Code that is this short and carries no value has little latency to hide, and gets half as many vectors.
_MOST_VECTORS, _SHORT_CODE = 4, 40

# Code size, in instructions, that interleaving vectors and a separate tail may each lead to.
_INTERLEAVED_SIZE, _TAIL_SIZE = 700, 160

# Without mask registers, a masked access takes about so many instructions for each lane. A tail gets code of
# its own if masks on every tile would add more than this share.
_MASKED_ACCESS, _MASKING_SHARE = 2, 1 / 4

# The instructions for each lane of a gather.
_GATHER_SIZE = 3

# The shares of the caches that the lanes' private buffers and their transposed runs may fill. A run that is
# used once and is longer than so many vectors does not count, as it can be cut into blocks.
_L2_SHARE, _L1_SHARE, _SHORT_RUN = 1 / 8, 1 / 2, 4

# A loop for threads keeps at least this many tiles. Any other is one tile if it has at most so many vectors.
_FEWEST_TILES, _ONE_TILE = 4, 8

# Wider tiles may leave lanes idle, up to this many times the work of single vectors.
_MOST_WASTE = 1.1


def tiling(chooser: Chooser, loop: For, width: int, is_shared: bool, cpu: Cpu) -> Tiling:
    """For vectors of `width` lanes. A loop that `is_shared` will be cut into chunks for threads."""
    trips, lanes = loop.trips, Uniformity(loop.axis, loop.body)
    code = size(loop.body) + _GATHER_SIZE * width * gathers(loop, lanes)
    private = private_bytes(lanes, [fold for fold in shared_folds(loop) if not fold.scatters])
    found = worth_packing(loop.body, lanes)
    tiles = sum(run.bytes for run in found if is_reused(loop.body, run) or run.length <= _SHORT_RUN * width)

    def is_wasteful(vectors: int) -> bool:
        return waste(trips, vectors * width) > _MOST_WASTE * waste(trips, width)

    def is_too_many(vectors: int) -> bool:
        count = vectors * width
        return (
            vectors * code > _INTERLEAVED_SIZE
            or count * private > _L2_SHARE * cpu.l2_bytes
            or count * tiles > _L1_SHARE * cpu.l1_bytes
            or (is_shared and trips < _FEWEST_TILES * count)
            or (vectors * code > _TAIL_SIZE and is_wasteful(vectors))
        )

    needed = math.ceil(trips / width)
    if not is_shared and needed <= _ONE_TILE and needed * code <= _TAIL_SIZE:
        vectors = needed
    else:
        carries = any(isinstance(stmt, Fold | For | While) for stmt in statements(loop.body))
        vectors = _MOST_VECTORS if carries or code > _SHORT_CODE else _MOST_VECTORS // 2
        while vectors > 1 and is_too_many(vectors):
            vectors //= 2
    most = min(needed, _ONE_TILE, 2 * _INTERLEAVED_SIZE // (code + 1))
    vectors = chooser.choose("vectors", vectors, range(1, most + 1))
    tails = [Tail.OWN_CODE, Tail.MASKED] + [Tail.OVERLAPS] * (
        is_idempotent(loop) and trips >= vectors * width
    )
    if Tail.OVERLAPS in tails and not is_wasteful(vectors):
        tail = Tail.OVERLAPS
    else:
        masks_are_dear = _masking(loop, lanes, width, cpu) > _MASKING_SHARE * code
        room = _INTERLEAVED_SIZE if masks_are_dear else _TAIL_SIZE
        tail = Tail.OWN_CODE if vectors * code <= room else Tail.MASKED
    return Tiling(vectors * width, width, Tail(chooser.choose("tail", tail, tails)))


def _masking(loop: For, lanes: Uniformity, width: int, cpu: Cpu) -> float:
    """The instructions that masks add to each vector. AVX masks a plain load of whole words for nothing."""
    if cpu.has("avx512bw"):
        return 0
    count = 0
    for buffer, offsets in loop.accesses.items():
        if buffer not in lanes.private:
            is_free = cpu.has("avx") and buffer not in loop.writes and buffer.dtype.bytes >= 4
            addresses = [lanes.address(offset) for offset in offsets if lanes.varies(offset)]
            count += sum(not (is_free and at.stride == 1) for at in addresses)
    return _MASKED_ACCESS * width * count
