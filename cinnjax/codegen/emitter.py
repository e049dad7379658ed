"""Expressions and statements as code for one item at a time: scalar code on a CPU, a thread on a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from cinnjax.codegen import elementary
from cinnjax.codegen.builder import UNLIKELY, Builder, Module, Value, constant, stored_type
from cinnjax.codegen.scalar import literal, llvm_type
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.cpu import Prefetch
from cinnjax.ir.dtypes import BOOL, I32, I64, INDEX, UNSIGNED, DType
from cinnjax.ir.expr import Expr, Function
from cinnjax.ir.loops import Alloc, Body, Check, Fold, For, If, Stmt, Store, While
from cinnjax.ir.rewrite import call

_READ_DATA_INTO_L2 = "i32 0, i32 2, i32 1"


class Emitter:
    """Writes one function into `code`. The CPU and the GPU each have one subclass, for what only they do.

    A value is known until its scope ends, or a buffer that it depends on is written: `_users` leads from
    buffers and values to what uses them.
    """

    def __init__(self, module: Module) -> None:
        self.code = Builder(module)
        self.pointers: dict[Buffer, str] = {}
        self._users: dict[int | Buffer, list[int]] = defaultdict(list)
        self._needs: dict[int, tuple[Expr, ...]] = {}
        self._exits: list[str] = []

    # Expressions

    def value(self, root: Expr) -> Value:
        known, stack = self.code.known, [root]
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
            self.code.bind(node, self.compute(node, args) if needs is node.args else args[0])
            for arg in needs:
                self._users[arg.serial].append(node.serial)
        return known[root.serial]

    def needs(self, node: Expr) -> tuple[Expr, ...]:
        """What must be computed first: a load's address, or the whole expansion of an elementary function."""
        if node.op == "load":
            return node.args
        if node.serial not in self._needs:
            expansion = elementary.expand(node) if node.dtype.is_float and node.args else None
            self._needs[node.serial] = node.args if expansion is None else (expansion,)
        return self._needs[node.serial]

    def compute(self, node: Expr, args: list[Value]) -> Value:
        if node.op == "const":
            is_index = node.dtype is INDEX
            return constant(node.literal, I64) if is_index else Value(node.dtype, [literal(node)], 0, 1, node)
        if node.op == "rare":
            return self.cold(node.function, args[0], args[1], args[2:])
        if node.dtype is INDEX:
            return _index(self.code, node, args)
        if node.dtype is BOOL and node.op != "convert" and node.args[0].dtype is INDEX:
            args = [self.code.cast(arg, _index_type(node.args, args)) for arg in args]
        return self.code.operate(node.op, node.dtype, *args)

    def apply(self, function: Function, args: Sequence[Value]) -> list[Value]:
        names = [self.code.opaque(arg, param.dtype) for arg, param in zip(args, function.params, strict=True)]
        return [self.value(result) for result in call(function, names)]

    def cold(self, function: Function, condition: Value, usual: Value, args: Sequence[Value]) -> Value:
        code, kind = self.code, usual.type
        level = code.placed([condition, usual, *args])
        slot, rare, done = code.slot(kind), code.label(), code.label()
        operands = ", ".join(f"{arg.type} {arg.text}" for arg in args)
        code.do(f"store {kind} {usual.text}, ptr {slot}", level=level)
        code.do(f"br i1 {condition.text}, label %{rare}, label %{done}, {UNLIKELY}", f"{rare}:", level=level)
        result = code.get(f"call {kind} {outlined(code.module, function)}({operands})", level)
        code.do(f"store {kind} {result}, ptr {slot}", f"br label %{done}", f"{done}:", level=level)
        return Value(usual.dtype, [code.get(f"load {kind}, ptr {slot}", level)], level)

    # Memory

    def allocate(self, buffer: Buffer) -> None:
        if buffer not in self.pointers:  # the copies of an unrolled body share their storage
            self.pointers[buffer] = self.code.slot(array_type(buffer))

    def pointer(self, buffer: Buffer) -> str:
        return self.pointers[buffer] if buffer.data is None else self.code.module.table(buffer)

    def element(self, buffer: Buffer, offset: Value, level: int) -> str:
        kind = llvm_type(stored_type(buffer.dtype))
        return self.code.pure(f"getelementptr {kind}, ptr {self.pointer(buffer)}, i64 {offset.text}", level)

    def load(self, load: Expr, parts: Sequence[Value]) -> Value:
        code, dtype = self.code, stored_type(load.dtype)
        level = code.load_level(load.buffer, parts)
        text = code.get(f"load {llvm_type(dtype)}, ptr {self.element(load.buffer, parts[0], level)}", level)
        return code.cast(Value(dtype, [text], level), load.dtype)

    def store(self, target: Expr, value: Value) -> bool:
        """Returns whether loading `target` straight afterwards would give `value`."""
        self.store_scalar(target, value)
        return True

    def store_scalar(self, target: Expr, value: Value) -> None:
        stored = self.code.cast(value, stored_type(value.dtype))
        place = self.element(target.buffer, self.value(target.args[0]), self.code.level)
        self.code.do(f"store {stored.type} {stored.text}, ptr {place}")

    def assign(self, targets: Sequence[Expr], values: Sequence[Value]) -> None:
        kept = [self.store(target, value) for target, value in zip(targets, values, strict=True)]
        for target, value, is_kept in zip(targets, values, kept, strict=True):
            self.forget(target.buffer)
            if is_kept:
                self.remember(target, replace(value, level=self.code.level))

    def remember(self, load: Expr, value: Value) -> None:
        """Notes what an element holds, until its buffer or one that its offset comes from is written."""
        self.code.bind(load, value)
        self._users[load.buffer].append(load.serial)
        for part in self.needs(load):
            self._users[part.serial].append(load.serial)

    def forget(self, *buffers: Buffer) -> None:
        stale = [serial for buffer in buffers for serial in self._users.pop(buffer, ())]
        while stale:
            serial = stale.pop()
            self.code.known.pop(serial, None)
            stale += self._users.pop(serial, ())

    # Statements

    def run(self, body: Iterable[Stmt]) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Alloc(buffer):
                self.forget(buffer)
                self.allocate(buffer)
            case Store(target, value):
                self.assign([target], [self.value(value)])
            case Fold(accumulators, _, combiner):
                self.assign(accumulators, self.apply(combiner.step, [self.value(x) for x in stmt.operands]))
            case If(condition):
                self.code.branch(self.value(condition).text, *[self.arm(b, stmt.writes) for b in stmt.bodies])
            case For():
                self.loop(stmt)
            case While():
                self.repeat(stmt, lambda loop: self.run(loop.body))
            case Check(condition):
                self.leave_unless(self.value(condition).text)
            case Prefetch(element, ahead):
                line = self.element(element.buffer, self.value(element.args[0] + ahead), self.code.level)
                self.code.do(f"call void @llvm.prefetch(ptr {line}, {_READ_DATA_INTO_L2})")

    def arm(self, body: Body, writes: Collection[Buffer]) -> list[str]:
        """The lines of a body that may not run, so that nothing moves out of it."""
        with self.code.scope(writes, is_floor=True) as lines:
            self.run(body)
        return lines

    def loop(self, loop: For) -> None:
        code, (start, stop) = self.code, [self.value(bound).text for bound in loop.bounds]
        counter, head, done = code.slot("i64"), code.label(), code.label()
        self.forget(*loop.writes)
        with code.scope(loop.writes) as lines:
            index = code.get(f"load i64, ptr {counter}")
            code.bind(loop.axis, Value(I64, [index], code.level))
            self.run(loop.body)
            following = code.get(f"add nuw nsw i64 {index}, 1")
            code.do(f"store i64 {following}, ptr {counter}")
            code.do(f"br i1 {code.get(f'icmp slt i64 {following}, {stop}')}, label %{head}, label %{done}")
        code.do(f"store i64 {start}, ptr {counter}", f"br label %{head}", f"{head}:", *lines, f"{done}:")

    def repeat(self, loop: While, trip: Callable[[While], None]) -> None:
        head = self.code.label()
        self._exits.append(self.code.label())
        self.forget(*loop.writes)
        with self.code.scope(loop.writes) as lines:
            trip(loop)
        self.code.do(f"br label %{head}", f"{head}:", *lines, f"br label %{head}", f"{self._exits.pop()}:")

    def leave_unless(self, condition: str) -> None:
        onward = self.code.label()
        self.code.do(f"br i1 {condition}, label %{onward}, label %{self._exits[-1]}", f"{onward}:")


def array_type(buffer: Buffer) -> str:
    return f"[{buffer.size} x {llvm_type(stored_type(buffer.dtype))}]"


def outlined(module: Module, function: Function, lanes: int = 1) -> str:
    """The name of the function's code on scalars or on one vector."""
    if (function, lanes) not in module.names:
        name = module.names[function, lanes] = f"@cold{len(module.names)}"
        args = [Value(p.dtype, [f"%a{n}"], 0, lanes) for n, p in enumerate(function.params)]
        emitter, params = Emitter(module), ", ".join(f"{arg.type} {arg.text}" for arg in args)
        (result,) = emitter.apply(function, args)
        signature = f"internal {result.type} {name}({params}) noinline"
        emitter.code.define(signature, f"{result.type} {result.text}")
    return module.names[function, lanes]


def _index(code: Builder, node: Expr, args: list[Value]) -> Value:
    result = _index_type([node], args)
    if node.op == "convert":
        return code.cast(args[0], result)
    if node.op == "linear":
        return code.cast(_sum(code, node, args, result), result)
    dtype = _index_type(node.args, args)
    x = code.cast(args[0], dtype)
    if node.op == "clamp":
        if node.args[0].low < node.low:
            x = code.operate("max", dtype, x, constant(node.low, dtype))
        if node.args[0].high > node.high:
            x = code.operate("min", dtype, x, constant(node.high, dtype))
        return code.cast(x, result)
    op, natural = "div" if node.op == "floordiv" else "rem", UNSIGNED[dtype.bits]
    return code.cast(
        code.operate(op, natural, code.cast(x, natural), constant(node.divisor, natural)), result
    )


def _sum(code: Builder, node: Expr, args: list[Value], vector_type: DType) -> Value:
    """Scalars come first and outer terms before inner ones, so that the partial sums leave the loops."""
    weighted = sorted(zip(args, node.weights, strict=True), key=lambda pair: (pair[0].lanes, pair[0].level))
    if node.constant:
        weighted.insert(sum(x.lanes == 1 for x, _ in weighted), (constant(node.constant, I64), 1))
    total = None
    for x, weight in weighted:
        dtype = vector_type if x.lanes > 1 else I64
        term = code.cast(x, dtype)
        if weight != 1:
            term = code.operate("mul", dtype, term, constant(weight, dtype))
        total = term if total is None else code.operate("add", dtype, code.cast(total, dtype), term)
    assert total is not None
    return total


def _index_type(indices: Sequence[Expr], values: Sequence[Value]) -> DType:
    """Vectors of indices are narrow where their bounds allow."""
    low, high = I32.limits
    fits = all(low <= index.low and index.high <= high for index in indices)
    return I32 if fits and any(value.lanes > 1 for value in values) else I64
