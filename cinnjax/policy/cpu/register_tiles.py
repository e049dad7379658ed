"""How a block of a matrix product is tiled in registers, and which of its operands are packed."""

from __future__ import annotations

import math

from cinnjax.ir.contractions import Contraction, is_contiguous, largest_load, stride_along
from cinnjax.ir.dots import DOTS, Dot
from cinnjax.ir.expr import Expr
from cinnjax.ir.index import step, volume
from cinnjax.policy.contractions import has_instruction
from cinnjax.policy.instructions import waste
from cinnjax.policy.plan import Chooser
from cinnjax.target import Cpu
from cinnjax.transforms.register_tiles import Ahead, RegisterTile, can_use

# Each row of a register tile needs a register for its address. Where each lane has a product of its own, up
# to four vectors share the registers.
_TALLEST, _ROWS_IN_LANES = 12, 4

# What loading the right operand costs a tile, in rows.
_LOADS = 0.6

# To waste fewer rows in its last block, a tile may shrink to this share of the height that fits.
_LOWEST = 0.6

# A tile is as many vectors wide as 1/this of the registers, and leaves so many free for the left operand.
_REGISTERS_PER_VECTOR, _SPARE_REGISTERS = 8, 2

# A tile of so few rows is wider.
_FLAT_ROWS, _REGISTERS_IF_FLAT = 2, 4

# To find the rows of a tile that runs across several axes adds this share to its work.
_JOINING = 0.03

# A long sum is made in parts, so that it does not drift. A packed panel fills at most this share of the first
# cache, but a shorter part would not repay adding its sums.
_DEEPEST, _SHALLOWEST, _PANEL_SHARE = 256, 128, 1 / 2

# An array of over this share of the second cache is taken to come from further away. What is prefetched may
# fill that share before it is used.
_FAR_SHARE, _AHEAD_SHARE = 1 / 2, 1 / 4

# Rows that lie this many bytes apart crowd a few of the caches' sets, and need an entry each in the TLB.
_CROWDING_STRIDE = 1024

# To copy an operand that tiles could read in place, so many of them must use it.
_TILES_PER_COPY = 3

# So many rows repay putting the right operand's items into words.
_ROWS_PER_DOT = 4


def register_tile(chooser: Chooser, product: Contraction, cpu: Cpu, has_lanes: bool) -> RegisterTile:
    """If a loop further out `has_lanes`, each lane has a product of its own, and a tile is one column."""
    width, vectors, tallest = (1, 1, _ROWS_IN_LANES) if has_lanes else _vectors(chooser, product, cpu)
    (cost, height), joined = (_height(volume(rows), tallest) for rows in (product.rows[-1:], product.rows))
    joins = len(product.rows) > 1 and chooser.whether("join_rows", joined[0] * (1 + _JOINING) < cost)
    height = chooser.choose("register_rows", joined[1] if joins else height, range(1, _TALLEST + 1))

    lanes, row_tiles = width * vectors, math.ceil(volume(product.rows) / height)
    left, right, k = product.left, product.right, product.contracted[-1]
    packs_left = _packs(left, k, k, math.ceil(volume(product.columns) / lanes), cpu)
    packs_right = _packs(right, k, product.columns[-1], row_tiles, cpu)
    packs_left = bool(product.rows) and chooser.whether("pack_left", packs_left or left.op != "load")
    packs_right = not has_lanes and chooser.whether("pack_right", packs_right)
    dot = None if has_lanes else _dot(chooser, product, width, cpu)
    fitting = int(_PANEL_SHARE * cpu.l1_bytes / (lanes * right.dtype.bytes)) if packs_right else _DEEPEST
    depth = min(max(fitting, _SHALLOWEST) * (dot.items if dot else 1), _DEEPEST)
    depth = chooser.choose("panel_depth", depth, range(2, _DEEPEST + 1))
    ahead = Ahead.NONE if has_lanes else _ahead(chooser, product, depth, cpu)
    has_dot = dot is not None and has_instruction(dot, width, cpu)
    return RegisterTile(height, vectors, width, depth, joins, packs_left, packs_right, ahead, dot, has_dot)


def _dot(chooser: Chooser, product: Contraction, width: int, cpu: Cpu) -> Dot | None:
    legal = [None, *(dot for dot in DOTS if can_use(dot, product))]
    quick = [n for n, dot in enumerate(legal) if dot and has_instruction(dot, width, cpu)]
    pays = quick and volume(product.rows) >= _ROWS_PER_DOT
    return legal[chooser.choose("dot", quick[0] if pays else 0, range(len(legal)))] if legal[1:] else None


def _vectors(chooser: Chooser, product: Contraction, cpu: Cpu) -> tuple[int, int, int]:
    """The lanes in a vector, the vectors in a row of the tile, and the rows that then fit in registers."""
    columns = product.columns[-1].extent
    width = min(cpu.vector_bits // (8 * product.left.dtype.bytes), 1 << (columns - 1).bit_length())
    registers = 32 if cpu.vector_bits == 512 or not cpu.triple.startswith("x86") else 16
    needed = math.ceil(columns / width)
    widest = registers // (_REGISTERS_PER_VECTOR if volume(product.rows) > _FLAT_ROWS else _REGISTERS_IF_FLAT)
    vectors = math.ceil(needed / math.ceil(needed / widest))
    vectors = chooser.choose("vectors", vectors, range(1, min(needed, registers // _REGISTERS_IF_FLAT) + 1))
    return width, vectors, min(_TALLEST, (registers - vectors - _SPARE_REGISTERS) // vectors)


def _height(rows: int, tallest: int) -> tuple[float, int]:
    """The least work for each row, and the height that gives it."""
    heights = range(min(tallest, rows), math.ceil(min(tallest, rows) * _LOWEST) - 1, -1)
    return min(((waste(rows, n) * (1 + _LOADS / n), n) for n in heights), key=lambda pair: pair[0])


def _is_far(load: Expr, cpu: Cpu) -> bool:
    return load.buffer.bytes > _FAR_SHARE * cpu.l2_bytes


def _packs(operand: Expr, k: Expr, wanted: Expr, tiles: int, cpu: Cpu) -> bool:
    """So many `tiles` use each element, and would like the `wanted` axis to be contiguous."""
    load = largest_load(operand)
    is_crowded = _is_far(load, cpu) and step(load.args[0], k) * load.dtype.bytes >= _CROWDING_STRIDE
    if wanted is not k and not is_contiguous(load, wanted):
        return True
    return tiles > 1 if operand is not load else is_crowded and tiles >= _TILES_PER_COPY


def _ahead(chooser: Chooser, product: Contraction, depth: int, cpu: Cpu) -> Ahead:
    source = largest_load(product.right)
    down, across = (stride_along(source, axes[-1]) for axes in (product.contracted, product.columns))
    if min(down, across) != 1:
        return Ahead.NONE
    part = min(depth, volume(product.contracted)) * volume(product.columns) * source.dtype.bytes
    ahead = Ahead.NEXT_PART if across == 1 and part <= _AHEAD_SHARE * cpu.l2_bytes else Ahead.NEXT_COLUMNS
    is_strided = max(down, across) * source.dtype.bytes >= _CROWDING_STRIDE
    return Ahead(
        chooser.choose("prefetch", ahead if is_strided and _is_far(source, cpu) else Ahead.NONE, [*Ahead])
    )
