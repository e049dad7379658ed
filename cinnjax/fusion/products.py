"""Cuts matrix products into blocks of rows. Other stages may share the loop over blocks, but none inside one.

A block uses each element of its factors many times, which only a schedule of the whole block can exploit. The
cut spreads to the neighbours when axes are aligned, so a layer or an attention head runs block by block.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from cinnjax.fusion.stage import Stage
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import step
from cinnjax.ir.loops import Fold, Kind, nest, rewritten
from cinnjax.ir.products import Product, is_contiguous, volume
from cinnjax.ir.rewrite import substitute

# More rows in a block make better use of the other factor. Fewer leave more blocks for the threads.
_FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 8, 16, 64
_WANTED_BLOCKS = 8

# Shares of the cache: for an array that counts as staying there, and for the rows of one block.
_ARRAY_SHARE, _BLOCK_SHARE = 1 / 2, 1 / 8
_ELEMENT_BYTES = 4


def in_blocks(stages: Sequence[Stage], cache_bytes: int) -> list[Stage]:
    written = {buffer for stage in stages for buffer in stage.writes}
    return [part for stage in stages for part in _cut(stage, written, cache_bytes)]


def _product(stage: Stage) -> Product | None:
    fold = stage.body[0] if len(stage.body) == 1 else None
    found = Product.of(fold, stage.axes) if isinstance(fold, Fold) and stage.overwrites else None
    return found if found and found.reuses_enough and is_contiguous(found.right, found.columns[-1]) else None


def _leading(product: Product, written: Collection[Buffer], cache_bytes: int) -> list[Expr]:
    """The kind of axes that the largest array in transit has outermost, from the outside in."""
    arrays = [*product.fold.accumulators, *product.fold.values]
    passing = [x for x in arrays if x.attr in written or x.attr.bytes > _ARRAY_SHARE * cache_bytes]
    largest = max(passing, key=lambda x: min(x.attr.size, volume(x.axes & product.axes)))
    stride = lambda a: step(largest.args[0], a) if a in largest.axes else 0
    kinds = [product.rows, product.columns]
    # Each chunk of the depth has its own copy of the sums.
    if volume(product.rows) * volume(product.columns) * _ELEMENT_BYTES <= _ARRAY_SHARE * cache_bytes:
        kinds.append(product.depth)
    longest = max(map(volume, kinds))

    def is_long(axes: Sequence[Expr]) -> bool:
        fills_blocks = volume([*axes, *product.batch]) >= _USUAL_ROWS * _WANTED_BLOCKS
        return fills_blocks or _WANTED_BLOCKS * volume(axes) > longest

    leading = max(filter(is_long, kinds), key=lambda axes: max(map(stride, axes)))
    return sorted(leading, key=stride, reverse=True)


def _wanted_rows(product: Product, leading: Sequence[Expr], cache_bytes: int) -> int:
    """How many values of the leading axes a block should have."""
    if leading[0] in product.columns:
        return _MOST_ROWS
    most = volume([*leading, *product.batch]) // _WANTED_BLOCKS
    if leading[0] in product.rows:
        row_bytes = _ELEMENT_BYTES * max(volume(product.columns), volume(product.depth))
        most = min(most, int(_BLOCK_SHARE * cache_bytes // row_bytes))
    return min(_MOST_ROWS, max(_USUAL_ROWS, most))


def _cut(stage: Stage, written: Collection[Buffer], cache_bytes: int) -> list[Stage]:
    """Rows that no block size divides leave a stage of their own, and the product then joins no row loop."""
    if not (product := _product(stage)):
        return [stage]
    leading = _leading(product, written, cache_bytes)
    size = _wanted_rows(product, leading, cache_bytes)
    while len(leading) > 1 and leading[-1].extent <= size:  # short inner axes go into a block whole
        size //= leading.pop().extent
    if size == 1:
        return [replace(stage, blocks=(*product.batch, *leading))]
    *outer, rows = leading
    blocks = (*product.batch, *outer)
    if rows.extent < 2 * size:
        return [replace(stage, blocks=blocks)]

    if rows not in product.columns:
        size = next((n for n in range(size, min(_FEWEST_ROWS, size) - 1, -1) if rows.extent % n == 0), size)
    count, rest = divmod(rows.extent, size)
    if rest == 1:  # an axis with one value would fold away, and leave no product
        count, rest = count - 1, rest + size
    block, within, last = axis(count), axis(size), axis(rest)
    main = replace(stage.reindexed(rows, block * size + within, [block, within]), blocks=(*blocks, block))
    if not rest:
        return [main]
    tail = replace(stage.reindexed(rows, last + count * size, [last]), blocks=blocks)
    return [main, replace(tail, setup=()) if rows in product.depth else tail]


def closed(stage: Stage) -> Stage:
    """Moves the axes of one block into the body. This comes after the axes have been aligned."""
    if stage.blocks is None:
        return stage
    (fold,) = stage.body
    product = Product.of(fold, stage.axes) if isinstance(fold, Fold) else None
    assert product
    inner = (*product.rows, *product.depth, *product.columns)
    own = {a: axis(a.extent) for a in inner if a not in stage.blocks}
    body = nest(own.values(), rewritten(stage.body, substitute(own)), Kind.PRODUCT)
    fresh = {a: axis(a.extent) for a in (*product.rows, *product.columns) if a in own}
    setup = nest(fresh.values(), rewritten(stage.setup, substitute(fresh))) if stage.setup else ()
    kinds = {a: kind for a, kind in stage.axes.items() if a not in own}
    return replace(stage, axes=kinds, body=body, setup=setup, blocks=None)
