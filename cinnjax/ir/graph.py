"""The array graph: what each array is, element by element, with no word on order or storage.

A node gives the buffers in its `results` their values. Its expressions load its operands, so the loads are
the graph's edges. Every load is in bounds for every value of its axes and whatever the arrays hold: a guard
chooses between values, and never protects an access.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.combiners import Combiner
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.index import ZERO, Shape, ravel, unravel
from cinnjax.ir.rewrite import substitute
from cinnjax.ir.routines import Array, Intent, Routine


@functools.cache
def _coordinate(slot: int, extent: int) -> Expr:
    return axis(extent) if extent > 1 else ZERO


def position(size: int) -> Expr:
    """The flat offset that a `Compute` is written in. It is shared, so that equal nodes have equal bodies."""
    return _coordinate(-1, size)


def coordinates(shape: Sequence[int]) -> tuple[Expr, ...]:
    """An axis for each dimension, or 0 where the extent is 1. These too are shared between nodes."""
    return tuple(_coordinate(slot, extent) for slot, extent in enumerate(shape))


def only_axes(indices: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(index for index in indices if index.op == "axis")


@dataclass(frozen=True, slots=True, eq=False)
class Scope:
    """The whole group, a loop's body or one arm of a branch. `trips` is how often it is likely to run."""

    parent: Scope | None = None
    depth: int = 0
    trips: float = 1


@dataclass(frozen=True, slots=True, eq=False)
class Compute:
    """Element `position(size)` is `body`: a constant, an iota, a map or a view. `shape` is only a hint.

    If it is `pieced` together from its operands, each element needs only one of them.
    """

    results: tuple[Buffer]
    scope: Scope
    shape: Shape
    body: Expr
    pieced: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Reduce:
    """The results at `offset` start as `inits`, and fold in `values` along the `reduced` axes."""

    results: tuple[Buffer, ...]
    scope: Scope
    axes: tuple[Expr, ...]
    reduced: tuple[Expr, ...]
    offset: Expr
    inits: tuple[Expr, ...]
    values: tuple[Expr, ...]
    combiner: Combiner


@dataclass(frozen=True, slots=True, eq=False)
class Prefix:
    """A reduction `along` one axis that keeps every intermediate result, at `offset`."""

    results: tuple[Buffer, ...]
    scope: Scope
    axes: tuple[Expr, ...]
    along: Expr
    offset: Expr
    inits: tuple[Expr, ...]
    values: tuple[Expr, ...]
    combiner: Combiner


@dataclass(frozen=True, slots=True, eq=False)
class Update:
    """`base`, with `value` stored or folded at `offset` wherever `guard` holds.

    Items that differ only along `non_unique` axes may hit the same element, and then apply in order.
    Without a `base`, later updates fill in the other elements.
    """

    results: tuple[Buffer]
    scope: Scope
    shape: Shape
    base: Buffer | None
    axes: tuple[Expr, ...]
    non_unique: tuple[Expr, ...]
    offset: Expr
    value: Expr
    guard: Expr
    combiner: Combiner | None


@dataclass(frozen=True, slots=True, eq=False)
class Extern:
    """A call of `routine` for each item of a `batch`, on that item's slice of every array.

    Each array that the routine reads has one of the `operands`, and each that it writes one of the `results`.
    An operand that is only read may lack the last axis of the batch, whose items then share it.
    """

    results: tuple[Buffer, ...]
    scope: Scope
    routine: Routine
    batch: Shape
    operands: tuple[Buffer, ...]

    def arrays(self) -> Iterator[tuple[Array, Buffer | None, Buffer | None]]:
        """Each of the routine's arrays, with its operand and its result."""
        operands, results = iter(self.operands), iter(self.results)
        for array in self.routine.arrays:
            operand = next(operands) if Intent.IN in array.intent else None
            yield array, operand, next(results) if Intent.OUT in array.intent else None


@dataclass(frozen=True, slots=True, eq=False)
class Carry:
    """`state` is what the body reads. It starts as `first`, if that matters, and becomes `next` each trip."""

    shape: Shape
    state: Buffer
    first: Buffer | None
    next: Buffer


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """Runs `inner` once for each value of the axis `control`, or while the boolean `control` holds."""

    results: tuple[Buffer, ...]
    scope: Scope
    inner: Scope
    control: Expr
    carries: tuple[Carry, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Branch:
    """Runs the first arm whose condition holds, or else the last, and takes that arm's `yields`."""

    results: tuple[Buffer, ...]
    scope: Scope
    shapes: tuple[Shape, ...]
    conditions: tuple[Expr, ...]
    arms: tuple[Scope, ...]
    yields: tuple[tuple[Buffer, ...], ...]


Node = Compute | Reduce | Prefix | Update | Extern | Loop | Branch


@dataclass(frozen=True, slots=True)
class Graph:
    """Each of the `nodes` follows its operands, and a loop or branch follows its insides."""

    scope: Scope
    inputs: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Buffer, ...]
    output_shapes: tuple[Shape, ...]
    # As the caller sees them: an output can only take the place of an input of its type.
    input_types: tuple[Hashable, ...]
    output_types: tuple[Hashable, ...]
    stored: frozenset[Buffer] = frozenset()  # arrays whose layout matters, and so must not be inlined
    origins: Mapping[Buffer, object] = field(default_factory=dict)  # MLIR's locations, for profiles


def element_at(node: Compute, offset: Expr) -> Expr:
    size = node.results[0].size
    return substitute({position(size): offset})(node.body) if size > 1 else node.body


def tabulate(
    value: Expr, axes: Sequence[Expr], scope: Scope, result: Buffer | None = None
) -> tuple[Compute, Expr]:
    """A node that holds `value` for all values of `axes`, in that order, and the load that stands for it."""
    shape = tuple(a.extent for a in axes)
    result = result or Buffer(value.dtype, math.prod(shape))
    at = substitute(dict(zip(axes, unravel(position(result.size), shape), strict=True)))
    return Compute((result,), scope, shape, at(value)), result[ravel(axes, shape)]


def expressions(node: Node) -> tuple[Expr, ...]:
    match node:
        case Compute():
            return (node.body,)
        case Reduce() | Prefix():
            return (*node.inits, *node.values)
        case Update():
            return (node.offset, node.value, node.guard)
        case Extern():
            return ()
        case Loop():
            return (node.control,)
        case Branch():
            return node.conditions


def operands(node: Node) -> list[Buffer]:
    return [*whole_operands(node), *[load.buffer for load in loads(expressions(node))]]


def whole_operands(node: Node) -> list[Buffer]:
    """The arrays that a node takes as they are, rather than through its expressions."""
    match node:
        case Update():
            return [node.base] if node.base else []
        case Extern():
            return list(node.operands)
        case Loop():
            return [buffer for carry in node.carries for buffer in (carry.first, carry.next) if buffer]
        case Branch():
            return [buffer for arm in node.yields for buffer in arm]
    return []
