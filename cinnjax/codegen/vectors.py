"""Lanes loops as explicit SIMD: each value that varies is a few vectors, and varying control is a mask."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from cinnjax.codegen import helpers
from cinnjax.codegen.scalar import llvm_type
from cinnjax.codegen.shuffles import Mask, Vectors, mask_text, numbers
from cinnjax.codegen.statements import UNLIKELY, Module, Statements, stored_type
from cinnjax.codegen.values import Value
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import BOOL, I32, I64, INDEX, DType
from cinnjax.ir.expr import Expr, Function, axis, convert
from cinnjax.ir.loops import Check, Fold, For, If, Kind, Store, While
from cinnjax.ir.uniformity import Address, Uniformity

# A strided access to so few lanes, or within so many vectors, needs no gather or scatter.
_FEW_LANES = _FEW_VECTORS = 4


@dataclass(frozen=True, slots=True, eq=False)
class _Active:
    """The lanes that run, vector by vector. If they are simply the first `count`, that is known too."""

    masks: Sequence[Mask]
    level: int
    count: Value | None = None


class VectorStatements(Statements):
    """A buffer that varies holds `pitch` lanes of one element, then of the next."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.lanes: Uniformity | None = None
        self.width = self.pitch = 1
        self.actives: list[_Active] = []
        self.born: dict[Buffer, _Active] = {}
        self._addresses: dict[Expr, tuple[Address, tuple[Expr, ...]]] = {}

    def varies(self, buffer: Buffer) -> bool:
        return self.lanes is not None and buffer in self.lanes.varying

    def allocate(self, buffer: Buffer) -> None:
        if self.lanes:
            self.born[buffer] = self.actives[-1]
        self.reserve(buffer, buffer.bytes * (self.pitch if self.varies(buffer) else 1))

    def reserve(self, buffer: Buffer, size: int) -> None:
        self.pointers[buffer] = self.slot(f"[{size} x i8]", min(64, 1 << (size - 1).bit_length()))

    def vectors(self, dtype: DType, level: int = -1) -> Vectors:
        return Vectors(lambda text: self.get(text, level), self.do, stored_type(dtype), self.width)

    # Masks

    @contextlib.contextmanager
    def only(
        self, masks: Sequence[Mask], count: Value | None, writes: Collection[Buffer], is_floor: bool = False
    ) -> Iterator[list[str]]:
        with self.scope(writes, is_floor, len(masks)) as lines:
            self.actives.append(_Active(masks, self.level, count))
            yield lines
            self.actives.pop()

    def masks(self, level: int) -> Sequence[Mask]:
        return next(active.masks for active in reversed(self.actives) if active.level <= level)

    def first(self, count: int) -> list[Mask]:
        return [min(self.width, count - start) for start in range(0, count, self.width)]

    def narrowed(self, condition: Value, level: int = -1) -> list[str]:
        masks, kind = self.masks(level % len(self.scopes)), f"<{self.width} x i1>"
        texts = self.spread(condition, self.width, len(masks))
        return [
            text
            if mask == self.width
            else self.pure(f"and {kind} {text}, {mask_text(mask, self.width)}", level)
            for text, mask in zip(texts, masks, strict=False)
        ]

    def any(self, masks: Sequence[str], level: int = -1) -> str:
        kind = f"<{self.width} x i1>"
        union = functools.reduce(lambda a, b: self.pure(f"or {kind} {a}, {b}", level), masks)
        return self.pure(
            f"icmp ne i{self.width} {self.pure(f'bitcast {kind} {union} to i{self.width}', level)}, 0", level
        )

    # Control

    def loop(self, loop: For) -> None:
        if loop.kind is Kind.TRANSPOSE:
            return self.transpose(loop)
        if loop.kind is not Kind.LANES:
            return super().loop(loop)
        count, self.width = loop.axis.extent, loop.width
        self.lanes, self.pitch = Uniformity(loop.axis, loop.body), math.ceil(count / loop.width) * loop.width
        self._addresses.clear()
        with self.only(self.first(count), self.constant(count, I64), loop.writes) as lines:
            numbered = [numbers(range(start, start + self.width)) for start in range(0, count, self.width)]
            self.bind(loop.axis, Value(I32, numbered, self.level, self.width))
            self.run(loop.body)
        self.scopes[-1].lines += lines
        self.lanes = None

    def branch(self, stmt: If) -> None:
        condition = stmt.condition
        if not self.lanes or not self.lanes.varies(condition):
            return super().branch(stmt)
        outer = self.actives[-1].count
        if condition.op == "lt" and condition.args[0] is self.lanes.lane and outer and not stmt.otherwise:
            limit = condition.args[1]
            if limit.low >= 1 and not self.lanes.varies(limit):  # a tail: the first lane is active
                masks: Sequence[Mask]
                if limit.op == "const" and outer.constant is not None:
                    count = self.constant(least := min(limit.attr, outer.constant.attr), I64)
                    masks = self.first(least)
                else:
                    count, masks = (
                        self.operate("min", I64, self.value(limit), outer),
                        self.narrowed(self.value(condition)),
                    )
                with self.only(masks, count, stmt.writes) as lines:
                    self.run(stmt.then)
                self.scopes[-1].lines += lines
                return
        arms = [
            (body, self.narrowed(self.value(test)))
            for body, test in ((stmt.then, condition), (stmt.otherwise, ~condition))
            if body
        ]
        for body, chosen in arms:
            with self.only(chosen, None, stmt.writes, is_floor=True) as lines:
                self.run(body)
            self.place_branch(self.any(chosen), lines)

    def _check(self, loop: While) -> int | None:
        """Where the loop's check is, if lanes may leave at different times."""
        at = next(n for n, stmt in enumerate(loop.body) if isinstance(stmt, Check))
        return at if self.lanes and self.lanes.varies(loop.body[at].operands[0]) else None

    def trip(self, loop: While) -> None:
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
        self.scopes[-1].lines += head + rest

    def cold(self, function: Function, condition: Value, usual: Value, args: Sequence[Value]) -> Value:
        if all(x.lanes == 1 for x in (condition, usual, *args)):
            return super().cold(function, condition, usual, args)
        level, kind = self.placed([condition, usual, *args], self.width), llvm_type(usual.dtype, self.width)
        masks, callee = self.narrowed(condition, level), helpers.cold_lanes(self.module, function, self.width)
        rows = list(
            zip(masks, *[self.spread(x, self.width, len(masks)) for x in (usual, *args)], strict=False)
        )
        kinds = [f"<{self.width} x i1>", *[llvm_type(x.dtype, self.width) for x in (usual, *args)]]
        slots, rare, done, needed = (
            [self.slot(kind) for _ in rows],
            self.label(),
            self.label(),
            self.any(masks, level),
        )
        lines = self.scopes[level].lines
        lines += [f"store {kind} {row[1]}, ptr {slot}" for slot, row in zip(slots, rows, strict=True)]
        lines += [f"br i1 {needed}, label %{rare}, label %{done}, {UNLIKELY}", f"{rare}:"]
        for slot, row in zip(slots, rows, strict=True):
            operands = ", ".join(map(" ".join, zip(kinds, row, strict=True)))
            self.do(f"store {kind} {self.get(f'call {kind} {callee}({operands})', level)}, ptr {slot}", level)
        lines += [f"br label %{done}", f"{done}:"]
        return Value(
            usual.dtype, [self.get(f"load {kind}, ptr {slot}", level) for slot in slots], level, self.width
        )

    # Memory

    def address(self, load: Expr) -> tuple[Address, tuple[Expr, ...]]:
        """Where each lane's element is, and the values that this takes: the base, and a vector if it is scattered."""
        assert self.lanes
        if load not in self._addresses:
            offset = load.args[0] * self.pitch + self.lanes.lane if self.varies(load.attr) else load.args[0]
            found = self.lanes.address(offset)
            rest = () if found.scattered is None else (offset - found.base,)
            self._addresses[load] = found, (found.base, *rest)
        return self._addresses[load]

    def address_parts(self, load: Expr) -> tuple[Expr, ...]:
        return self.address(load)[1] if self.lanes else load.args

    def is_scalar(self, load: Expr) -> bool:
        return not self.lanes or (len(self.address(load)[1]) == 1 and not self.address(load)[0].stride)

    def pointer_vector(self, load: Expr, base: str, parts: Sequence[Value], n: int, level: int) -> str:
        stride, kind = self.address(load)[0].stride, llvm_type(stored_type(load.dtype))
        if len(parts) > 1:
            index = f"{parts[1].type} {parts[1].texts[n]}"
        else:
            bits = "i32" if abs(stride) * self.pitch < 1 << 31 else "i64"
            index = f"<{self.width} x {bits}> {numbers((stride * (n * self.width + k) for k in range(self.width)), bits)}"
        return self.pure(f"getelementptr {kind}, ptr {base}, {index}", level)

    def load(self, load: Expr, parts: Sequence[Value]) -> Value:
        if self.is_scalar(load):
            return super().load(load, parts)
        level = self.load_level(load.attr, parts, self.width)
        v, base = self.vectors(load.dtype, level), self.element(load.attr, parts[0], level)
        stride, texts = self.address(load)[0].stride if len(parts) == 1 else 0, []
        for n, mask in enumerate(self.masks(level)):
            start = v.step(base, n * self.width * stride)
            if stride == 1:
                texts.append(v.load(start, self.width if self.varies(load.attr) else mask))
            elif (
                stride
                and isinstance(mask, int)
                and abs(stride) < self.width
                and (mask - 1) * abs(stride) < _FEW_VECTORS * self.width
            ):
                texts.append(v.load_strided(start, stride, mask))
            elif stride and isinstance(mask, int) and mask <= _FEW_LANES:
                texts.append(v.load_each(start, stride, mask))
            else:
                texts.append(v.gather(self.pointer_vector(load, base, parts, n, level), mask))
        return self.cast(Value(v.dtype, texts, level, self.width), load.dtype)

    def store(self, target: Expr, value: Value) -> None:
        if not self.lanes or (self.is_scalar(target) and self._is_once(target, value)):
            return super().store(target, value)
        parts = [self.value(part) for part in self.address_parts(target)]
        v, base = self.vectors(target.dtype), self.element(target.attr, parts[0], self.level)
        stride, masks = self.address(target)[0].stride if len(parts) == 1 else 0, self.actives[-1].masks
        texts = self.spread(self.cast(value, v.dtype), self.width, len(masks))
        for n, (mask, text) in enumerate(zip(masks, texts, strict=True)):
            start = v.step(base, n * self.width * stride)
            if stride == 1 and self.varies(target.attr):
                if mask != self.width and self.born[target.attr] is not self.actives[-1]:
                    old = v.load(start, self.width)
                    text = self.get(
                        f"select <{self.width} x i1> {mask_text(mask, self.width)}, {v.type()} {text}, {v.type()} {old}"
                    )
                v.store(start, text, self.width)
            elif stride == 1:
                v.store(start, text, mask)
            elif stride == -1 and isinstance(mask, int):
                backward = v.shuffle(text, "poison", [(mask - 1 - k) % self.width for k in range(self.width)])
                v.store(v.step(start, 1 - mask), backward, mask)
            elif stride and isinstance(mask, int) and mask <= _FEW_LANES:
                v.store_each(start, stride, text, mask)
            else:
                v.scatter(self.pointer_vector(target, base, parts, n, self.level), text, mask)

    def _is_once(self, target: Expr, value: Value) -> bool:
        """Whether one scalar store does what all the active lanes would."""
        assert self.lanes
        return target.attr in self.lanes.private or (value.lanes == 1 and self.actives[-1].count is not None)

    def keeps(self, target: Expr, value: Value) -> bool:
        if not self.lanes or self.varies(target.attr):
            return value.lanes > 1 or not self.varies(target.attr)
        if self.is_scalar(target):
            return self._is_once(target, value)
        return len(self.address_parts(target)) == 1 and value.lanes > 1

    def transpose(self, loop: For) -> None:
        (copy,) = loop.body
        assert isinstance(copy, Store) and self.lanes
        inward, active = copy.target.attr in self.lanes.private, self.actives[-1]
        tile, rows = (copy.target, copy.value) if inward else (copy.value, copy.target)
        if active.count is None or not self.varies(tile.attr):
            return super().loop(loop)
        address, length = self.lanes.address(rows.args[0] - loop.axis), loop.axis.extent
        v, base = self.vectors(tile.dtype), self.element(rows.attr, self.value(address.base), self.level)
        for n, mask in enumerate(active.masks):
            start, cells = (
                v.step(base, n * self.width * address.stride),
                v.step(self.pointer(tile.attr), n * self.width),
            )
            if not inward and isinstance(mask, int) and address.stride == length <= _FEW_VECTORS:
                fields = [v.load(v.step(cells, k * self.pitch), self.width) for k in range(length)]
                for k, count in enumerate(self.first(mask * length)):
                    v.store(v.step(start, k * self.width), v.interleave(fields, k), count)
                continue
            count = self.get(f"sub i64 {active.count.text}, {n * self.width}")
            callee = helpers.transposer(self.module, v.dtype, self.width, length, inward)
            operands = (
                f"ptr {start}, i64 {address.stride}, i64 {count}, ptr {cells}, i64 {self.pitch}, i64 {length}"
            )
            self.place_branch(self.get(f"icmp sgt i64 {count}, 0"), [f"call void {callee}({operands})"])
        self.forget(copy.target.attr)

    # Folds in which lanes meet

    def fold(self, fold: Fold) -> None:
        total = fold.accumulators[0]
        if not self.lanes or total.attr in self.lanes.private:
            super().fold(fold)
        elif self.is_scalar(total) and fold.combiner.merge:
            self.fold_across(fold, fold.combiner.merge)
        elif self.is_scalar(total) or len(self.address_parts(total)) > 1:
            self.fold_one_by_one(fold)
        else:
            super().fold(fold)

    def fold_across(self, fold: Fold, merge: Function) -> None:
        """Joins the vectors, then ever smaller halves of the one that is left."""
        identity, masks = [self.value(x) for x in fold.combiner.identity], self.actives[-1].masks
        items = [self.value(x) for x in fold.values]
        if fold.combiner.step is not merge:
            items = self.apply(fold.combiner.step, identity + items)
        if any(mask != self.width for mask in masks):
            active = Value(BOOL, [mask_text(mask, self.width) for mask in masks], self.level, self.width)
            items = [
                self.operate("select", x.dtype, active, x, unit)
                for x, unit in zip(items, identity, strict=True)
            ]
        columns = [self.spread(x, self.width, len(masks)) for x in items]
        sets = [
            [
                Value(x.dtype, [texts[n]], self.level, self.width)
                for x, texts in zip(items, columns, strict=True)
            ]
            for n in range(len(masks))
        ]
        while len(sets) > 1:
            sets.append(self.apply(merge, sets.pop(0) + sets.pop(0)))
        (items,), width = sets, self.width
        while width > 1:
            width //= 2
            items = self.apply(merge, [self._half(x, start, width) for start in (0, width) for x in items])
        totals = self.apply(merge, [*map(self.value, fold.accumulators), *items])
        for target, total in zip(fold.accumulators, totals, strict=True):
            Statements.store(self, target, total)
            self.forget(target.attr)

    def _half(self, x: Value, start: int, width: int) -> Value:
        if width == 1:
            return Value(x.dtype, [self.get(f"extractelement {x.type} {x.text}, i64 {start}")], self.level)
        picks = f"<{width} x i32> {numbers(range(start, start + width))}"
        return Value(
            x.dtype,
            [self.get(f"shufflevector {x.type} {x.text}, {x.type} poison, {picks}")],
            self.level,
            width,
        )

    def fold_one_by_one(self, fold: Fold) -> None:
        """Lanes may hit the same element, so their items are set down and then folded by a scalar loop."""
        active, (total,) = self.actives[-1], fold.accumulators
        lane = axis(len(active.masks) * self.width, "lane")

        def set_down(x: Value) -> Expr:
            buffer, v = Buffer(x.dtype, lane.extent), self.vectors(x.dtype)
            self.reserve(buffer, buffer.bytes)
            for n, text in enumerate(self.spread(self.cast(x, v.dtype), self.width, len(active.masks))):
                v.store(v.step(self.pointer(buffer), n * self.width), text, self.width)
            return buffer[lane]

        offset = convert(set_down(self.value(total.args[0])), INDEX)
        one = Fold((total.attr[offset],), tuple(set_down(self.value(x)) for x in fold.values), fold.combiner)
        wanted = set_down(
            Value(BOOL, [mask_text(mask, self.width) for mask in active.masks], self.level, self.width)
        )
        lanes, self.lanes = self.lanes, None
        with self.scope((), is_floor=True) as lines:
            self.loop(
                For(lane, (one if all(mask == self.width for mask in active.masks) else If(wanted, (one,)),))
            )
        self.scopes[-1].lines += lines
        self.lanes = lanes
