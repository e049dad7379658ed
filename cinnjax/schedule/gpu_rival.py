"""A hopeful estimate of XLA's time for a group on a GPU. Only a group that beats it clearly is taken.

XLA is credited with one kernel for everything element-wise, for all the reductions that do not wait for each
other, and for a whole normalisation along rows. It cannot keep a loop, or a prefix, in one kernel.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from cinnjax.ir import graph as g
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.costs import weight
from cinnjax.ir.expr import walk
from cinnjax.schedule.gpu_cost import LANES
from cinnjax.target import Gpu

# XLA computes a reduction of up to this length in the kernel that uses it, a thread for each result.
_SHORT_REDUCTION = 64

# On every trip, one kernel counts or tests and another does the work. A prefix goes up a tree and down again.
_TRIP_LAUNCHES = _PREFIX_LAUNCHES = 2

# XLA's elementary functions are shorter than ours, and its arithmetic partly hides behind its memory traffic.
_ARITHMETIC_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class Rival:
    launches: int
    cycles: float


def estimate(graph: g.Graph, gpu: Gpu) -> Rival:
    depths: dict[Buffer, int] = defaultdict(int)
    sources: dict[Buffer, frozenset[Buffer]] = {}
    passes: dict[tuple[g.Scope, int], set[Buffer]] = defaultdict(set)
    long: list[g.Node] = []
    launches = moved = arithmetic = 0.0

    def read(buffers: list[Buffer]) -> frozenset[Buffer]:
        """The arrays in memory behind these, with everything element-wise fused."""
        return frozenset().union(*[sources.get(buffer, [buffer]) for buffer in buffers])

    for node in graph.nodes:
        operands = [load.attr for load in loads(g.expressions(node))] + g.whole_operands(node)
        depth = max([depths[buffer] for buffer in operands], default=0)
        work = sum(weight(x) for x in walk(g.expressions(node)) if x.op != "load" and x.dtype.name != "index")
        arithmetic += work * _elements(node) * node.scope.trips
        if isinstance(node, g.Loop):
            launches += _TRIP_LAUNCHES * node.inner.trips
            moved += node.inner.trips * sum(2 * c.state.bytes for c in node.carries if c.next in sources)
            long.append(node)
        elif isinstance(node, g.Prefix | g.Reduce) and _length(node) > _SHORT_REDUCTION:
            long.append(node)
            passes[node.scope, depth] |= {b for b in read(operands) if b.size <= _elements(node)}
            passes[node.scope, depth] |= set(node.results)
            launches += (_PREFIX_LAUNCHES - 1) * node.scope.trips * isinstance(node, g.Prefix)
            depth += 1
        else:
            sources.update(dict.fromkeys(node.results, read(operands)))
        depths.update(dict.fromkeys(node.results, depth))

    if _is_one_kernel(long):
        launches, moved = 1, sum(buffer.bytes for buffer in (*graph.inputs, *graph.outputs))
    else:
        largest = max(node.results[0].size for node in long)
        for output in graph.outputs:  # a result that is broadcast back takes another pass
            if output in sources and output.size > largest:
                passes[graph.scope, depths[output]] |= {output, *read([output])}
        for (scope, _), buffers in passes.items():
            launches += scope.trips * (scope is graph.scope)
            moved += scope.trips * sum(buffer.bytes for buffer in buffers)
    busy = _ARITHMETIC_SHARE * arithmetic / (gpu.cores * LANES)
    return Rival(math.ceil(launches), launches * gpu.launch_cycles + moved / gpu.bytes_per_cycle + busy)


def _elements(node: g.Node) -> int:
    if isinstance(node, g.Reduce | g.Prefix | g.Update):
        return math.prod(axis.extent for axis in node.axes)
    return node.results[0].size if isinstance(node, g.Compute) else 0


def _length(node: g.Reduce | g.Prefix) -> int:
    return node.along.extent if isinstance(node, g.Prefix) else math.prod(a.extent for a in node.reduced)


def _is_one_kernel(nodes: list[g.Node]) -> bool:
    """Whether all that is not element-wise is one reduction, or several along the same rows."""
    reductions = [node for node in nodes if isinstance(node, g.Reduce)]
    if len(reductions) < len(nodes):
        return False
    along_rows = all(node.axes[-len(node.reduced) :] == node.reduced for node in reductions)
    shapes = {(node.results[0].size, _length(node)) for node in reductions}
    return len(reductions) <= 1 or (along_rows and len(shapes) == 1)
