"""Register tiling: a few rows by a few vectors of a product's sums stay in registers for the whole depth."""

from __future__ import annotations

import math

from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.loops import Body, Fold, For, Kind, rewritten
from cinnjax.ir.products import Product
from cinnjax.ir.rewrite import substitute
from cinnjax.schedule import reshape
from cinnjax.schedule.lanes import Tiling, in_lanes
from cinnjax.schedule.privatise import privatise, shared_folds
from cinnjax.target import Cpu

# Each row needs a register for its address.
_MOST_ROWS = 12

# A deeper sum is made in parts, so that it does not drift and the part of the right factor stays in the cache.
_DEEPEST = 256


def in_registers(loop: For, cpu: Cpu) -> Body:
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
    *outer, columns = (*product.batch, *product.columns)
    width = min(cpu.vector_bits // product.left.dtype.bits, 1 << (columns.extent - 1).bit_length())
    registers = 32 if cpu.vector_bits == 512 or not cpu.triple.startswith("x86") else 16
    needed = math.ceil(columns.extent / width)
    vectors = math.ceil(needed / math.ceil(needed / (registers // 8)))

    body = _deep(product, min(_MOST_ROWS, (registers - vectors - 2) // vectors))
    body = in_lanes(For(columns, body), Tiling(vectors * width, width, True), lambda lanes: lanes.body)
    return _loops(outer, body)


def _deep(product: Product, height: int) -> Body:
    first, *rest = product.depth or [axis(1)]
    size = max(1, _DEEPEST // math.prod(a.extent for a in rest))
    if first.extent <= size:
        return _rows(product, product.fold, [first, *rest], height)
    body: Body = ()
    for block, within, value in _parts(first, size):
        fold = rewritten([product.fold], substitute({first: value}))[0]
        assert isinstance(fold, Fold)
        body += _loops([block], _rows(product, fold, [within, *rest], height))
    return body


def _rows(product: Product, fold: Fold, depth: list[Expr], height: int) -> Body:
    *outer, rows = product.rows or [axis(1)]
    body: Body = ()
    for block, within, value in _parts(rows, height):
        step = For(within, rewritten([fold], substitute({rows: value})))
        total = For(depth[0], _loops(depth[1:], (step,)), Kind.REDUCTION)
        own = privatise((total,), shared_folds(total))
        tile = (*own.allocs, *own.start, *own.body, *own.merge)
        body += _loops([block], _unrolled(tile, depth))
    return _loops(outer, body)


def _parts(whole: Expr, most: int) -> list[tuple[Expr, Expr, Expr]]:
    """Equal blocks and perhaps a shorter one, each as (block, place in it, the value of `whole`)."""
    most = min(most, whole.extent)
    size = next((n for n in range(most, math.ceil(most * 0.6) - 1, -1) if whole.extent % n == 0), most)
    count, rest = divmod(whole.extent, size)
    block, within, last = axis(count, "block"), axis(size), axis(rest)
    parts = [(block, within, block * size + within)]
    return parts + [(axis(1), last, last + count * size)] * bool(rest)


def _loops(axes: list[Expr], body: Body) -> Body:
    for inner in reversed(axes):
        body = (For(inner, body, Kind.SERIAL),)
    return body


def _unrolled(body: Body, keep: list[Expr]) -> Body:
    result: Body = ()
    for stmt in body:
        if isinstance(stmt, For) and stmt.axis in keep:
            result += (For(stmt.axis, _unrolled(stmt.body, keep), Kind.SERIAL),)
        else:
            result += reshape.unroll(stmt) if isinstance(stmt, For) else (stmt,)
    return result
