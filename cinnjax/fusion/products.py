"""Cuts matrix products into blocks of rows. Other stages may share the loop over blocks, but none inside one.

A block uses each element of its factors many times, which only a schedule of the whole block can exploit. The
cut spreads to the neighbours when axes are aligned, so a layer or an attention head runs block by block.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cinnjax.fusion.stage import Stage
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import ravel, step, terms
from cinnjax.ir.loops import Body, Fold, For, Kind, Store, nest
from cinnjax.ir.products import Product, volume
from cinnjax.ir.rewrite import substitute

# More rows in a block make better use of the other factor. Fewer leave more blocks for the threads.
_FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 8, 16, 64
_WANTED_BLOCKS = 8


def in_blocks(stages: Sequence[Stage]) -> list[Stage]:
    return [part for stage in stages for packed in _packed(stage) for part in _cut(packed)]


def _product(stage: Stage) -> Product | None:
    fold = stage.body[0] if len(stage.body) == 1 else None
    found = Product.of(fold, stage.axes) if isinstance(fold, Fold) and stage.overwrites else None
    return found if found and found.reuses_enough else None


def _packed(stage: Stage) -> list[Stage]:
    """A factor that the lanes could not simply load is stored first, in the order in which they need it."""
    product = _product(stage)
    if not product or (product.right.op == "load" and _is_contiguous(product.right, product.columns[-1])):
        return [stage]
    axes = [a for a in (*product.batch, *product.depth, *product.columns) if a in product.right.axes]
    packed = Buffer(product.right.dtype, volume(axes), "packed")[ravel(axes, [a.extent for a in axes])]
    copy = Stage(
        dict.fromkeys(axes, Kind.PARALLEL), (Store(packed, product.right),), overwrites=(packed.attr,)
    )
    return [copy, replace(stage, body=(replace(product.fold, values=(product.left, packed)),))]


def _is_contiguous(load: Expr, along: Expr) -> bool:
    return terms(load.args[0])[0].get(along) == 1 and along not in (load.args[0] - along).axes


def _leading(product: Product) -> list[Expr]:
    """The kind of axes that the largest array has outermost, from the outside in. Blocks are cut along these."""
    largest = max(loads([*product.fold.accumulators, *product.fold.values]), key=lambda load: load.attr.size)
    stride = lambda a: step(largest.args[0], a)
    kinds = product.rows, product.depth, product.columns
    return sorted(max(kinds, key=lambda axes: max(map(stride, axes))), key=stride, reverse=True)


def _cut(stage: Stage) -> list[Stage]:
    """Rows that no block size divides leave a stage of their own, and the product then joins no row loop."""
    if not (product := _product(stage)):
        return [stage]
    leading = _leading(product)
    wanted = min(_MOST_ROWS, max(_USUAL_ROWS, volume([*leading, *product.batch]) // _WANTED_BLOCKS))
    while len(leading) > 1 and leading[-1].extent <= wanted:
        wanted //= leading.pop().extent
    rows = leading[-1]
    if rows.extent <= 2 * wanted - 1 or wanted == 1:
        return [stage]
    size = next((n for n in range(wanted, min(_FEWEST_ROWS, wanted) - 1, -1) if rows.extent % n == 0), wanted)
    count, rest = divmod(rows.extent, size)
    block, within = axis(count), axis(size)
    main = stage.reindexed(rows, block * size + within, [block, within])
    if not rest:
        return [main]
    last = axis(rest)
    tail = stage.reindexed(rows, last + count * size, [last])
    return [main, replace(tail, setup=()) if rows in product.depth else tail]


def closed(stage: Stage) -> Stage:
    """Moves the axes of one block into the body. This comes after the axes have been aligned."""
    if not (product := _product(stage)):
        return stage
    leading = _leading(product)
    outer, inside = list(product.batch), leading.pop().extent
    while leading and inside < _FEWEST_ROWS:
        inside *= leading.pop().extent
    outer += leading
    own = {a: axis(a.extent) for a in (*product.rows, *product.depth, *product.columns) if a not in outer}
    body: Body = (product.fold.rebuilt(substitute(own), lambda inner: inner),)
    for inner in reversed(own.values()):
        body = (For(inner, body, Kind.PRODUCT),)
    fresh = {a: axis(a.extent) for a in (*product.rows, *product.columns) if a in own}
    setup = tuple(stmt.rebuilt(substitute(fresh), lambda inner: inner) for stmt in stage.setup)
    kinds = {a: kind for a, kind in stage.axes.items() if a in outer}
    return replace(stage, axes=kinds, body=body, setup=nest(fresh.values(), setup) if setup else ())
