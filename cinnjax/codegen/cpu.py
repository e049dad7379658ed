"""A scheduled program as an LLVM module for the CPU runtime.

The module defines `@run(buffers, pool)`, where `buffers` points to the inputs, outputs and scratch. Each loop
over chunks is a *task*, which `@cinnjax_paced` may call from several threads. A task gets all that it needs
in an environment, so kernels that differ only in their arrays have the same text, and compile once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cinnjax.codegen import accesses, folds, transposes
from cinnjax.codegen.builder import Module, Value
from cinnjax.codegen.emitter import Emitter
from cinnjax.codegen.lanes import Lanes
from cinnjax.codegen.scratch import Arena, last_uses, lodgings
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import I64
from cinnjax.ir.expr import Expr, Function
from cinnjax.ir.loops import Binding, Fold, For, If, Invoke, Program, Stmt, While, bound_axes, statements
from cinnjax.ir.routines import Address, Argument, Array, Pool
from cinnjax.target import Cpu

# A kernel may run on a caller's small stack. Buffers that might become registers always go there, and others
# only up to a size each and in all. Everything else is in scratch memory.
_REGISTER_BYTES, _STACK_BUFFER, _STACK_TOTAL = 256, 8 << 10, 48 << 10


@dataclass(frozen=True, slots=True)
class Emitted:
    """`tasks` has the function of each loop over chunks, and `imports` the C functions that are called."""

    llvm: str
    scratch_bytes: int
    tasks: dict[Stmt, str]
    imports: tuple[str, ...]


def emit(program: Program, cpu: Cpu) -> Emitted:
    module, arguments = Module(features=cpu.features.split(",")), (*program.inputs, *program.outputs)
    module.definitions.append("declare void @cinnjax_paced(ptr, ptr, ptr, i64, i64, ptr)")
    routines = [call.routine for stmt in program.body for call in stmt.invokes]
    imports = tuple(dict.fromkeys(symbol for routine in routines for symbol in routine.symbols))
    main = _Function(module, cpu, is_task=False, fields=len(arguments))
    main.lodged = lodgings(program, _STACK_BUFFER + 1)
    main.given = {buffer: n for n, buffer in enumerate(arguments)}
    main.brackets = list(dict.fromkeys(routine.bracket for routine in routines if routine.bracket))
    main.confine(True)
    main.run(program.body)
    main.confine(False)
    main.code.define("void @run(ptr %buffers, ptr %pool)")
    for symbol in imports:  # those that take no arguments, or whose address alone is taken
        module.declare(symbol, [])
    return Emitted(module.text(), main.arena.size, main.tasks, imports)


class _Function(Emitter):
    """`@run` or a task. Inside a lanes loop, it hands whatever differs from lane to lane to the vector code.

    Each has a record of 64-bit fields, in which `given` has the buffers' positions. `@run`'s has `fields`
    arguments, then the scratch. A task's has `fields` fixed ones (the first worker's scratch, the size of
    each one's, and the outer axes), then the buffers from outside as the task comes to use them.
    """

    def __init__(self, module: Module, cpu: Cpu, is_task: bool, fields: int) -> None:
        super().__init__(module)
        self.cpu, self.is_task, self.fields = cpu, is_task, fields
        self.given: dict[Buffer, int] = {}
        self.tasks: dict[Stmt, str] = {}
        self.brackets: list[tuple[str, str]] = []
        self.lanes: Lanes | None = None
        self.lodged: dict[Buffer, tuple[Buffer, int]] = {}
        self.arena, self.stack_bytes = Arena(), 0

    def run(self, body: Iterable[Stmt]) -> None:
        body = tuple(body)
        finished = last_uses(body)
        for n, stmt in enumerate(body):
            self.statement(stmt)
            for buffer in finished.get(n, ()):
                self.arena.release(buffer)

    def statement(self, stmt: Stmt) -> None:
        lanes = self.lanes
        match stmt:
            case For(binding=Binding.CHUNKS) if not self.is_task:
                self.call_task(stmt)
            case For(binding=Binding.LANES):
                self.lanes = Lanes(self, stmt)
                self.lanes.run()
                self.lanes = None
            case For(binding=Binding.TRANSPOSE) if lanes:
                transposes.transpose(lanes, stmt)
            case Invoke():
                self.invoke(stmt)
            case If(condition) if lanes and lanes.uniformity.varies(condition):
                lanes.branch(stmt)
            case While() if lanes:
                self.repeat(stmt, lanes.trip)
            case Fold(accumulators, _, combiner) if lanes and folds.is_shared(lanes, stmt):
                if combiner.merge and lanes.layout(accumulators[0]).is_scalar:
                    return folds.across(lanes, stmt, combiner.merge)
                scalar_code, self.lanes = folds.one_by_one(lanes, stmt), None
                self.code.do(*self.arm(scalar_code, ()))
                self.lanes = lanes
            case _:
                super().statement(stmt)

    def needs(self, node: Expr) -> tuple[Expr, ...]:
        return self.lanes.layout(node).parts if node.op == "load" and self.lanes else super().needs(node)

    def load(self, load: Expr, parts: Sequence[Value]) -> Value:
        if self.lanes and not self.lanes.layout(load).is_scalar:
            return accesses.load(self.lanes, load, parts)
        return super().load(load, parts)

    def store(self, target: Expr, value: Value) -> bool:
        return accesses.store(self.lanes, target, value) if self.lanes else super().store(target, value)

    def cold(self, function: Function, condition: Value, usual: Value, args: Sequence[Value]) -> Value:
        if self.lanes and any(x.lanes > 1 for x in (condition, usual, *args)):
            return self.lanes.cold(function, condition, usual, args)
        return super().cold(function, condition, usual, args)

    def invoke(self, call: Invoke) -> None:
        slices = zip(call.slices, call.starts, strict=True)

        def passed(argument: Argument) -> str:
            match argument:
                case Array():
                    load, start = next(slices)
                    return f"ptr {self.element(load.buffer, self.value(start), self.code.level)}"
                case Address(symbol):
                    return f"ptr @{symbol}"
                case Pool() if not self.is_task:
                    return "ptr %pool"
                case int():
                    return f"i64 {argument}"
                case bytes():
                    return f"ptr {self.code.module.constant(argument)}"
            return "ptr null"

        arguments = [*map(passed, call.routine.arguments)]
        self.code.module.declare(call.routine.symbol, [text.split()[0] for text in arguments])
        if call.routine.is_threaded:
            self.confine(False)
        self.code.do(f"call void @{call.routine.symbol}({', '.join(arguments)})")
        if call.routine.is_threaded:
            self.confine(True)
        self.forget(*call.writes)

    def confine(self, is_confined: bool) -> None:
        """Opens or closes the routines' brackets, which only `@run` has."""
        self.code.do(*[f"call void @{opens if is_confined else closes}()" for opens, closes in self.brackets])

    # Where buffers live

    def allocate(self, buffer: Buffer) -> None:
        size = buffer.bytes
        if self.lanes and buffer in self.lanes.varying:
            self.lanes.born[buffer] = self.lanes.actives[-1]
            size *= self.lanes.pitch
        if buffer in self.lodged and not self.lanes:
            host, start = self.lodged[buffer]
            self.pointers[buffer] = self.code.pure(
                f"getelementptr i8, ptr {self.pointer(host)}, i64 {start}", 0
            )
        elif size <= _REGISTER_BYTES or size <= min(_STACK_BUFFER, _STACK_TOTAL - self.stack_bytes):
            self.stack_bytes += size * (size > _REGISTER_BYTES)
            self.pointers[buffer] = self.code.slot(f"[{size} x i8]", min(64, 1 << (size - 1).bit_length()))
        else:
            self.pointers[buffer] = self.take(buffer, size)

    def pointer(self, buffer: Buffer) -> str:
        if self.is_task and buffer not in self.pointers and buffer.data is None:
            self.given.setdefault(buffer, self.fields + len(self.given))
        return self.field("ptr", self.given[buffer]) if buffer in self.given else super().pointer(buffer)

    def field(self, kind: str, position: int) -> str:
        record = "%environment" if self.is_task else "%buffers"
        place = self.code.pure(f"getelementptr i64, ptr {record}, i64 {position}", 0)
        return self.code.pure(f"load {kind}, ptr {place}", 0)

    def take(self, owner: object, size: int) -> str:
        """Room in this function's part of the scratch."""
        if self.is_task:
            offset = self.code.pure(f"mul i64 {self.field('i64', 1)}, %worker", 0)
            start = self.code.pure(f"getelementptr i8, ptr {self.field('ptr', 0)}, i64 {offset}", 0)
        else:
            start = self.field("ptr", self.fields)
        return self.code.pure(f"getelementptr i8, ptr {start}, i64 {self.arena.take(owner, size)}", 0)

    # Threads

    def call_task(self, loop: For) -> None:
        code, module, bound = self.code, self.code.module, set(bound_axes((loop,)))
        operands = [x for stmt in statements(loop.body) for x in stmt.operands]
        axes = list(dict.fromkeys(axis for x in operands for axis in x.axes - bound))
        task = _Function(module, self.cpu, is_task=True, fields=2 + len(axes))
        task.code.bind(loop.axis, Value(I64, ["%chunk"], 0))
        for n, axis in enumerate(axes):
            task.code.bind(axis, Value(I64, [task.field("i64", 2 + n)], 0))
        task.run(loop.body)
        text = (*task.code.entry, *task.code.scopes[0].lines)
        if text not in module.names:
            name = module.names[text] = f"task{len(self.tasks)}"
            task.code.define(f"internal void @{name}(ptr %environment, i64 %chunk, i64 %worker)")
        name = self.tasks[loop] = module.names[text]

        workers, own = min(self.cpu.threads, loop.trips), task.arena.size
        fields = [f"ptr {self.take(loop, workers * own) if own else 'null'}", f"i64 {own}"]
        fields += [f"i64 {self.value(axis).text}" for axis in axes]
        fields += [f"ptr {self.pointer(buffer)}" for buffer in task.given]
        self.arena.release(loop)
        environment = code.slot(f"[{len(fields)} x i64]")
        for n, field in enumerate(fields):
            code.do(f"store {field}, ptr {code.get(f'getelementptr i64, ptr {environment}, i64 {n}')}")
        arguments = f"ptr %pool, ptr @{name}, ptr {environment}, i64 {loop.trips}, i64 {workers}"
        record = f"@record{len(module.definitions)}"
        module.definitions.append(f"{record} = internal global [2 x i64] zeroinitializer, align 64")
        code.do(f"call void @cinnjax_paced({arguments}, ptr {record})")
        self.forget(*loop.writes)
