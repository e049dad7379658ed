"""Folds in which the lanes of a loop meet. With them, the emitter of vector code is complete."""

from __future__ import annotations

from cinnjax.codegen.accesses import Accesses
from cinnjax.codegen.shuffles import mask_text, numbers
from cinnjax.codegen.statements import Statements
from cinnjax.codegen.values import Value
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import BOOL, INDEX
from cinnjax.ir.expr import Expr, Function, apply, axis, convert
from cinnjax.ir.loops import Alloc, Body, Fold, For, If, Store


class VectorStatements(Accesses):
    def fold(self, fold: Fold) -> None:
        total = fold.accumulators[0]
        if not self.lanes or total.attr in self.lanes.private:
            super().fold(fold)
        elif self.is_scalar(total) and fold.combiner.merge:
            self.fold_across(fold, fold.combiner.merge)
        elif self.is_scalar(total) or self.is_scattered(total):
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
            pairs = zip(items, identity, strict=True)
            items = [self.operate("select", x.dtype, self._is_active(), x, unit) for x, unit in pairs]
        sets = [list(parts) for parts in zip(*map(self._each_vector, items), strict=True)]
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

    def _is_active(self) -> Value:
        texts = [mask_text(mask, self.width) for mask in self.actives[-1].masks]
        return Value(BOOL, texts, self.level, self.width)

    def _each_vector(self, x: Value) -> list[Value]:
        texts = self.spread(x, self.width, len(self.actives[-1].masks))
        return [Value(x.dtype, [text], self.level, self.width) for text in texts]

    def _half(self, x: Value, start: int, width: int) -> Value:
        if width == 1:
            return Value(x.dtype, [self.get(f"extractelement {x.type} {x.text}, i64 {start}")], self.level)
        picks = f"<{width} x i32> {numbers(range(start, start + width))}"
        half = self.get(f"shufflevector {x.type} {x.text}, {x.type} poison, {picks}")
        return Value(x.dtype, [half], self.level, width)

    def fold_one_by_one(self, fold: Fold) -> None:
        """Lanes may hit the same element, so their items are set down and then folded by a scalar loop."""
        masks, (total,) = self.actives[-1].masks, fold.accumulators
        lane = axis(len(masks) * self.width, "lane")
        place = self._set_down(self.value(total.args[0]))[lane]
        values = tuple(self._set_down(self.value(x))[lane] for x in fold.values)
        is_active = self._set_down(self._is_active())[lane]
        step = Fold((total.attr[convert(place, INDEX)],), values, fold.combiner)

        lanes, self.lanes = self.lanes, None
        is_full = self.opaque(Value(BOOL, [self.all(masks)], self.level), BOOL)
        looks_varied = apply("ne", place.attr[0], place.attr[min(lane.high, 2)])
        with self.scope((), is_floor=True) as lines:
            self.run([If(is_full & looks_varied, (For(lane, (step,)),), _in_runs(step, place, is_active))])
        self.add(*lines)
        self.lanes = lanes

    def _set_down(self, x: Value) -> Buffer:
        """A new buffer with each lane's value."""
        count, v = len(self.actives[-1].masks), self.vectors(x.dtype)
        buffer = Buffer(x.dtype, count * self.width)
        self.reserve(buffer, buffer.bytes)
        for n, text in enumerate(self.spread(self.cast(x, v.dtype), self.width, count)):
            v.store(v.step(self.pointer(buffer), n * self.width), text, self.width)
        return buffer


def _in_runs(step: Fold, place: Expr, is_active: Expr) -> Body:
    """`step` for each active lane. An element stays in a register while lanes repeat its `place`.

    Sorted segments do, and each item would otherwise wait for the store of the one before it.
    """
    (total,), (lane,) = step.accumulators, place.args
    current, held = Buffer(place.dtype, 1)[0], Buffer(total.dtype, 1)[0]
    element = total.attr[convert(current, INDEX)]
    move = Store(element, held), Store(current, place), Store(held, element)
    each = If(apply("ne", place, current), move), Fold((held,), step.values, step.combiner)
    start = Alloc(current.attr), Alloc(held.attr), Store(current, place.attr[0]), Store(held, element)
    return (*start, For(lane, (If(is_active, each),)), Store(element, held))
