"""Each access is in scope and in bounds, each read follows a write, and loops are as free as they say."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from cinnjax.errors import CompileError
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.dependence import are_sliced, escaping, slice_stride, within_slice
from cinnjax.ir.expr import Expr
from cinnjax.ir.gpu import Barrier, Launch
from cinnjax.ir.loops import (
    Alloc,
    Binding,
    Body,
    Dependence,
    Fold,
    For,
    If,
    Invoke,
    Program,
    Stmt,
    Store,
    allocated,
    statements,
)
from cinnjax.ir.loops import loops as inner_loops
from cinnjax.ir.printer import show
from cinnjax.ir.verify.sampling import Access, can_meet, can_overlap, conditions, is_in_bounds

_Range = tuple[int, int]


def verify_loops(program: Program) -> None:
    body, inputs = program.body, set(program.inputs)
    users = Counter(buffer for stmt in statements(body) for buffer in _own_buffers(stmt))
    users.update([*inputs, *program.outputs, *allocated(body)])
    walk = _Walk(users, allocated(body), {buffer: (0, buffer.size - 1) for buffer in inputs})
    walk.body(body, (), (), frozenset())
    for stmt in body:
        if changed := inputs.intersection(stmt.writes).difference(program.outputs):
            raise _fault(stmt, f"writes the input {changed.pop().name}, which is no output")
    for output in program.outputs:
        low, high = walk.written.get(output, (1, -1))
        if output.size and (low > 0 or high < output.size - 1):
            raise CompileError(f"a part of the output {output.name} is never written")


def _fault(stmt: Stmt, fault: str) -> CompileError:
    return CompileError(f"this statement {fault}:\n" + "\n".join(show([stmt]).splitlines()[:20]))


def _own_buffers(stmt: Stmt) -> set[Buffer]:
    return {node.buffer for node in (*stmt.targets, *stmt.nodes) if node.op == "load"}


@dataclass(slots=True)
class _Walk:
    """Follows the first trip of each serial loop. `written` bounds the elements that may have a value so far.

    `users` counts the statements that use each buffer, and `accesses` has all that the walk has passed.
    """

    users: Counter[Buffer]
    scoped: Collection[Buffer]
    written: dict[Buffer, _Range]
    accesses: dict[Buffer, list[Access]] = field(default_factory=lambda: defaultdict(list))

    def body(
        self, body: Body, loops: tuple[For, ...], guards: tuple[Expr, ...], in_scope: frozenset[Buffer]
    ) -> None:
        for stmt in body:
            if isinstance(stmt, Alloc):
                in_scope |= {stmt.buffer}
                self.written.pop(stmt.buffer, None)
            elif isinstance(stmt, Invoke):
                self.statement(stmt, (*loops, *_over_slices(stmt, loops)), guards, in_scope)
            elif not isinstance(stmt, Barrier):
                self.statement(stmt, loops, guards, in_scope)
            if isinstance(stmt, For):
                self.loop(stmt, loops, guards, in_scope)
            elif isinstance(stmt, If):
                for arm, condition in (stmt.then, stmt.condition), (stmt.otherwise, ~stmt.condition):
                    self.body(arm, loops, (*guards, *conditions(condition)), in_scope)
            elif stmt.bodies:
                self.body(stmt.bodies[0], loops, guards, in_scope)

    def statement(
        self, stmt: Stmt, loops: tuple[For, ...], guards: tuple[Expr, ...], in_scope: frozenset[Buffer]
    ) -> None:
        if not all(operand.axes <= {loop.axis for loop in loops} for operand in stmt.operands):
            raise _fault(stmt, "uses a variable outside its loop")
        reads = [Access(node, False, loops, guards) for node in stmt.nodes if node.op == "load"]
        for access in (*reads, *[Access(target, True, loops, guards) for target in stmt.targets]):
            buffer = access.element.buffer
            if buffer in self.scoped and buffer not in in_scope:
                raise _fault(stmt, f"uses {buffer.name} outside its allocation")
            if not is_in_bounds(access):
                raise _fault(stmt, f"reaches outside {buffer.name}")
            self.accesses[buffer].append(access)

        first = {x.axis: 0 for x in loops if x.dependence is Dependence.SERIAL and _is_plain(x)}
        for access in reads:
            buffer, (offset,) = access.element.buffer, access.element.args
            is_exact = not guards and not any(loop.span for loop in loops) and _is_affine(offset)
            if buffer.data is not None or self.is_written(buffer, _range(offset, first), is_exact):
                continue
            if not _only_moves(stmt, access.element, loops):
                raise _fault(stmt, f"reads {buffer.name} where nothing has been written")
            if buffer not in self.written:
                return
        for target in stmt.targets:
            self.note(target.buffer, _range(target.args[0], first))

    def loop(
        self, loop: For, outer: tuple[For, ...], guards: tuple[Expr, ...], in_scope: frozenset[Buffer]
    ) -> None:
        starts = {buffer: len(self.accesses[buffer]) for buffer in escaping(loop)}
        self.body(loop.body, (*outer, loop), guards, in_scope)
        # A GPU's thread runs its own loops in order, and no later pass reorders them.
        is_fixed = loop.binding is Binding.NONE and any(isinstance(around, Launch) for around in outer)
        for buffer, start in starts.items():
            if loop.dependence is Dependence.SERIAL or is_fixed:
                for offset in loop.writes[buffer]:
                    self.note(buffer, (offset.low, offset.high))
            elif not are_sliced(loop, [buffer], loop.axis):
                # A run that is read into a tile may have gaps, whose elements are never taken out again.
                accesses = [
                    access
                    for access in self.accesses[buffer][start:]
                    if access.is_write or access.loops[-1].binding is not Binding.TRANSPOSE
                ]
                if accesses and not self.may_share(loop, buffer, accesses) and can_meet(accesses, loop):
                    raise _fault(loop, f"is {loop.dependence.name.lower()}, but trips meet in {buffer.name}")

    def may_share(self, loop: For, buffer: Buffer, accesses: Sequence[Access]) -> bool:
        """Whether the loop's dependence allows it, or the buffer is yet to be allocated inside."""
        users = [stmt for stmt in statements(loop.body) if buffer in _own_buffers(stmt)]
        if len(users) == self.users[buffer]:
            return True
        if loop.dependence is Dependence.PARALLEL:
            return False
        # The rows of a fold's accumulators may pass through a tile.
        copies = {x.body[0] for x in inner_loops(loop.body) if x.binding is Binding.TRANSPOSE}
        writes = [access for access in accesses if access.is_write]
        for stmt in set(users) - copies:
            merges = isinstance(stmt, Fold) and stmt.combiner.merge
            values = stmt.values if isinstance(stmt, Fold) else stmt.operands
            elements = set(loads(values))
            if can_overlap([x for x in accesses if not x.is_write and x.element in elements], writes, loop):
                return False
            if loop.dependence is Dependence.REDUCTION and not merges:
                return False
        return True

    def note(self, buffer: Buffer, new: _Range) -> None:
        low, high = self.written.get(buffer, new)
        self.written[buffer] = min(low, new[0]), max(high, new[1])

    def is_written(self, buffer: Buffer, read: _Range, reaches_both_ends: bool) -> bool:
        low, high = self.written.get(buffer, (read[1] + 1, read[0] - 1))
        return low <= read[0] and read[1] <= high if reaches_both_ends else low <= read[1] and read[0] <= high


def _over_slices(call: Invoke, loops: tuple[For, ...]) -> list[For]:
    """Loops that stand for what the routine does with its slices."""
    if any(loop.binding is Binding.LANES or isinstance(loop, Launch) for loop in loops):
        raise _fault(call, "calls a C function from the lanes of a vector, or on a GPU")
    for start, along, array in zip(call.starts, call.elements, call.routine.arrays, strict=True):
        if along.extent != array.size or not start.axes.isdisjoint(call.elements):
            raise _fault(call, "passes a slice that is not the contiguous array which its routine takes")
    return [For(along, ()) for along in call.elements if along.op == "axis"]


def _only_moves(stmt: Stmt, element: Expr, loops: tuple[For, ...]) -> bool:
    """Whole arrays are copied, and rows put in tiles, even while they are still being filled."""
    if not isinstance(stmt, Store) or stmt.value is not element:
        return False
    (source,), (target,) = element.args, stmt.target.args
    # A temporary target may have shrunk to one slice of the loops around it.
    slices = [(slice_stride(source, axis) or 0, axis.extent) for axis in source.axes - target.axes]
    for stride, extent in sorted(slices, reverse=True):
        source = within_slice(source, stride, extent) if stride else source
    return source is target or any(x.binding is Binding.TRANSPOSE for x in loops[-1:])


def _is_plain(loop: For) -> bool:
    return loop.binding is Binding.NONE and not loop.span


def _is_affine(index: Expr) -> bool:
    return all(atom.op in ("axis", "const") for atom in (index.args if index.op == "linear" else [index]))


def _range(index: Expr, values: Mapping[Expr, int]) -> _Range:
    """The bounds of an index, where some axes have these `values`."""
    if index.op == "convert" or index.axes.isdisjoint(values):
        return index.low, index.high
    if index.op == "axis":
        return values[index], values[index]
    ranges = [_range(arg, values) for arg in index.args]
    if index.op == "linear":
        ends = [sorted([w * low, w * high]) for w, (low, high) in zip(index.weights, ranges, strict=True)]
        return index.constant + sum(end[0] for end in ends), index.constant + sum(end[1] for end in ends)
    ((low, high),) = ranges
    if index.op == "clamp":
        return min(max(low, index.low), index.high), max(min(high, index.high), index.low)
    if index.op == "floordiv":
        return low // index.divisor, high // index.divisor
    wraps = low // index.divisor != high // index.divisor
    return (index.low, index.high) if wraps else (low % index.divisor, high % index.divisor)
