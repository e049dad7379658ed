"""Lanes loops as explicit SIMD: each value that varies is a few vectors, and varying control is a mask."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from cinnjax.codegen.scalar import llvm_type
from cinnjax.codegen.shuffles import Mask, Vectors, mask_text, numbers
from cinnjax.codegen.statements import UNLIKELY, Module, Statements, stored_type
from cinnjax.codegen.values import Value
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import I32, I64, DType
from cinnjax.ir.expr import Expr, Function
from cinnjax.ir.loops import Check, For, If, Kind, While
from cinnjax.ir.uniformity import Uniformity


@dataclass(frozen=True, slots=True, eq=False)
class _Active:
    """The lanes that run, vector by vector. If they are simply the first `count`, that is known too."""

    masks: Sequence[Mask]
    level: int
    count: Value | None = None


class Masked(Statements):
    """A buffer that varies holds `pitch` lanes of one element, then of the next.

    `actives` has an entry for each scope that narrows the lanes, and `born` the one where a buffer was made.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.lanes: Uniformity | None = None
        self.width = self.pitch = 1
        self.actives: list[_Active] = []
        self.born: dict[Buffer, _Active] = {}
        self._addresses: dict[Expr, tuple[int, tuple[Expr, ...]]] = {}

    def varies(self, buffer: Buffer) -> bool:
        return self.lanes is not None and buffer in self.lanes.varying

    def allocate(self, buffer: Buffer) -> None:
        if self.lanes:
            self.born[buffer] = self.actives[-1]
        self.reserve(buffer, buffer.bytes * (self.pitch if self.varies(buffer) else 1))

    def reserve(self, buffer: Buffer, size: int) -> None:
        self.pointers[buffer] = self.slot(f"[{size} x i8]", min(64, 1 << (size - 1).bit_length()))

    def vectors(self, dtype: DType, level: int = -1) -> Vectors:
        get, do = functools.partial(self.get, level=level), functools.partial(self.do, level=level)
        return Vectors(get, do, stored_type(dtype), self.width)

    @contextlib.contextmanager
    def only(
        self, masks: Sequence[Mask], count: Value | None, writes: Collection[Buffer], is_floor: bool = False
    ) -> Iterator[list[str]]:
        """A scope in which only these lanes run."""
        with self.scope(writes, is_floor, len(masks)) as lines:
            self.actives.append(_Active(masks, self.level, count))
            yield lines
            self.actives.pop()

    def masks(self, level: int) -> Sequence[Mask]:
        return next(active.masks for active in reversed(self.actives) if active.level <= level)

    def existing(self, level: int) -> Sequence[Mask]:
        """The lanes that have an iteration at all, whether or not a branch or loop has left them idle."""
        masks = next(a.masks for a in reversed(self.actives) if a.level <= level and a.count)
        return masks[: len(self.masks(level))]

    def first(self, count: int) -> list[Mask]:
        return [min(self.width, count - start) for start in range(0, count, self.width)]

    def narrowed(self, condition: Value, level: int = -1) -> list[str]:
        """The active lanes in which the condition holds."""
        masks = self.masks(level % len(self.scopes))
        texts = self.spread(condition, self.width, len(masks))
        return [
            text if mask == self.width else self._combined("and", [text, mask], level)
            for text, mask in zip(texts, masks, strict=False)
        ]

    def any(self, masks: Sequence[Mask], level: int = -1) -> str:
        return self.pure(f"icmp ne {self._bits(self._combined('or', masks, level), level)}, 0", level)

    def all(self, masks: Sequence[Mask]) -> str:
        return self.pure(f"icmp eq {self._bits(self._combined('and', masks, -1), -1)}, -1")

    def _combined(self, op: str, masks: Sequence[Mask], level: int) -> str:
        texts = [mask_text(mask, self.width) for mask in masks]
        return functools.reduce(lambda a, b: self.pure(f"{op} <{self.width} x i1> {a}, {b}", level), texts)

    def _bits(self, mask: str, level: int) -> str:
        """The mask as an integer operand, with its type."""
        return f"i{self.width} " + self.pure(f"bitcast <{self.width} x i1> {mask} to i{self.width}", level)

    def loop(self, loop: For) -> None:
        if loop.kind is not Kind.LANES:
            return super().loop(loop)
        count, self.width = loop.axis.extent, loop.width
        self.lanes, self.pitch = Uniformity(loop.axis, loop.body), loop.vectors * loop.width
        self._addresses.clear()
        with self.only(self.first(count), self.constant(count, I64), loop.writes) as lines:
            numbered = [numbers(range(start, start + self.width)) for start in range(0, count, self.width)]
            self.bind(loop.axis, Value(I32, numbered, self.level, self.width))
            self.run(loop.body)
        self.add(*lines)
        self.lanes = None

    def branch(self, stmt: If) -> None:
        condition = stmt.condition
        if not self.lanes or not self.lanes.varies(condition):
            return super().branch(stmt)
        if self._is_tail(stmt):
            return self._tail(stmt)
        tests = (stmt.then, condition), (stmt.otherwise, ~condition)
        arms = [(body, self.narrowed(self.value(test))) for body, test in tests if body]
        for body, chosen in arms:
            with self.only(chosen, None, stmt.writes, is_floor=True) as lines:
                self.run(body)
            self.place_branch(self.any(chosen), lines)

    def _is_tail(self, stmt: If) -> bool:
        """Whether the branch keeps the first few of the first few lanes, and at least one."""
        assert self.lanes
        if stmt.condition.op != "lt" or stmt.otherwise or not self.actives[-1].count:
            return False
        lane, limit = stmt.condition.args
        return lane is self.lanes.lane and limit.low >= 1 and not self.lanes.varies(limit)

    def _tail(self, stmt: If) -> None:
        """It always runs, so it needs no jump. With a fixed count, it needs no masked instructions either."""
        limit, outer = stmt.condition.args[1], self.actives[-1].count
        assert outer
        masks: Sequence[Mask]
        if limit.op == "const" and outer.constant is not None:
            least = min(limit.attr, outer.constant.attr)
            count, masks = self.constant(least, I64), self.first(least)
        else:
            count = self.operate("min", I64, self.value(limit), outer)
            masks = self.narrowed(self.value(stmt.condition))
        with self.only(masks, count, stmt.writes) as lines:
            self.run(stmt.then)
        self.add(*lines)

    def _check(self, loop: While) -> int | None:
        """Where the loop's check is, if lanes may leave at different times."""
        at = next(n for n, stmt in enumerate(loop.body) if isinstance(stmt, Check))
        return at if self.lanes and self.lanes.varies(loop.body[at].operands[0]) else None

    def trip(self, loop: While) -> None:
        """Lanes that have left stay idle, and the loop ends with the last of them."""
        if (at := self._check(loop)) is None:
            return super().trip(loop)
        kind, slots = f"<{self.width} x i1>", []
        for mask in self.actives[-1].masks:
            slots.append(self.slot(kind))
            self.do(f"store {kind} {mask_text(mask, self.width)}, ptr {slots[-1]}", self.level - 1)
        with self.only([self.get(f"load {kind}, ptr {slot}") for slot in slots], None, loop.writes) as head:
            self.run(loop.body[:at])
            staying = self.narrowed(self.value(loop.body[at].operands[0]))
            for slot, mask in zip(slots, staying, strict=True):
                self.do(f"store {kind} {mask}, ptr {slot}")
            self.leave_unless(self.any(staying))
            with self.only(staying, None, loop.writes) as rest:
                self.run(loop.body[at + 1 :])
        self.add(*head, *rest)

    def cold(self, function: Function, condition: Value, usual: Value, args: Sequence[Value]) -> Value:
        if all(x.lanes == 1 for x in (condition, usual, *args)):
            return super().cold(function, condition, usual, args)
        level, kind = self.placed([condition, usual, *args], self.width), llvm_type(usual.dtype, self.width)
        masks, callee = self.narrowed(condition, level), self.module.cold(function, self.width)
        usuals, *operands = (self.spread(x, self.width, len(masks)) for x in (usual, *args))
        slots, rare, done = [self.slot(kind) for _ in usuals], self.label(), self.label()
        needed, lines = self.any(masks, level), self.scopes[level].lines
        lines += [f"store {kind} {text}, ptr {slot}" for slot, text in zip(slots, usuals, strict=True)]
        lines += [f"br i1 {needed}, label %{rare}, label %{done}, {UNLIKELY}", f"{rare}:"]
        for slot, mask, text, *row in zip(slots, masks, usuals, *operands, strict=False):
            typed = ", ".join(f"{llvm_type(x.dtype, self.width)} {a}" for x, a in zip(args, row, strict=True))
            result = self.get(f"call {kind} {callee}({typed})", level)
            chosen = self.get(f"select <{self.width} x i1> {mask}, {kind} {result}, {kind} {text}", level)
            self.do(f"store {kind} {chosen}, ptr {slot}", level)
        lines += [f"br label %{done}", f"{done}:"]
        texts = [self.get(f"load {kind}, ptr {slot}", level) for slot in slots]
        return Value(usual.dtype, texts, level, self.width)
