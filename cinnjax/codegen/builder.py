"""LLVM text. Each instruction is written once, in the outermost loop that its operands do not change in.

LLVM's own passes for this would cost more time than all the rest of a compile.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from cinnjax.codegen import scalar
from cinnjax.codegen.scalar import literal, llvm_type
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import BOOL, U8, DType
from cinnjax.ir.expr import Expr, const

UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 2000}'


def stored_type(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype


@dataclass(slots=True)
class Module:
    """The definitions that a module's functions share. `table_space` is the address space of constants."""

    table_space: int = 0
    features: Collection[str] = ()
    definitions: list[str] = field(default_factory=list)
    names: dict[object, str] = field(default_factory=dict)

    def table(self, buffer: Buffer) -> str:
        assert buffer.data is not None
        space = f"addrspace({self.table_space})"
        if buffer not in self.names:
            name = self.names[buffer] = f"@table{len(self.names)}"
            escaped = "\\" + buffer.data.tobytes().hex("\\")
            kind = f"[{buffer.bytes} x i8]"
            self.definitions.append(f'{name} = private {space} constant {kind} c"{escaped}", align 64')
        name = self.names[buffer]
        return f"addrspacecast (ptr {space} {name} to ptr)" if self.table_space else name

    def declare(self, symbol: str, types: Sequence[str]) -> None:
        if symbol not in self.names:
            self.names[symbol] = f"@{symbol}"
            self.definitions.append(f"declare void @{symbol}({', '.join(types)})")

    def constant(self, data: bytes) -> str:
        """A pointer to these bytes."""
        if data not in self.names:
            name = self.names[data] = f"@constant{len(self.names)}"
            escaped = "\\" + data.hex("\\")
            self.definitions.append(f'{name} = private constant [{len(data)} x i8] c"{escaped}", align 16')
        return self.names[data]

    def text(self) -> str:
        return "\n\n".join(self.definitions) + "\n"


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


def constant(number: float, dtype: DType) -> Value:
    node = const(number, dtype)
    return Value(dtype, [literal(node)], 0, constant=node)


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


class Builder:
    """The text of one function. `known` has the values in scope, by their expressions' serials."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.scopes = [Scope((), 0, 0, 1)]
        self.entry: list[str] = []
        self.known: dict[int, Value] = {}
        self._numbers = itertools.count()

    @property
    def level(self) -> int:
        return len(self.scopes) - 1

    def define(self, signature: str, result: str = "void") -> None:
        lines = [*self.entry, *self.scopes[0].lines, f"ret {result}"]
        text = "\n".join(line if line.endswith(":") else f"  {line}" for line in lines)
        self.module.definitions.append(f"define {signature} nounwind {{\n{text}\n}}")

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def do(self, *lines: str, level: int = -1) -> None:
        self.scopes[level].lines += lines

    def get(self, instruction: str, level: int = -1) -> str:
        name = f"%v{next(self._numbers)}"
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
        name = f"%s{next(self._numbers)}"
        self.entry.append(f"{name} = alloca {kind}" + (f", align {align}" if align else ""))
        return name

    def branch(self, condition: str, then: Sequence[str], otherwise: Sequence[str] = ()) -> None:
        yes, no, done = self.label(), self.label(), self.label()
        self.do(f"br i1 {condition}, label %{yes}, label %{no}", f"{yes}:", *then, f"br label %{done}")
        self.do(f"{no}:", *otherwise, f"br label %{done}", f"{done}:")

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
            self.known.pop(serial, None)

    def bind(self, expr: Expr, value: Value) -> None:
        self.known[expr.serial] = value
        self.scopes[value.level].known.append(expr.serial)

    def opaque(self, value: Value, dtype: DType) -> Expr:
        """A new leaf that stands for a value."""
        leaf = Expr("value", dtype, (), None, 0, 0)
        self.bind(leaf, value)
        return leaf

    def placed(self, args: Sequence[Value], lanes: int = 1) -> int:
        """The level at which an operation on `args` belongs."""
        scope = self.scopes[-1]
        return max(scope.vector_floor if lanes > 1 else scope.floor, *[arg.level for arg in args])

    def load_level(self, buffer: Buffer, parts: Sequence[Value], lanes: int = 1) -> int:
        """A load is always in bounds, so it may move out of the scopes that do not write its buffer."""
        level = self.placed(parts, lanes)
        return next((n for n in range(self.level, level, -1) if buffer in self.scopes[n].writes), level)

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
        if x.dtype is dtype:
            return x
        if x.constant is not None and x.dtype.is_integer and dtype.is_integer:
            return constant(x.constant.literal, dtype)
        return self.operate("convert", dtype, x)
