"""How matrix products are laid out and cut into blocks, on a CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.contractions import Contraction, is_contiguous, largest_load
from cinnjax.ir.dots import BFLOATS, BYTES, HALVES, Dot
from cinnjax.ir.dtypes import INDEX
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.index import step, volume
from cinnjax.policy.instructions import weight
from cinnjax.policy.plan import Chooser
from cinnjax.target import Cpu

# Smaller products do better with the lanes across their batch, or inside their neighbours' loops.
_LEAST_ROWS, _LEAST_COLUMNS, _LEAST_CONTRACTED, _LEAST_VOLUME = 2, 8, 8, 512

# Moving an element takes as long as this many multiply-adds in whole vectors, of about this many lanes.
_MOVE, _LANES = 8, 16

# A product is thin with fewer columns than this, if it has that many rows and contracts as many.
_THIN, _LONG = 8, 32

# More rows in a block make better use of the other operand. Fewer leave more blocks for the threads.
_FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 8, 16, 64
_WANTED_BLOCKS = 8

# Shares of the cache: for an array that counts as staying there, and for the rows of one block.
_ARRAY_SHARE, _BLOCK_SHARE = 1 / 2, 1 / 8
_ELEMENT_BYTES = 4

# An operand that would not stay in the cache is read once for each block of the other's. Such a block's sums
# fill this share of the cache, or less if there would then be too few, down to the least rows and columns.
# Columns come in whole tiles of the widest vectors.
_SUMS_SHARE, _BLOCKS_IN_2D, _LEAST_BLOCK_ROWS, _COLUMN_GRAIN = 1 / 4, 12, 32, 64

# To cut the contracted axes instead takes sums for each thread. The operands must be so many times as large.
_OPERANDS_PER_SUM = 32

# With few rows, memory binds, and is quickest with about so many streams at once. More rows need a deeper
# block to repay adding its sums.
_STREAMS, _STREAMS_PER_ROW = 8, 4

# A copy that a loop uses again and again may be as much larger than one that is used once.
_MOST_REUSE = 8

# Packing may repeat so many instructions of an operand's own.
_PACKING_WORK = 16

# What a host needs for a dot instruction, by the sums in a vector. All with AVX-512 have its narrower forms.
_DOT_FEATURES: dict[Dot, dict[int, tuple[str, ...]]] = {
    BYTES: {4: ("avx512vnni", "avxvnni"), 8: ("avx512vnni", "avxvnni"), 16: ("avx512vnni",)},
    HALVES: {4: ("sse2",), 8: ("avx2",), 16: ("avx512bw",)},
    BFLOATS: dict.fromkeys((4, 8, 16), ("avx512bf16",)),
}


def pays_to_tile(product: Contraction, is_made_here: Callable[[Buffer], bool], cache_bytes: int) -> bool:
    """A vector times a matrix has no reuse. But its tiles read several rows at once, as memory likes best."""
    m, k, n = map(volume, (product.rows, product.contracted, product.columns))
    if product.rows or not product.can_be_tiled:
        return product.can_be_tiled and _has_reuse(m, k, n)
    matrix = largest_load(product.right)
    is_large = n >= _COLUMN_GRAIN and k * n * matrix.dtype.bytes > _ARRAY_SHARE * cache_bytes
    is_given = not is_made_here(matrix.buffer) and is_cheap_to_pack(product.right)
    return is_large and is_given and k > _OPERANDS_PER_SUM and is_contiguous(matrix, product.columns[-1])


def _has_reuse(m: int, k: int, n: int) -> bool:
    return m >= _LEAST_ROWS and n >= _LEAST_COLUMNS and k >= _LEAST_CONTRACTED and m * k * n >= _LEAST_VOLUME


def is_tiled(m: int, k: int, n: int) -> bool:
    """Whether a product with these sides is likely to get register tiles, one way round or the other."""
    return _has_reuse(min(m, n), k, max(m, n)) and not (min(m, n) < _THIN and min(k, max(m, n)) >= _LONG)


def overheads(
    sides: tuple[int, int, int], needs_turning: Sequence[bool], cache_bytes: int
) -> tuple[float, float]:
    """For a tiled product: the elements that are transposed, and the multiply-adds in idle lanes."""

    def way(m: int, k: int, n: int, turns_right: bool) -> tuple[float, float]:
        is_large = k * n * _ELEMENT_BYTES > _ARRAY_SHARE * cache_bytes
        passes = m / block_sides(m, n, 1, cache_bytes)[0] if is_large else 1
        return turns_right * passes * k * n, -n % _LANES * m * k

    m, k, n = sides
    turned, idle = way(n, k, m, needs_turning[0])
    return min(way(m, k, n, needs_turning[1]), (turned + m * n, idle), key=lambda x: _MOVE * x[0] + x[1])


def is_thin(product: Contraction) -> bool:
    """With a few columns and long rows, each sum is best a dot product of its own."""
    if (
        not product.can_be_tiled
        or product.left.op != "load"
        or min(product.contracted[-1].extent, volume(product.rows)) < _LONG
    ):
        return False
    return 0 < step(product.left.args[0], product.contracted[-1]) <= 2 and volume(product.columns) < _THIN


def packs_for_map(operand: Expr, axes: Sequence[Expr]) -> bool:
    """Whether every row of an unrolled product over `axes` would shuffle this operand."""
    is_reused = _LONG * volume(operand.axes & {*axes}) <= volume(axes)
    return axes[-1].extent >= _LONG and is_reused and step(operand.args[0], axes[-1]) > 1


def innermost_axis(chooser: Chooser, product: Contraction, moved: dict[Expr, float]) -> Expr:
    """`moved` has the elements that each choice would transpose. Idle lanes count against it too."""
    costs = [
        _MOVE * count + -a.extent % _LANES / a.extent * volume(product.axes) for a, count in moved.items()
    ]
    return [*moved][chooser.choose("innermost_axis", costs.index(min(costs)), range(len(costs)))]


def has_instruction(dot: Dot, width: int, cpu: Cpu) -> bool:
    """For vectors of so many sums."""
    return any(map(cpu.has, _DOT_FEATURES[dot].get(width, ())))


def packs_in_panels(chooser: Chooser, size: int, uses: float, is_for_dot: bool, cache_bytes: int) -> bool:
    """Whether an operand of so many bytes, in the sum's type, is not stored for the sake of its product."""
    is_large = size > _ARRAY_SHARE * cache_bytes * min(uses, _MOST_REUSE)
    return chooser.whether("pack_in_panels", is_large or is_for_dot)


def is_cheap_to_pack(operand: Expr) -> bool:
    return sum(weight(node) for node in walk([operand]) if node.dtype is not INDEX) <= _PACKING_WORK


def blocks(
    chooser: Chooser, product: Contraction, written: Collection[Buffer], cache_bytes: int
) -> dict[Expr, int]:
    """The axes that number a product's blocks, from the outside in, each with a block's share of it."""
    m, k, n = map(volume, (product.rows, product.contracted, product.columns))
    leading, most = _leading(product, written, cache_bytes), range(2, cache_bytes)
    has_few_sums = leading[0] in product.contracted and _OPERANDS_PER_SUM * m * n < k * (m + n)
    # To follow an operand through memory pays if it is all that takes time, or if the other streams too.
    follows = m <= _USUAL_ROWS or largest_load(product.left).buffer.bytes > _ARRAY_SHARE * cache_bytes
    if (has_few_sums and follows) or k * n * product.right.dtype.bytes <= _ARRAY_SHARE * cache_bytes:
        size = chooser.choose("block_rows", _wanted_rows(product, leading, cache_bytes), most)
        return _shares(leading, size, _COLUMN_GRAIN if leading[0] in product.columns else 1, _FEWEST_ROWS)
    rows, columns = block_sides(m, n, volume(product.batch), cache_bytes)
    rows, columns = chooser.choose("block_rows", rows, most), chooser.choose("block_columns", columns, most)
    return _shares(product.rows, rows, 1, rows) | _shares(product.columns, columns, _COLUMN_GRAIN, columns)


def block_sides(m: int, n: int, items: int, cache_bytes: int) -> tuple[int, int]:
    """Tall blocks pack the right operand least often, so it is the columns that are cut for more blocks."""
    room = int(_SUMS_SHARE * cache_bytes / _ELEMENT_BYTES)
    rows = m if m < 2 * math.isqrt(room) else math.isqrt(room)
    columns = min(room // rows, n * (m // rows) * items // _BLOCKS_IN_2D)
    columns = max(1, columns // _COLUMN_GRAIN) * _COLUMN_GRAIN
    while rows >= 2 * _LEAST_BLOCK_ROWS and items * (m // rows) * max(1, n // columns) < _WANTED_BLOCKS:
        rows //= 2
    return max(rows, 2), columns


def _shares(axes: Sequence[Expr], size: int, grain: int, least: int) -> dict[Expr, int]:
    """For blocks of about `size` values of all the axes. Down to `least`, one that leaves no tail is best."""
    if not axes:
        return {}
    *outer, last = axes
    while outer and last.extent <= size:  # short inner axes go into a block whole
        size, grain, least = size // last.extent, 1, least // last.extent
        last = outer.pop()
    if size > 1 and last.extent < 2 * size:
        return dict.fromkeys(outer, 1)
    sizes = range(size, min(size - 1, 1), -grain)
    fitting = [n for n in sizes if 2 * n >= size or (n >= least and last.extent % n == 0)]
    return dict.fromkeys(outer, 1) | {last: min(fitting, key=lambda n: last.extent % n)}


def _leading(product: Contraction, written: Collection[Buffer], cache_bytes: int) -> list[Expr]:
    """The kind of axes that the largest array in transit has outermost, from the outside in."""
    arrays = [*product.fold.accumulators, *map(largest_load, product.fold.values)]
    passing = [x for x in arrays if x.buffer in written or x.buffer.bytes > _ARRAY_SHARE * cache_bytes]
    largest = max(passing or arrays, key=lambda x: min(x.buffer.size, volume(x.axes & product.axes)))
    stride = lambda a: step(largest.args[0], a) if a in largest.axes else 0
    kinds = [product.rows, product.columns]
    # Each chunk of the contracted axes has its own copy of the sums.
    sums = volume(product.rows) * volume(product.columns)
    spares_storing = (
        largest.buffer in written
        and volume(largest.axes.difference(product.batch)) >= _OPERANDS_PER_SUM * sums
    )
    if sums * _ELEMENT_BYTES <= _ARRAY_SHARE * cache_bytes or spares_storing:
        kinds.append(product.contracted)
    longest = max(map(volume, kinds))

    def is_long(axes: Sequence[Expr]) -> bool:
        fills_blocks = volume([*axes, *product.batch]) >= _USUAL_ROWS * _WANTED_BLOCKS
        return fills_blocks or _WANTED_BLOCKS * volume(axes) > longest

    leading = max(filter(is_long, filter(None, kinds)), key=lambda axes: max(map(stride, axes)))
    return sorted(leading, key=stride, reverse=True)


def _wanted_rows(product: Contraction, leading: Sequence[Expr], cache_bytes: int) -> int:
    """How many values of the leading axes a block should have."""
    if leading[0] in product.columns:
        return _MOST_ROWS
    most = volume([*leading, *product.batch]) // _WANTED_BLOCKS
    if leading[0] in product.contracted and volume(product.rows) < _FEWEST_ROWS:
        return max(_STREAMS, _STREAMS_PER_ROW * volume(product.rows))
    if leading[0] in product.rows:
        row_bytes = _ELEMENT_BYTES * max(volume(product.columns), volume(product.contracted))
        most = min(most, int(_BLOCK_SHARE * cache_bytes // row_bytes))
    return min(_MOST_ROWS, max(_USUAL_ROWS, most))
