"""A scheduled program as an LLVM module for the CPU runtime.

The module defines `@run(buffers, pool)`, where `buffers` points to the inputs, outputs and scratch. Each loop
over chunks is a function of its own, which `@cinnjax_parallel` calls from several threads.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cinnjax.codegen.scratch import Arena, last_uses
from cinnjax.codegen.statements import Module
from cinnjax.codegen.values import Value
from cinnjax.codegen.vectors import VectorStatements
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import I64
from cinnjax.ir.loops import For, Kind, Program, Stmt, allocated, statements
from cinnjax.target import Cpu

# A kernel may run on a caller's small stack. Buffers that might become registers always go there, and others
# only up to a size each and in all. Everything else is in scratch memory.
_REGISTER_BYTES, _STACK_BUFFER, _STACK_TOTAL = 256, 8 << 10, 48 << 10


@dataclass(frozen=True, slots=True)
class Emitted:
    """`tasks` has the function of each loop over chunks."""

    llvm: str
    scratch_bytes: int
    tasks: dict[Stmt, str]


def emit(program: Program, cpu: Cpu) -> Emitted:
    module, tasks = Module(), dict[Stmt, str]()
    module.definitions.append("declare void @cinnjax_parallel(ptr, ptr, ptr, i64, i64)")
    writer = _Function(module, [*program.inputs, *program.outputs], cpu.threads, tasks)
    threaded = [s for s in statements(program.body) if isinstance(s, For) and s.kind is Kind.CHUNKS]
    writer.shared = {buffer for loop in threaded for buffer in loop.accesses.keys() - allocated(loop.body)}
    writer.run(program.body)
    writer.define("void @run(ptr %buffers, ptr %pool)")
    return Emitted("\n\n".join(module.definitions) + "\n", writer.arena.size, tasks)


class _Function(VectorStatements):
    """`offsets` are places in scratch memory that all threads see. A task's own arena starts at `own`."""

    def __init__(
        self, module: Module, arguments: Sequence[Buffer], threads: int, tasks: dict[Stmt, str]
    ) -> None:
        super().__init__(module)
        self.arguments, self.threads, self.tasks = arguments, threads, tasks
        self.positions = {buffer: n for n, buffer in enumerate(arguments)}
        self.arena, self.stack_bytes = Arena(), 0
        self.shared: set[Buffer] = set()
        self.offsets: dict[Buffer, int] = {}
        self.own = "0"

    def argument(self, position: int) -> str:
        return self.pure(
            f"load ptr, ptr {self.pure(f'getelementptr ptr, ptr %buffers, i64 {position}', 0)}", 0
        )

    def scratch(self, *offsets: int | str) -> str:
        pointer = self.argument(len(self.arguments))
        for offset in offsets:
            pointer = self.pure(f"getelementptr i8, ptr {pointer}, i64 {offset}", 0)
        return pointer

    def pointer(self, buffer: Buffer) -> str:
        if buffer in self.pointers or buffer.data is not None:
            return super().pointer(buffer)
        return (
            self.argument(self.positions[buffer])
            if buffer in self.positions
            else self.scratch(self.offsets[buffer])
        )

    def reserve(self, buffer: Buffer, size: int) -> None:
        fits = size <= _STACK_BUFFER and self.stack_bytes + size <= _STACK_TOTAL
        if buffer not in self.shared and (size <= _REGISTER_BYTES or fits):
            self.stack_bytes += size * (size > _REGISTER_BYTES)
            super().reserve(buffer, size)
        else:
            self.offsets[buffer] = self.arena.take(buffer, size)
            self.pointers[buffer] = self.scratch(self.own, self.offsets[buffer])

    def run(self, body: Iterable[Stmt]) -> None:
        body = tuple(body)
        finished = last_uses(body)
        for n, stmt in enumerate(body):
            self.statement(stmt)
            for buffer in finished.get(n, ()):
                self.arena.release(buffer)

    def loop(self, loop: For) -> None:
        if loop.kind is not Kind.CHUNKS:
            return super().loop(loop)
        inner = list(statements(loop.body))
        bound = {loop.axis, *[stmt.axis for stmt in inner if isinstance(stmt, For)]}
        free = list(
            {axis: None for stmt in inner for operand in stmt.operands for axis in operand.axes - bound}
        )

        task = _Function(self.module, self.arguments, self.threads, self.tasks)
        task.offsets = dict(self.offsets)
        task.do("%buffers = load ptr, ptr %environment")
        start, each, *values = (
            task.get(f"load i64, ptr {task.get(f'getelementptr i64, ptr %environment, i64 {n + 1}')}")
            for n in range(2 + len(free))
        )
        task.own = task.get(f"add i64 {start}, {task.get(f'mul i64 {each}, %worker')}")
        for axis, text in zip([loop.axis, *free], ["%chunk", *values], strict=True):
            task.bind(axis, Value(I64, [text], 0))
        task.run(loop.body)
        name = self.tasks[loop] = f"task{len(self.tasks)}"
        task.define(f"internal void @{name}(ptr %environment, i64 %chunk, i64 %worker)")

        workers, environment = min(self.threads, loop.trips), self.slot(f"[{3 + len(free)} x i64]")
        fields = [
            self.arena.take(loop, workers * task.arena.size),
            task.arena.size,
            *[self.value(a).text for a in free],
        ]
        self.arena.release(loop)
        self.do(f"store ptr %buffers, ptr {environment}")
        for n, field in enumerate(fields):
            self.do(
                f"store i64 {field}, ptr {self.get(f'getelementptr i64, ptr {environment}, i64 {n + 1}')}"
            )
        self.do(
            f"call void @cinnjax_parallel(ptr %pool, ptr @{name}, ptr {environment}, i64 {loop.trips}, i64 {workers})"
        )
        for buffer in loop.writes:
            self.forget(buffer)
