"""Folds in which the lanes of a loop meet. With them, the emitter of vector code is complete."""

from __future__ import annotations

from cinnjax.codegen.accesses import Accesses
from cinnjax.codegen.shuffles import mask_text, numbers
from cinnjax.codegen.statements import Statements
from cinnjax.codegen.values import Value
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import BOOL, INDEX
from cinnjax.ir.expr import Expr, Function, apply, axis, convert
from cinnjax.ir.loops import Alloc, Fold, For, If, Store


class VectorStatements(Accesses):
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
        """Lanes may hit the same element, so their items are set down and then folded by a scalar loop.

        The element stays in a register while items repeat it, as those of sorted segments do.
        """
        active, (total,) = self.actives[-1], fold.accumulators
        lane = axis(len(active.masks) * self.width, "lane")

        def set_down(x: Value) -> Expr:
            buffer, v = Buffer(x.dtype, lane.extent), self.vectors(x.dtype)
            self.reserve(buffer, buffer.bytes)
            for n, text in enumerate(self.spread(self.cast(x, v.dtype), self.width, len(active.masks))):
                v.store(v.step(self.pointer(buffer), n * self.width), text, self.width)
            return buffer[lane]

        places, values = (
            set_down(self.value(total.args[0])),
            tuple(set_down(self.value(x)) for x in fold.values),
        )
        wanted = set_down(
            Value(BOOL, [mask_text(mask, self.width) for mask in active.masks], self.level, self.width)
        )
        place, held = Buffer(places.dtype, 1)[0], Buffer(total.dtype, 1)[0]
        element = total.attr[convert(place, INDEX)]
        move = Store(element, held), Store(place, places), Store(held, element)
        step = If(apply("ne", places, place), move), Fold((held,), values, fold.combiner)
        plain = Fold((total.attr[convert(places, INDEX)],), values, fold.combiner)
        start = Alloc(place.attr), Alloc(held.attr), Store(place, places.attr[0]), Store(held, element)
        lanes, self.lanes = self.lanes, None
        is_full = Expr("value", BOOL, (), None, 0, 0)
        self.bind(is_full, Value(BOOL, [self.all(active.masks)], self.level))
        varied = apply("ne", places.attr[0], places.attr[min(lane.high, 2)])
        with self.scope((), is_floor=True) as lines:
            careful = (*start, For(lane, (If(wanted, step),)), Store(element, held))
            self.run([If(is_full & varied, (For(lane, (plain,)),), careful)])
        self.scopes[-1].lines += lines
        self.lanes = lanes
