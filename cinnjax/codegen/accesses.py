"""Loads and stores in a lanes loop, by how the lanes' elements lie: together, evenly spaced or anywhere."""

from __future__ import annotations

from collections.abc import Sequence

from cinnjax.codegen.masks import Masked
from cinnjax.codegen.scalar import llvm_type
from cinnjax.codegen.shuffles import Vectors, mask_text, numbers
from cinnjax.codegen.statements import stored_type
from cinnjax.codegen.transposes import transposer
from cinnjax.codegen.values import Value
from cinnjax.ir.costs import TABLE_VECTORS
from cinnjax.ir.dtypes import BOOL, SIGNED
from cinnjax.ir.expr import Expr
from cinnjax.ir.loops import For, Kind, Store
from cinnjax.ir.uniformity import Address

# Records of up to so many fields are shuffled in line, and loads of twice that stride.
_FEW_VECTORS = 4


class Accesses(Masked):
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
        """A load is in bounds in every lane that exists, so only a tail masks it, and no branch or loop does."""
        if self.is_scalar(load):
            return super().load(load, parts)
        level = self.load_level(load.attr, parts, self.width)
        existing = next(a.masks for a in reversed(self.actives) if a.level <= level and a.count)
        v, base = self.vectors(load.dtype, level), self.element(load.attr, parts[0], level)
        stride, texts = self.address(load)[0].stride if len(parts) == 1 else 0, []
        if len(parts) > 1 and self._is_small_table(load, parts[1]):
            return self._look_up(load, v, base, parts[1], level)
        for n, mask in enumerate(existing[: len(self.masks(level))]):
            start = v.step(base, n * self.width * stride)
            if stride == 1:
                texts.append(v.load(start, self.width if self.varies(load.attr) else mask))
            elif isinstance(mask, str) or (mask < self.width and not stride):
                texts.append(v.gather(self.pointer_vector(load, base, parts, n, level), mask))
            elif not stride:
                kind = llvm_type(parts[1].dtype)
                texts.append(v.gather_each(base, parts[1].texts[n], kind, self.slot(parts[1].type)))
            elif abs(stride) < self.width and (mask - 1) * abs(stride) < 2 * _FEW_VECTORS * self.width:
                texts.append(v.load_strided(start, stride, mask))
            else:
                texts.append(v.load_each(start, stride, mask))
        return self.cast(Value(v.dtype, texts, level, self.width), load.dtype)

    def _is_small_table(self, load: Expr, indices: Value) -> bool:
        base, within = self.address_parts(load)
        fits = within.low >= 0 and within.high < TABLE_VECTORS * self.width and base.low >= 0
        wide = self.width * load.dtype.bits >= 256 and load.dtype.bits >= 32
        return fits and wide and base.high + within.high < load.attr.size and not self.varies(load.attr)

    def _look_up(self, load: Expr, v: Vectors, base: str, indices: Value, level: int) -> Value:
        """A table of a few vectors is loaded whole, and its lanes are permuted."""
        natural = SIGNED[load.dtype.bits]
        lane = self.cast(
            self.operate("and", indices.dtype, indices, self.constant(self.width - 1, indices.dtype)), natural
        )
        result = None
        for n, count in enumerate(self.first(self.address_parts(load)[1].high + 1)):
            table = v.load(v.step(base, n * self.width), count)
            texts = [
                v.look_up(table, text, llvm_type(natural)) for text in lane.texts[: len(self.masks(level))]
            ]
            found = Value(v.dtype, texts, level, self.width)
            earlier = self.operate("lt", BOOL, indices, self.constant(n * self.width, indices.dtype))
            result = self.operate("select", v.dtype, earlier, result, found) if result else found
        assert result
        return result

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
            elif stride and isinstance(mask, int):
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

    def loop(self, loop: For) -> None:
        if loop.kind is not Kind.TRANSPOSE:
            return super().loop(loop)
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
            if not inward and mask == self.width and address.stride == length <= _FEW_VECTORS:
                fields = [v.load(v.step(cells, k * self.pitch), self.width) for k in range(length)]
                for k, vector in enumerate(v.records(fields)):
                    v.store(v.step(start, k * self.width), vector, self.width)
                continue
            count = self.get(f"sub i64 {active.count.text}, {n * self.width}")
            callee = transposer(self.module, v.dtype, self.width, address.stride, length, inward)
            operands = (
                f"ptr {start}, i64 {address.stride}, i64 {count}, ptr {cells}, i64 {self.pitch}, i64 {length}"
            )
            self.place_branch(self.get(f"icmp sgt i64 {count}, 0"), [f"call void {callee}({operands})"])
        self.forget(copy.target.attr)
