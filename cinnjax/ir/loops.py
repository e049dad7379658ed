"""The loop IR: statements over flat buffers, from the first loop nests to what the emitters read.

Statements run in order. A loop's `dependence` says how freely its iterations may be rearranged, and its
`binding` what runs them. The code in a lanes loop is written for one lane, as in a GPU kernel.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from cinnjax.errors import CompileError
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.combiners import Combiner
from cinnjax.ir.expr import Expr, const, walk
from cinnjax.ir.index import ZERO
from cinnjax.ir.rewrite import Rewrite, rewriter
from cinnjax.ir.routines import Intent, Routine


class Dependence(enum.IntEnum):
    """From most freedom to least, so a fused loop takes the greatest of its parts'."""

    PARALLEL = 0
    REDUCTION = 1  # iterations meet only in folds that can be merged
    ORDERED = 2  # iterations meet only in their writes, of which the last must win
    SERIAL = 3


class Binding(enum.Enum):
    NONE = enum.auto()  # a plain loop, which transforms may still change
    LANES = enum.auto()  # all iterations at once, in step: the lanes of vectors, or a GPU block's threads
    TILES = enum.auto()  # inside a lanes loop, the iterations of one lane
    CHUNKS = enum.auto()  # iterations go to different CPU threads or GPU blocks
    TRANSPOSE = enum.auto()  # copies each lane's run of a buffer to or from a buffer of the lane's own
    PRODUCT = enum.auto()  # one of the loops of a block of a matrix product, which are scheduled together


@dataclass(frozen=True, eq=False)
class Stmt:
    @property
    def targets(self) -> tuple[Expr, ...]:
        """The elements that the statement itself writes, as loads."""
        return ()

    @property
    def operands(self) -> tuple[Expr, ...]:
        """The expressions that the statement itself evaluates."""
        return ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return ()

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return self

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        """Every part of `operands`, each after its arguments."""
        return tuple(walk(self.operands))

    @cached_property
    def reads(self) -> dict[Buffer, list[Expr]]:
        """The offsets at which each buffer is read, in the statement or below it."""
        own = [node for node in self.nodes if node.op == "load"]
        return _offsets(own, [stmt.reads for body in self.bodies for stmt in body])

    @cached_property
    def writes(self) -> dict[Buffer, list[Expr]]:
        return _offsets(self.targets, [stmt.writes for body in self.bodies for stmt in body])

    @cached_property
    def accesses(self) -> dict[Buffer, list[Expr]]:
        return _offsets((), [self.writes, self.reads])

    @cached_property
    def invokes(self) -> tuple[Invoke, ...]:
        """The calls of C functions, in the statement or below it."""
        below = (found for body in self.bodies for stmt in body for found in stmt.invokes)
        return (self,) if isinstance(self, Invoke) else tuple(below)


Body = tuple[Stmt, ...]


def _offsets(own: Iterable[Expr], below: Iterable[dict[Buffer, list[Expr]]]) -> dict[Buffer, list[Expr]]:
    found: dict[Buffer, list[Expr]] = {}
    for load in own:
        found.setdefault(load.buffer, []).append(load.args[0])
    for part in below:
        for buffer, offsets in part.items():
            found.setdefault(buffer, []).extend(offsets)
    return {buffer: list(dict.fromkeys(o)) if len(o) > 1 else o for buffer, o in found.items()}


@dataclass(frozen=True, eq=False)
class Alloc(Stmt):
    """Uninitialised storage for the rest of the body. Inside a lanes loop, each lane has its own."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    target: Expr
    value: Expr

    @property
    def targets(self) -> tuple[Expr, ...]:
        return (self.target,)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.target.args[0], self.value)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return Store(expr(self.target), expr(self.value))


@dataclass(frozen=True, eq=False)
class Fold(Stmt):
    """One step of a combiner. If lanes share the accumulators, each lane's item is folded in."""

    accumulators: tuple[Expr, ...]
    values: tuple[Expr, ...]
    combiner: Combiner

    @property
    def targets(self) -> tuple[Expr, ...]:
        return self.accumulators

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*self.accumulators, *self.values)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return Fold(tuple(map(expr, self.accumulators)), tuple(map(expr, self.values)), self.combiner)


@dataclass(frozen=True, eq=False)
class Invoke(Stmt):
    """Calls a C function. It has a slice for each of the routine's arrays.

    A slice is a load whose offset runs over it, with a step of 1, by an axis in `elements`, or 0 for a single
    element. The statement binds those axes as a loop would, so dependences are found as for any other access.
    """

    routine: Routine
    slices: tuple[Expr, ...]
    elements: tuple[Expr, ...]

    @property
    def targets(self) -> tuple[Expr, ...]:
        pairs = zip(self.slices, self.routine.arrays, strict=True)
        return tuple(load for load, array in pairs if Intent.OUT in array.intent)

    @property
    def operands(self) -> tuple[Expr, ...]:
        pairs = zip(self.slices, self.routine.arrays, strict=True)
        return tuple(load if Intent.IN in array.intent else load.args[0] for load, array in pairs)

    @property
    def starts(self) -> tuple[Expr, ...]:
        """The offset of each slice."""
        return tuple(load.args[0] - along for load, along in zip(self.slices, self.elements, strict=True))

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        new = replace(self, slices=tuple(map(expr, self.slices)))
        if not all(start.axes.isdisjoint(new.elements) for start in new.starts):
            raise CompileError("a pass has spread out a slice that a routine takes as one contiguous array")
        return new


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.condition,)

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.then, self.otherwise)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return If(expr(self.condition), body(self.then), body(self.otherwise))


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """Over all values of `axis`, or over a `span` of them (start and stop) that is never empty.

    A lanes loop runs in vectors of `width` lanes, as many as it takes.
    """

    axis: Expr
    body: Body
    dependence: Dependence = Dependence.PARALLEL
    span: tuple[Expr, ...] = ()
    binding: Binding = Binding.NONE
    width: int = 1

    @property
    def is_parallel(self) -> bool:
        return self.binding is Binding.NONE and self.dependence is Dependence.PARALLEL

    @property
    def is_reorderable(self) -> bool:
        return self.binding is Binding.NONE and self.dependence <= Dependence.REDUCTION

    @property
    def bounds(self) -> tuple[Expr, ...]:
        return self.span or (ZERO, const(self.axis.extent))

    @property
    def trips(self) -> int:
        """The most iterations that one run of the loop makes."""
        return min(self.axis.extent, (self.span[1] - self.span[0]).high) if self.span else self.axis.extent

    @property
    def vectors(self) -> int:
        """How many vectors a lanes loop takes."""
        return -(-self.axis.extent // self.width)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.span

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return replace(self, body=body(self.body), span=tuple(map(expr, self.span)))


@dataclass(frozen=True, eq=False)
class While(Stmt):
    """Repeats its body, which holds one `Check` at its top level."""

    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return While(body(self.body))


@dataclass(frozen=True, eq=False)
class Check(Stmt):
    """Leaves the `While` around it unless `condition` holds."""

    condition: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.condition,)

    def rebuilt(self, expr: Rewrite, body: Callable[[Body], Body]) -> Stmt:
        return Check(expr(self.condition))


@dataclass(frozen=True, slots=True)
class Program:
    """A group's statements, cut into `kernels`. An output that overwrites an input is that input's buffer."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    kernels: tuple[Body, ...]

    @property
    def body(self) -> Body:
        return tuple(stmt for kernel in self.kernels for stmt in kernel)

    def mapped(self, change: Callable[[Body], Body]) -> Program:
        return replace(self, kernels=tuple(map(change, self.kernels)))


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement at any depth, each before those inside it."""
    for stmt in body:
        yield stmt
        for inner in stmt.bodies:
            yield from statements(inner)


def loops(body: Iterable[Stmt]) -> Iterator[For]:
    """Every `For` at any depth, each before those inside it."""
    return (stmt for stmt in statements(body) if isinstance(stmt, For))


def bound_axes(body: Body) -> list[Expr]:
    """The axes of the loops at any depth, and those that run over the slices of calls."""
    elements = (along for stmt in body for found in stmt.invokes for along in found.elements)
    return [*(loop.axis for loop in loops(body)), *(along for along in elements if along is not ZERO)]


def rewritten(body: Iterable[Stmt], expr: Rewrite) -> Body:
    """The statements with every expression rewritten, and branches that are then decided taken."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, If) and (condition := expr(stmt.condition)).op == "const":
            result += rewritten(stmt.then if condition.literal else stmt.otherwise, expr)
        else:
            result.append(stmt.rebuilt(expr, lambda inner: rewritten(inner, expr)))
    return tuple(result)


def with_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """The statement with its bodies changed. If none differs it is the same object, and keeps its caches."""
    changed = [change(body) for body in stmt.bodies]
    if tuple(changed) == stmt.bodies:
        return stmt
    remaining = iter(changed)
    return stmt.rebuilt(lambda expr: expr, lambda _: next(remaining))


def bottom_up(body: Body, change: Callable[[Stmt], Iterable[Stmt]]) -> Body:
    """Replaces each statement by what `change` makes of it, inner statements first."""
    return tuple(new for stmt in body for new in change(with_bodies(stmt, lambda b: bottom_up(b, change))))


def nest(axes: Iterable[Expr], body: Body, dependence: Dependence = Dependence.PARALLEL) -> Body:
    """Loops of one kind around `body`, the first axis outermost."""
    for axis in reversed(list(axes)):
        body = (For(axis, body, dependence),)
    return body


def only_loop(body: Body) -> For | None:
    return body[0] if len(body) == 1 and isinstance(body[0], For) else None


def with_buffers(body: Body, buffers: Mapping[Buffer, Buffer | None], move: Rewrite) -> Body:
    """Applies `move` to each access to `buffers`, and replaces their allocations, or drops them for None."""

    def reallocated(stmt: Stmt) -> Body:
        if not isinstance(stmt, Alloc) or stmt.buffer not in buffers:
            return (stmt,)
        return (Alloc(new),) if (new := buffers[stmt.buffer]) else ()

    moved = rewriter(finish=lambda load: move(load) if load.buffer in buffers else load)
    return bottom_up(rewritten(body, moved), reallocated) if buffers else body


def allocated(body: Iterable[Stmt]) -> set[Buffer]:
    return {stmt.buffer for stmt in statements(body) if isinstance(stmt, Alloc)}
