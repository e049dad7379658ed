"""Expressions to LLVM text. Each is computed once, in the outermost loop that it does not change in.

LLVM's own passes for this would cost more time than all the rest of a compile.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from cinnjax.codegen import elementary, scalar
from cinnjax.codegen.scalar import literal, llvm_type
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import BOOL, I32, I64, INDEX, UNSIGNED, DType
from cinnjax.ir.expr import Expr, Function, const
from cinnjax.ir.rewrite import call


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """One scalar, or a vector of `lanes` for each of the loop's parts, computed in the scope at `level`."""

    dtype: DType
    texts: Sequence[str]
    level: int
    lanes: int = 1
    constant: Expr | None = None

    @property
    def text(self) -> str:
        return self.texts[0]

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)


@dataclass(slots=True)
class Scope:
    """A body being written. Its text stays open, so code from further in can be put at its end.

    Nothing moves out past the scope at `floor`, and no vector past that at `vector_floor`. Of each vector
    value, only the first `parts` are needed here.
    """

    writes: Collection[Buffer]
    floor: int
    vector_floor: int
    parts: int
    lines: list[str] = field(default_factory=list)
    results: dict[str, str] = field(default_factory=dict)
    known: list[int] = field(default_factory=list)


class Values:
    """Writes one function. A subclass says how buffers are read and how cold functions are called.

    `_known` has the values at hand, by their expressions' serials. One is dropped when its scope ends, or
    when a buffer that it depends on is written: `_users` leads from buffers and values to what uses them.
    """

    def __init__(self) -> None:
        self.scopes = [Scope((), 0, 0, 1)]
        self.entry: list[str] = []
        self._numbers = itertools.count()
        self._known: dict[int, Value] = {}
        self._users: dict[int | Buffer, list[int]] = defaultdict(list)
        self._needs: dict[int, tuple[Expr, ...]] = {}

    @property
    def level(self) -> int:
        return len(self.scopes) - 1

    def name(self, stem: str = "%v") -> str:
        return f"{stem}{next(self._numbers)}"

    def do(self, instruction: str, level: int = -1) -> None:
        self.scopes[level].lines.append(instruction)

    def get(self, instruction: str, level: int = -1) -> str:
        name = self.name()
        self.scopes[level].lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str, level: int = -1) -> str:
        """`get`, but only once in a scope."""
        results = self.scopes[level].results
        if instruction not in results:
            results[instruction] = self.get(instruction, level)
        return results[instruction]

    def slot(self, kind: str, align: int = 0) -> str:
        """A variable on the stack. LLVM moves it to registers if it can, which spares us writing phis."""
        name = self.name("%s")
        self.entry.append(f"{name} = alloca {kind}" + (f", align {align}" if align else ""))
        return name

    @contextlib.contextmanager
    def scope(
        self, writes: Collection[Buffer], is_floor: bool = False, parts: int = 0
    ) -> Iterator[list[str]]:
        """Gives the lines of a new scope, for the caller to place. With `parts`, vectors stay inside it."""
        outer, level = self.scopes[-1], len(self.scopes)
        floor = level if is_floor else outer.floor
        vector_floor = level if parts or is_floor else outer.vector_floor
        self.scopes.append(Scope(writes, floor, vector_floor, parts or outer.parts))
        yield self.scopes[-1].lines
        for serial in self.scopes.pop().known:
            self._known.pop(serial, None)

    def bind(self, expr: Expr, value: Value) -> None:
        self._known[expr.serial] = value
        self.scopes[value.level].known.append(expr.serial)

    def remember(self, load: Expr, value: Value) -> None:
        """Notes what an element holds, until its buffer or one that its offset comes from is written."""
        self.bind(load, value)
        self._users[load.attr].append(load.serial)
        for part in self.needs(load):
            self._users[part.serial].append(load.serial)

    def forget(self, buffer: Buffer) -> None:
        stale = self._users.pop(buffer, [])
        while stale:
            serial = stale.pop()
            self._known.pop(serial, None)
            stale += self._users.pop(serial, ())

    def needs(self, node: Expr) -> tuple[Expr, ...]:
        """What must be computed first. For an elementary function, that is its whole expansion."""
        if node.op == "load":
            return self.address_parts(node)
        if node.serial not in self._needs:
            expansion = elementary.expand(node) if node.dtype.is_float and node.args else None
            self._needs[node.serial] = node.args if expansion is None else (expansion,)
        return self._needs[node.serial]

    def value(self, root: Expr) -> Value:
        known, stack = self._known, [root]
        while stack:
            node = stack[-1]
            if node.serial in known:
                stack.pop()
                continue
            needs = self.needs(node)
            if missing := [arg for arg in needs if arg.serial not in known]:
                stack += reversed(missing)
                continue
            stack.pop()
            args = [known[arg.serial] for arg in needs]
            if node.op == "load":
                self.remember(node, self.load(node, args))
                continue
            self.bind(node, self._compute(node, args) if needs is node.args else args[0])
            for arg in needs:
                self._users[arg.serial].append(node.serial)
        return known[root.serial]

    def opaque(self, value: Value, dtype: DType) -> Expr:
        """A new leaf that stands for a value."""
        leaf = Expr("value", dtype, (), None, 0, 0)
        self.bind(leaf, value)
        return leaf

    def apply(self, function: Function, args: Sequence[Value]) -> list[Value]:
        names = [self.opaque(arg, param.dtype) for arg, param in zip(args, function.params, strict=True)]
        return [self.value(result) for result in call(function, names)]

    def address_parts(self, load: Expr) -> tuple[Expr, ...]:
        return load.args

    def load(self, load: Expr, parts: Sequence[Value]) -> Value:
        raise NotImplementedError

    def cold(self, function: Function, condition: Value, usual: Value, args: Sequence[Value]) -> Value:
        raise NotImplementedError

    def constant(self, number: float, dtype: DType) -> Value:
        return self.value(const(number, dtype))

    def placed(self, args: Sequence[Value], lanes: int = 1) -> int:
        """The level at which an operation on `args` belongs."""
        scope = self.scopes[-1]
        return max(scope.vector_floor if lanes > 1 else scope.floor, *[arg.level for arg in args])

    def spread(self, x: Value, lanes: int, parts: int) -> Sequence[str]:
        """The texts of `x` as vectors."""
        if x.lanes == lanes:
            return x.texts[:parts]
        if x.constant is not None:
            return [literal(x.constant, lanes)] * parts
        kind, level = llvm_type(x.dtype, lanes), self.placed([x])
        first = self.pure(f"insertelement {kind} poison, {x.type} {x.text}, i64 0", level)
        everywhere = f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return [self.pure(everywhere, level)] * parts

    def operate(self, op: str, dtype: DType, *args: Value) -> Value:
        lanes = max([arg.lanes for arg in args])
        level, parts = self.placed(args, lanes), 1
        if lanes > 1:
            parts = min(self.scopes[level].parts, *[len(arg.texts) for arg in args if arg.lanes > 1])
        put = lambda instruction: self.pure(instruction, level)
        dtypes = [arg.dtype for arg in args]
        rows = zip(*[self.spread(arg, lanes, parts) for arg in args], strict=True)
        texts = [scalar.emit(put, op, dtype, list(zip(dtypes, row, strict=True)), lanes) for row in rows]
        return Value(dtype, texts, level, lanes)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.constant is not None and x.dtype.is_integer and dtype.is_integer:
            return self.constant(x.constant.attr, dtype)
        return x if x.dtype is dtype else self.operate("convert", dtype, x)

    def _compute(self, node: Expr, args: list[Value]) -> Value:
        if node.op == "const":
            typed = const(node.attr, I64) if node.dtype is INDEX else node
            return Value(typed.dtype, [literal(typed)], 0, constant=typed)
        if node.op == "rare":
            return self.cold(node.attr, args[0], args[1], args[2:])
        if node.dtype is INDEX:
            return self._index(node, args)
        if node.dtype is BOOL and node.op != "convert" and node.args[0].dtype is INDEX:
            args = [self.cast(arg, _index_type(node.args, args)) for arg in args]
        return self.operate(node.op, node.dtype, *args)

    def _index(self, node: Expr, args: list[Value]) -> Value:
        result = _index_type([node], args)
        if node.op == "convert":
            return self.cast(args[0], result)
        if node.op == "linear":
            return self.cast(self._sum(node, args, result), result)
        dtype = _index_type(node.args, args)
        x = self.cast(args[0], dtype)
        if node.op == "clamp":
            if node.args[0].low < node.low:
                x = self.operate("max", dtype, x, self.constant(node.low, dtype))
            if node.args[0].high > node.high:
                x = self.operate("min", dtype, x, self.constant(node.high, dtype))
            return self.cast(x, result)
        natural = UNSIGNED[dtype.bits]
        op = "div" if node.op == "floordiv" else "rem"
        x = self.operate(op, natural, self.cast(x, natural), self.constant(node.attr, natural))
        return self.cast(x, result)

    def _sum(self, node: Expr, args: list[Value], vector_type: DType) -> Value:
        """Scalars come first and outer terms before inner ones, so that the partial sums leave the loops."""
        weighted = list(zip(args, node.attr[0], strict=True))
        weighted.sort(key=lambda pair: (pair[0].lanes, pair[0].level))
        if node.attr[1]:
            weighted.insert(sum(x.lanes == 1 for x, _ in weighted), (self.constant(node.attr[1], I64), 1))
        total = None
        for x, weight in weighted:
            dtype = vector_type if x.lanes > 1 else I64
            term = self.cast(x, dtype)
            if weight != 1:
                term = self.operate("mul", dtype, term, self.constant(weight, dtype))
            total = term if total is None else self.operate("add", dtype, self.cast(total, dtype), term)
        assert total is not None
        return total


def _index_type(indices: Sequence[Expr], values: Sequence[Value]) -> DType:
    """Vectors of indices are narrow where their bounds allow."""
    low, high = I32.limits
    fits = all(low <= index.low and index.high <= high for index in indices)
    return I32 if fits and any(value.lanes > 1 for value in values) else I64
