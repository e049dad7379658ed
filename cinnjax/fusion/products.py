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
from cinnjax.ir.loops import Fold, For, Kind, nest, rewritten
from cinnjax.ir.products import Product, is_contiguous, volume
from cinnjax.ir.rewrite import substitute

# More rows in a block make better use of the other factor. Fewer leave more blocks for the threads.
_FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 8, 16, 64
_WANTED_BLOCKS = 8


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
    passing = [x for x in arrays if x.attr in written or x.attr.bytes > cache_bytes / 2]
    largest = max(passing, key=lambda x: min(x.attr.size, volume(x.axes & product.axes)))
    stride = lambda a: step(largest.args[0], a) if a in largest.axes else 0
    kinds = [product.rows, product.columns]
    # Each chunk of the depth has its own copy of the sums.
    kinds += [product.depth] * (volume(product.rows) * volume(product.columns) * 4 <= cache_bytes / 2)
    enough = min(_USUAL_ROWS * _WANTED_BLOCKS, max(map(volume, kinds)) * volume(product.batch))
    kinds = [
        axes
        for axes in kinds
        if volume(axes) * volume(product.batch) >= enough or 8 * volume(axes) > max(map(volume, kinds))
    ]
    return sorted(max(kinds, key=lambda axes: max(map(stride, axes))), key=stride, reverse=True)


def _cut(stage: Stage, written: Collection[Buffer], cache_bytes: int) -> list[Stage]:
    """Rows that no block size divides leave a stage of their own, and the product then joins no row loop."""
    if not (product := _product(stage)):
        return [stage]
    leading = _leading(product, written, cache_bytes)
    wanted = min(_MOST_ROWS, max(_USUAL_ROWS, volume([*leading, *product.batch]) // _WANTED_BLOCKS))
    if leading[0] in product.columns:
        wanted = _MOST_ROWS
    elif leading[0] in product.rows:
        wanted = min(
            wanted, max(_USUAL_ROWS, cache_bytes // 32 // max(volume(product.columns), volume(product.depth)))
        )
    while len(leading) > 1 and leading[-1].extent <= wanted:
        wanted //= leading.pop().extent
    *outer, rows = leading
    if rows.extent < 2 * wanted or wanted == 1:
        return [replace(stage, blocks=(*product.batch, *(leading if wanted == 1 else outer)))]
    size = next((n for n in range(wanted, min(_FEWEST_ROWS, wanted) - 1, -1) if rows.extent % n == 0), wanted)
    size = wanted if rows in product.columns else size
    count, rest = divmod(rows.extent, size)
    if rest == 1:  # an axis with one value would fold away, and leave no product
        count, rest = count - 1, rest + size
    block, within, last = axis(count), axis(size), axis(rest)
    stage = replace(stage, blocks=(*product.batch, *outer))
    main = replace(
        stage.reindexed(rows, block * size + within, [block, within]), blocks=(*product.batch, *outer, block)
    )
    tail = stage.reindexed(rows, last + count * size, [last])
    return [main, replace(tail, setup=()) if rows in product.depth else tail][: 1 + bool(rest)]


def closed(stage: Stage) -> Stage:
    """Moves the axes of one block into the body. This comes after the axes have been aligned."""
    if stage.blocks is None:
        return stage
    (fold,) = stage.body
    product = Product.of(fold, stage.axes) if isinstance(fold, Fold) else None
    assert product
    own = {
        a: axis(a.extent) for a in (*product.rows, *product.depth, *product.columns) if a not in stage.blocks
    }
    body = rewritten(stage.body, substitute(own))
    for inner in reversed(own.values()):
        body = (For(inner, body, Kind.PRODUCT),)
    fresh = {a: axis(a.extent) for a in (*product.rows, *product.columns) if a in own}
    setup = nest(fresh.values(), rewritten(stage.setup, substitute(fresh))) if stage.setup else ()
    kinds = {a: kind for a, kind in stage.axes.items() if a not in own}
    return replace(stage, axes=kinds, body=body, setup=setup, blocks=None)
