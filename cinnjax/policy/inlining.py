"""Weighs computing an array's elements again, wherever they are used, against storing them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.dtypes import INDEX
from cinnjax.ir.expr import Expr, walk
from cinnjax.ir.graph import (
    Compute,
    Graph,
    Node,
    Reduce,
    Scope,
    Update,
    coordinates,
    element_at,
    only_axes,
    operands,
)
from cinnjax.ir.index import ravel, step
from cinnjax.policy.instructions import weight
from cinnjax.policy.plan import Chooser

# What storing an element and loading it again is taken to cost, in instructions: if the array is tiny, if it
# is likely to shrink to a tile, if it stays whole in the cache, and if it goes to memory.
_STORE_TINY, _STORE_TILE, _STORE_CACHED, _STORE_MEMORY = 2, 6, 10, 24
_TINY = 64

# The most instructions that inlining may copy, even where no element is computed twice.
_MOST_COPIED = 96

# The most instructions that may move into a loop, where they might have no vectors.
_MOST_INTO_LOOP = 4

# What reading one more large array from memory costs. Past a few, storing always wins.
_STREAM, _MOST_STREAMS = 10, 4

# What a load costs if an array gives its offset, and so the lanes go one by one.
_GATHER = 14

# A transpose whose neighbours lie so many bytes apart is stored, if it would be read so many times more.
_FAR_BYTES, _TURNED_READS = 4096, 4

SHORTEST_ROW = 4
"""A gather of shorter rows than this gains nothing from their being contiguous."""


@dataclass(frozen=True, slots=True)
class Price:
    """For each element: the node's `own` arithmetic, and the `whole` if its operands are inlined as well.

    That counts shared parts twice, which errs towards storing. It would make so many `loads`, of the large
    arrays in `streams`.
    """

    own: float
    whole: float
    loads: int
    streams: frozenset[Buffer]


@dataclass(frozen=True, slots=True)
class Use:
    """A stage that would compute `count` elements in all, at offsets from an array if it `gathers`."""

    scope: Scope
    level: int
    count: float
    gathers: bool


def levels(graph: Graph) -> dict[Node, int]:
    """Nodes of different levels share no kernel: a sum over all rows, or a scatter, lies between them."""
    found: dict[Node, int] = {}
    ready: dict[Buffer, int] = {}
    for node in graph.nodes:
        found[node] = max([ready.get(operand, 0) for operand in operands(node)], default=0)
        ends = isinstance(node, Update) and bool(node.non_unique)
        if isinstance(node, Reduce):
            ends = node.results[0].size == 1 or any(_leads(node, axis) for axis in node.reduced)
        ready.update(dict.fromkeys(node.results, found[node] + ends))
    return found


def _leads(node: Reduce, axis: Expr) -> bool:
    """Whether the axis is the outermost of the largest array that the node reads."""
    largest = max(loads(node.values), key=lambda load: load.buffer.size, default=None)
    return largest is not None and step(largest.args[0], axis) * axis.extent >= largest.buffer.size


def prices(graph: Graph, stored: Collection[Buffer]) -> dict[Buffer, Price]:
    found: dict[Buffer, Price] = {}
    for node in graph.nodes:
        if isinstance(node, Compute):
            (result,) = node.results
            own, inputs, reads, streams = 0.0, [], [], set[Buffer]()
            for part in walk([node.body]):
                if part.op != "load":
                    own += weight(part) if part.dtype is not INDEX else 0
                    continue
                is_large = node.pieced or 2 * part.buffer.size > result.size
                is_inlined = is_large and part.buffer in found and part.buffer not in stored
                inputs.append(found[part.buffer].whole if is_inlined else 1)
                reads.append(found[part.buffer].loads if is_inlined else part.buffer.size > 1)
                streams.update(found[part.buffer].streams if is_inlined else [part.buffer] * is_large)
            whole = max(inputs, default=0) if node.pieced else own + sum(inputs)
            few = frozenset(list(streams)[:_MOST_STREAMS])
            found[result] = Price(
                0 if node.pieced else own, min(whole, 4 * _MOST_COPIED), min(sum(reads), _MOST_COPIED), few
            )
    return found


def inlines(
    chooser: Chooser,
    node: Compute,
    price: Price,
    uses: Sequence[Use],
    offsets: int,
    stages: int,
    cache_bytes: int,
) -> bool:
    """The `uses` are at so many different `offsets`, in so many `stages`."""
    (result,), cost = node.results, price.whole
    gathered = sum(use.count for use in uses if use.gathers) / (result.size * node.scope.trips)
    repeats = sum(use.count for use in uses) / (result.size * node.scope.trips) - 1
    more_gathers = gathered * _GATHER * max(price.loads - 1, 0)
    if not price.own:
        # A view passes the question on, unless a chain of them doubles the demands at every link, or a gather
        # would have to read all of its pieces.
        is_bounded = not node.pieced or offsets <= _MOST_COPIED // 4
        pays = more_gathers <= _STORE_CACHED if node.pieced else repeats < _TURNED_READS or not _turns(node)
        return is_bounded and chooser.whether("inline", pays, result.size <= sum(use.count for use in uses))
    if (len(uses) - 1) * cost > _MOST_COPIED:
        return False
    is_cached, kernels = 2 * result.bytes < cache_bytes, len({use.level for use in uses})
    if result.size <= _TINY:
        store = _STORE_TINY
    elif kernels > 1 and not is_cached:
        store = _STORE_MEMORY - _STREAM * (len(price.streams) - 1) * (kernels - 1)
    elif offsets <= stages:
        store = _STORE_TILE
    else:
        store = _STORE_CACHED if is_cached else _STORE_MEMORY
    enters_loop = cost > _MOST_INTO_LOOP and any(use.scope.trips > node.scope.trips for use in uses)
    extra = repeats * (cost - 1) + more_gathers
    return chooser.whether("inline", not enters_loop and extra <= max(store, 0))


def _turns(view: Compute) -> bool:
    """Whether the view reads all of an array, with its neighbours far apart in it."""
    if view.body.op != "load" or view.body.buffer.size != view.results[0].size or loads(view.body.args):
        return False
    at = coordinates(view.shape)
    offset = element_at(view, ravel(at, view.shape)).args[0]
    return any(step(offset, last) * view.body.dtype.bytes >= _FAR_BYTES for last in only_axes(at)[-1:])


def is_small_read(read: int, size: int) -> bool:
    """Whether so many elements of an array are better stored than read late, once it is due to change."""
    return 2 * read < size
