"""Operations whose nodes are built last, once it is known which of their results' elements are read."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from cinnjax.importer.builder import Builder, Tensor
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr, const, walk
from cinnjax.ir.graph import Compute, Node, coordinates, element_at, expressions, position, whole_operands
from cinnjax.ir.index import ravel, strides, volume
from cinnjax.ir.liveness import producers
from cinnjax.ir.rewrite import rewriter, substitute
from cinnjax.policy.sorting import FOLLOWED_MAPS, MOST_WINDOWS, Windows


def build_deferred(b: Builder, outputs: Collection[Buffer]) -> None:
    """Puts the nodes of each deferred operation where it stood."""
    if not b.deferred:
        return
    given, done = b.nodes, 0
    taken = {*outputs, *(x for node in given for x in whole_operands(node))}
    taken |= {x.buffer for deferred in b.deferred for x in deferred.operands}
    users = defaultdict(list)
    for node in given:
        for buffer in {load.buffer for load in loads(expressions(node))}:
            users[buffer].append(node)
    reads, b.nodes = _Reads(users, taken, producers(given)), []
    for deferred in b.deferred:
        b.nodes += given[done : deferred.place]
        done = deferred.place
        windows = [reads.windows(x, deferred.axis) for x in deferred.results]
        with b.resumed(deferred):
            for result, x in zip(deferred.results, deferred.build(windows), strict=True):
                if x is not None:
                    body = x.flat(position(x.size))
                    b.record(Compute((result.buffer,), b.homes[result.buffer], result.shape, body))
    b.nodes += given[done:]


def merged(ranges: Collection[tuple[int, int]]) -> Windows:
    found: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if found and start <= found[-1][1]:
            start, earlier_stop = found.pop()
            stop = max(stop, earlier_stop)
        found.append((start, stop))
    return tuple(found) if len(found) <= MOST_WINDOWS else ((found[0][0], found[-1][1]),)


@dataclass(frozen=True, slots=True)
class _Reads:
    """`users` has the nodes that load each array. Those that are `taken` are needed whole."""

    users: dict[Buffer, list[Node]]
    taken: Collection[Buffer]
    makers: dict[Buffer, Node]

    def windows(self, x: Tensor, axis: int) -> Windows:
        """The places along an axis of `x` that can reach an output. Empty only if no node loads it."""
        if x.buffer not in self.users and x.buffer not in self.taken:
            return ()
        stride, length = strides(x.shape)[axis], x.shape[axis]
        offsets = list(itertools.islice(self.offsets(x.buffer, FOLLOWED_MAPS), MOST_WINDOWS + 1))
        if not 0 < len(offsets) <= MOST_WINDOWS:
            return ((0, length),)
        places = (found for offset in offsets for found in self.values(offset // stride % length))
        return merged({(place.low, place.high + 1) for place in places})

    def offsets(self, buffer: Buffer, depth: int) -> Iterator[Expr]:
        """Where the array is read. A map or view that may itself be read in part passes that on."""
        if buffer in self.taken:
            yield position(buffer.size)
            return
        for node in self.users.get(buffer, ()):
            if isinstance(node, Compute):
                own = [ravel(coordinates(node.shape), node.shape)]
                is_followed = depth and node.results[0].size >= buffer.size
                for offset in self.offsets(node.results[0], depth - 1) if is_followed else own:
                    found = loads([element_at(node, offset)])
                    yield from (load.args[0] for load in found if load.buffer is buffer)
            else:
                yield from (load.args[0] for load in loads(expressions(node)) if load.buffer is buffer)

    def values(self, index: Expr) -> list[Expr]:
        """Indices that cover this one between them. A few, such as those of quantiles, are worked out."""
        if volume(axes := list(index.axes)) > MOST_WINDOWS:
            return [index]
        points = itertools.product(*[range(axis.extent) for axis in axes])
        known = rewriter(self.element)
        return [known(substitute(dict(zip(axes, map(const, at), strict=True)))(index)) for at in points]

    def element(self, load: Expr) -> Expr | None:
        """What a small map holds. Not a sum of floats, which may yet become a fused multiply-add."""
        node = self.makers.get(load.buffer) if load.op == "load" else None
        if not isinstance(node, Compute) or load.buffer.size > MOST_WINDOWS:
            return None
        has_sum = any(part.op in ("add", "sub") and part.dtype.is_float for part in walk([node.body]))
        return None if has_sum else element_at(node, load.args[0])
