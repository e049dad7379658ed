"""Rough counts of instructions and bytes, to weigh one way of computing against another."""

from __future__ import annotations

from collections.abc import Iterable

from cinnjax.ir.dtypes import INDEX
from cinnjax.ir.expr import ELEMENTARY, Expr, walk
from cinnjax.ir.index import volume
from cinnjax.ir.loops import Binding, Fold, For, Stmt, While, allocated, bound_axes, statements

LIKELY_TRIPS = 32
"""What a loop is taken to run for when only its data can tell."""

TABLE_VECTORS = 2
"""A table of up to so many vectors is looked up in registers."""

_FREE = ("const", "axis", "param", "bitcast")
_COUNTS = dict.fromkeys(ELEMENTARY, 24) | {"exp": 14, "exp2": 20, "rsqrt": 12, "pow": 50}
_COUNTS |= {"sinh": 36, "cosh": 36, "tan": 40, "atan2": 56}
_COUNTS |= {"div": 6, "sqrt": 6, "rem": 20, "floordiv": 3, "mod": 4, "clamp": 2}

# Where the size of the code differs from its time: slow single instructions, and sums that go into addresses.
_SIZES = {"div": 1, "sqrt": 1, "linear": 0}
_BODY_OVERHEAD = 3


def weight(node: Expr) -> int:
    """The cost of the node itself, on a scalar or on one vector."""
    if node.op in _FREE:
        return 0
    if node.op == "convert" and node.dtype.is_narrow:
        return 5
    if node.op in ("min", "max") and node.dtype.is_float and all(arg.op != "const" for arg in node.args):
        return 4
    count = _COUNTS.get(node.op, 1)
    return count * 3 // 2 if node.dtype.bits == 64 and node.dtype is not INDEX else count


def step_weight(fold: Fold) -> int:
    return sum(map(weight, walk(fold.combiner.step.results)))


def size(body: Iterable[Stmt]) -> int:
    """The instructions in the code, whether or not they run."""
    total, seen = 0, set()
    for stmt in body:
        total += len(stmt.targets) + (step_weight(stmt) if isinstance(stmt, Fold) else 0)
        for node in stmt.nodes:
            if node.serial not in seen:
                seen.add(node.serial)
                total += _SIZES.get(node.op, weight(node))
        copies = stmt.vectors if isinstance(stmt, For) and stmt.binding is Binding.LANES else 1
        total += sum(_BODY_OVERHEAD + copies * size(inner) for inner in stmt.bodies if inner)
    return total


def traffic(stmt: Stmt) -> int:
    """The bytes that a statement reads and writes in buffers that outlive it, counting each element once."""
    local = allocated([stmt])
    axes = set(bound_axes((stmt,)))
    repeats = any(isinstance(inner, While) for inner in statements([stmt]))
    total = 0
    for accesses in (stmt.reads, stmt.writes):
        for buffer, offsets in accesses.items():
            if buffer not in local:
                reach = sum(volume(offset.axes & axes) for offset in offsets)
                total += min(buffer.size, reach * (LIKELY_TRIPS if repeats else 1)) * buffer.dtype.bytes
    return total


def waste(trips: int, lanes: int) -> float:
    """The work on whole tiles, over the work that is needed."""
    return -(-trips // lanes) * lanes / trips
