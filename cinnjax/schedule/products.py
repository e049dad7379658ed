"""Register tiling: a few rows by a few vectors of a product's sums stay in registers for the whole depth."""

from __future__ import annotations

import math
from dataclasses import replace

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import axis
from cinnjax.ir.folding import TRUE
from cinnjax.ir.index import clamp
from cinnjax.ir.loops import Alloc, Body, Fold, For, If, Kind, Store, nest
from cinnjax.ir.products import Product, volume
from cinnjax.ir.rewrite import substitute
from cinnjax.schedule import reshape
from cinnjax.schedule.lanes import Tail, Tiling, in_lanes, waste
from cinnjax.target import Cpu

# Each row needs a register for its address.
_MOST_ROWS = 12

# Where each lane has a product of its own, up to four vectors share the registers.
_ROWS_IN_LANES = 4

# What loading the right factor costs a tile, in rows.
_LOADS = 0.6

# To waste fewer rows in its last block, a tile may shrink to this share of the height that fits.
_LOWEST = 0.6

# A tile is as many vectors wide as 1/this of the registers, and leaves so many free for the left factor.
_REGISTERS_PER_VECTOR, _SPARE_REGISTERS = 8, 2

# A deeper sum is made in parts, so that it does not drift and the right factor's part stays in the cache.
_DEEPEST = 256


def in_registers(loop: For, cpu: Cpu, has_lanes: bool) -> Body:
    """for i: for k: for j: s[i, j] += a[i, k] * b[k, j]    ->

    for j in lanes: for io: (p[:] = 0; for k: for ii unrolled: p[ii] += ...; s[io, :, j] += p[:])
    """
    axes, (fold,) = [loop.axis], loop.body
    while isinstance(fold, For):
        axes.append(fold.axis)
        (fold,) = fold.body
    assert isinstance(fold, Fold)
    product = Product.of(fold, axes)
    assert product
    if has_lanes:
        return nest([*product.batch, *product.columns], _deep(product, _ROWS_IN_LANES), Kind.SERIAL)
    *outer, columns = (*product.batch, *product.columns)
    width = min(cpu.vector_bits // product.left.dtype.bits, 1 << (columns.extent - 1).bit_length())
    registers = 32 if cpu.vector_bits == 512 or not cpu.triple.startswith("x86") else 16
    needed = math.ceil(columns.extent / width)
    vectors = math.ceil(needed / math.ceil(needed / (registers // _REGISTERS_PER_VECTOR)))

    body = _deep(product, min(_MOST_ROWS, (registers - vectors - _SPARE_REGISTERS) // vectors))
    tiling = Tiling(vectors * width, width, Tail.OWN_CODE)
    return nest(outer, in_lanes(For(columns, body), tiling, lambda lanes: lanes.body), Kind.SERIAL)


def _deep(product: Product, height: int) -> Body:
    """One column of the product, in equal parts of the depth if that is long."""
    depth = [For(a, (), Kind.SERIAL) for a in product.depth]
    size = max(1, _DEEPEST // volume(product.depth[1:]))
    if depth[0].trips <= size:
        return _rows(product, depth, height)
    outer, depth[0] = reshape.blocks(depth[0], math.ceil(depth[0].trips / math.ceil(depth[0].trips / size)))
    return (replace(outer, body=_rows(product, depth, height)),)


def _rows(product: Product, depth: list[For], most: int) -> Body:
    """A tile that reaches past the last row computes that row again, and drops the result."""
    *outer, rows = product.rows
    heights = range(min(most, rows.extent), math.ceil(min(most, rows.extent) * _LOWEST) - 1, -1)
    height = min(heights, key=lambda n: waste(rows.extent, n) * (1 + _LOADS / n))
    block = axis(math.ceil(rows.extent / height), "block")
    combiner, sums = product.fold.combiner, Buffer(product.left.dtype, height, "partial")
    steps: Body = ()
    merges: Body = ()
    for n in range(height):
        at = substitute({rows: clamp(block * height + n, 0, rows.high)})
        steps += (Fold((sums[n],), tuple(map(at, product.fold.values)), combiner),)
        merge = Fold(tuple(map(at, product.fold.accumulators)), (sums[n],), combiner.merging)
        exists = block * height + n < rows.extent
        merges += (merge if exists is TRUE else If(exists, (merge,)),)
    for loop in reversed(depth):
        steps = (replace(loop, body=steps),)
    starts = [Store(sums[n], combiner.identity[0]) for n in range(height)]
    return nest([*outer, block], (Alloc(sums), *starts, *steps, *merges), Kind.SERIAL)
