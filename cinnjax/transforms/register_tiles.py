"""Register tiling: a few rows by a few vectors of a product's sums stay in registers while they are made."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.combiners import simple
from cinnjax.ir.contractions import Contraction, largest_load, stride_along
from cinnjax.ir.dots import BIAS, Dot
from cinnjax.ir.expr import Expr, axis, const
from cinnjax.ir.index import ZERO, clamp, flatten, unravel, volume
from cinnjax.ir.loops import Alloc, Body, Dependence, Fold, For, If, Store, loops, nest
from cinnjax.ir.rewrite import substitute
from cinnjax.transforms import require
from cinnjax.transforms.panels import LINE_BYTES, Packer, Region
from cinnjax.transforms.vectorise import Tail, Tiling, vectorise

# Memory takes about as long to answer as a tile takes to use so many lines of each row.
_LINES_AHEAD = 4


class Ahead(enum.IntEnum):
    """Which panel of the right operand is prefetched."""

    NONE = enum.auto()
    NEXT_PART = enum.auto()
    NEXT_COLUMNS = enum.auto()


@dataclass(frozen=True, slots=True)
class RegisterTile:
    """So many `rows` by `vectors` of `width` lanes. They take in about `depth` products at a time.

    If it `joins_rows`, a tile runs on across all the rows' axes, as from one line of an image to the next.
    A `dot` needs both operands packed. It is done in plain arithmetic unless the host `has_dot`.
    """

    rows: int
    vectors: int
    width: int
    depth: int
    joins_rows: bool = False
    packs_left: bool = False
    packs_right: bool = False
    ahead: Ahead = Ahead.NONE
    dot: Dot | None = None
    has_dot: bool = False

    @property
    def lanes(self) -> int:
        return self.vectors * self.width


def as_contraction(loop: For) -> Contraction:
    """The block of a product whose outermost loop this is."""
    inner = list(loops([loop]))
    fold, *others = inner[-1].body
    product = Contraction.of(fold, [each.axis for each in inner]) if isinstance(fold, Fold) else None
    require(product and not others, "take this loop for a product")
    assert product
    return product


def tile_in_registers(product: Contraction, tile: RegisterTile, bind: Callable[[Body], Body]) -> Body:
    """`bind` schedules the loops that pack the left operand.

    for i: for k: for j: s[i, j] += a[i, k] * b[k, j]    ->

    for ko: (pack a[:, ko];
             for j in lanes: (pack b[ko, j];
                              for io: (p[:] = 0; for ki: for ii unrolled: p[ii] += ...; s[io, j] += p[:])))
    """
    is_empty = min(tile.rows, tile.vectors, tile.width, tile.depth) < 1
    require(
        product.contracted and not is_empty and (product.rows or not tile.packs_left),
        "give this product such register tiles",
    )
    require(not tile.dot or can_use(tile.dot, product), "use this dot instruction")
    parts, steps, part = _in_parts(product, tile.depth, tile.dot.items if tile.dot else 1)
    (*outer, columns), packer = part.columns, Packer.of(part.contracted, tile.dot)
    packing, left = packer.left(part.left, part.rows) if tile.packs_left or tile.dot else ((), part.left)
    body, right = packer.right(part.right, columns) if tile.packs_right or tile.dot else ((), part.right)
    combiner = tile.dot.combiner(tile.has_dot) if tile.dot else part.fold.combiner
    start = combiner.identity[0]
    if tile.dot:
        span = tuple(bound // tile.dot.items for bound in steps[-1].span)
        steps[-1] = replace(steps[-1], axis=packer.depth[-1], span=span)
        if tile.dot.is_biased(part.left):
            excess, bias = Buffer(start.dtype, 1, "excess")[0], tile.dot.word([const(BIAS, start.dtype)] * 4)
            body += (Alloc(excess.buffer), Store(excess, start))
            body += _around(steps, (Fold((excess,), (bias, right), combiner),))
            start = -excess
    fold = Fold(part.fold.accumulators, (left, right), combiner)
    body += _rows(fold, start, part.rows, steps, tile, _next_panel(part, tile, parts))
    if tile.width == 1:
        body = (For(columns, body, Dependence.SERIAL),)
    else:
        body = vectorise(For(columns, body), Tiling(tile.lanes, tile.width, Tail.OWN_CODE), lambda x: x.body)
    return nest(
        [*product.batch, *parts], bind(packing) + nest(outer, body, Dependence.SERIAL), Dependence.SERIAL
    )


def can_use(dot: Dot, product: Contraction) -> bool:
    return (
        bool(product.rows)
        and product.contracted[-1].extent % dot.items == 0
        and dot.takes(product.left, product.right)
    )


def _in_parts(product: Contraction, depth: int, grain: int) -> tuple[list[Expr], list[For], Contraction]:
    """The axes that number equal parts of the sum, the empty loops over one part, and that part.

    A last part that would reach past the end moves back, and its loop passes over what has been added.
    """
    parts, steps = list(product.contracted), list[For]()
    left, right = product.left, product.right
    while parts:
        whole, inner = parts[-1], volume(step.axis for step in steps)
        count, grain = max(1, round(whole.extent * inner / depth)), 1 if steps else grain
        size = math.ceil(whole.extent / count / grain) * grain
        if size == 1 and steps:
            break
        parts.pop()
        if size == whole.extent or size == 1:
            steps.insert(0, For(whole, (), Dependence.SERIAL))
            continue
        part, within, last = axis(math.ceil(whole.extent / size), "part"), axis(size), whole.extent - size
        span = (clamp(part * size - last, 0, size - 1), const(size)) if whole.extent % size else ()
        left, right = map(substitute({whole: clamp(part * size, 0, last) + within}), (left, right))
        parts.append(part)
        steps.insert(0, For(within, (), Dependence.SERIAL, span))
        break
    return parts, steps, replace(product, left=left, right=right, contracted=tuple(s.axis for s in steps))


def _next_panel(part: Contraction, tile: RegisterTile, parts: Sequence[Expr]) -> Region | None:
    """None for a constant, whose loads may fold and leave no address."""
    source, columns, depth = largest_load(part.right), part.columns[-1], volume(part.contracted)
    if tile.ahead is Ahead.NONE or source.buffer.data is not None:
        return None
    down, across = stride_along(source, part.contracted[-1]), stride_along(source, columns)
    corner = dict.fromkeys(part.contracted, ZERO) | {columns: columns // tile.lanes * tile.lanes}
    start, lanes = substitute(corner)(source), min(tile.lanes, columns.extent)
    if tile.ahead is Ahead.NEXT_COLUMNS:
        ahead = const(max(lanes * across, _LINES_AHEAD * LINE_BYTES // source.dtype.bytes))
    else:  # After the last part comes the first of the next block of columns, if this has only some.
        ahead, count = const(depth * down), volume(parts)
        if count > 1 and volume(part.columns) * across < down:
            ahead += (flatten(parts) + 1) // count * (volume(part.columns) * across - count * depth * down)
    if across < down:
        return Region(start, ahead, depth, lanes * across, down)
    return Region(start, ahead, lanes, depth * down, across)


def _rows(
    fold: Fold,
    start: Expr,
    rows: Sequence[Expr],
    steps: list[For],
    tile: RegisterTile,
    next_panel: Region | None,
) -> Body:
    """A last tile that would reach past the end moves back, and drops the rows that it has made again."""
    cut = 0 if tile.joins_rows else -1
    outer, rows = rows[:cut], rows[cut:]
    count, height = volume(rows), min(tile.rows, volume(rows))
    block, repeated = axis(math.ceil(count / height), "block"), -count % height
    first, sums = clamp(block * height, 0, count - height), Buffer(start.dtype, height, "partial")
    adding: Body = ()
    merges: Body = ()
    for n in range(height):
        at = substitute(dict(zip(rows, unravel(first + n, [a.extent for a in rows]), strict=True)))
        adding += (Fold((sums[n],), tuple(map(at, fold.values)), fold.combiner),)
        merges += (Fold(tuple(map(at, fold.accumulators)), (sums[n],), simple("add", start.dtype)),)
    if repeated:
        merges = (If(block < block.high, merges[:repeated]), *merges[repeated:])
    starts = [Store(sums[n], start) for n in range(height)]
    asking = [next_panel.prefetch(flatten([*outer, block]))] if next_panel else []
    body = (*asking, Alloc(sums), *starts, *_around(steps, adding), *merges)
    return nest([*outer, block], body, Dependence.SERIAL)


def _around(empty_loops: Sequence[For], body: Body) -> Body:
    for loop in reversed(empty_loops):
        body = (replace(loop, body=body),)
    return body
