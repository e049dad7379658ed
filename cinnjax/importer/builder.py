"""Builds the graph. Equal nodes are made once, and each goes in the outermost scope that has its operands."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cinnjax.importer.reader import Op, Region, Value
from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.dtypes import INDEX, DType
from cinnjax.ir.expr import Expr, const
from cinnjax.ir.graph import Compute, Node, Scope, element_at, position
from cinnjax.ir.index import ZERO, Shape, ravel, unravel
from cinnjax.policy.plan import Chooser
from cinnjax.policy.sorting import Windows

Indices = tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Tensor:
    """A buffer seen with a shape. `node` made it."""

    buffer: Buffer
    shape: Shape
    node: Node | None = None

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return self.buffer.size

    def reshape(self, shape: Sequence[int]) -> Tensor:
        return Tensor(self.buffer, tuple(shape), self.node)

    def flat(self, offset: Expr) -> Expr:
        """Constants, counts and broadcast scalars are given outright, so that their users can fold them."""
        if not isinstance(self.node, Compute):
            return self.buffer[offset]
        body = self.node.body
        if body.op == "const" or (body.op == "load" and body.buffer.size == 1):
            return body
        if body.op == "convert" and body.args[0].dtype is INDEX and not loads([body]):
            return element_at(self.node, offset)
        return self.buffer[offset]

    def __getitem__(self, at: Sequence[Expr]) -> Expr:
        return self.flat(ravel(at, self.shape))

    @property
    def scalar(self) -> Expr:
        return self.flat(ZERO)


Build = Callable[[Sequence[Windows]], Sequence[Tensor | None]]
"""Takes the places at which each result is read, and gives those results that are read at all."""


@dataclass(frozen=True, slots=True)
class Deferred:
    """An operation to `build` later, at a `place` among the nodes. It can skip elements along `axis`."""

    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    axis: int
    build: Build
    place: int
    scopes: tuple[Scope, Scope]


Rule = Callable[..., Tensor | Sequence[Tensor]]
"""Takes the builder, the operation and its operands."""

RULES: dict[str, Rule] = {}


def imports(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class Builder:
    """`floor` is the innermost arm of a branch: what is computed there must not move out and always run.

    `permutations` has the arrays, each with a shape and an axis, whose rows hold their own positions.
    """

    def __init__(self, chooser: Chooser, is_cpu: bool) -> None:
        self.chooser, self.is_cpu = chooser, is_cpu
        self.deferred: list[Deferred] = []
        self.permutations: set[tuple[Buffer, Shape, int]] = set()
        self.scope = self.floor = Scope()
        self.nodes: list[Node] = []
        self.homes: dict[Buffer | Expr, Scope] = {}
        self.makers: dict[Buffer, Node] = {}
        self.tensors: dict[Value, Tensor] = {}
        self.origins: dict[Buffer, object] = {}
        self._made: dict[Hashable, Node] = {}

    def run(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        self.tensors.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            for value, result in zip(op.results, self._import(op), strict=True):
                self.tensors[value] = result
                self.origins.setdefault(result.buffer, op.location)
        return [self.tensors[value] for value in region.yields]

    def _import(self, op: Op) -> Sequence[Tensor]:
        if all(0 in result.shape for result in op.results):
            return [Tensor(Buffer(result.dtype, 0), result.shape) for result in op.results]
        results = RULES[op.name](self, op, *[self.tensors[operand] for operand in op.operands])
        return [results] if isinstance(results, Tensor) else results

    def home(self, exprs: Sequence[Expr], buffers: Iterable[Buffer | None] = ()) -> Scope:
        scope = self.floor
        if self.scope is not scope:
            axes = [axis for expr in exprs for axis in expr.axes]
            for thing in (*[load.buffer for load in loads(exprs)], *axes, *buffers):
                if thing in self.homes and self.homes[thing].depth > scope.depth:
                    scope = self.homes[thing]
        return scope

    def add(
        self, kind: Callable[..., Node], scope: Scope, dtypes: Sequence[DType], shape: Shape, *fields: Any
    ) -> list[Tensor]:
        """The results of a node whose other `fields` are given, or of an equal one."""
        size = math.prod(shape)
        key = (kind, scope, size, *(fields[1:] if kind is Compute else fields))
        if key not in self._made:
            self._made[key] = kind(tuple(Buffer(dtype, size) for dtype in dtypes), scope, *fields)
            self.record(self._made[key])
        return [Tensor(result, shape, self._made[key]) for result in self._made[key].results]

    def record(self, node: Node) -> None:
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.results, node))
        self.homes.update(dict.fromkeys(node.results, node.scope))

    def defer(
        self, operands: Sequence[Tensor], dtypes: Sequence[DType], shape: Shape, axis: int, build: Build
    ) -> list[Tensor]:
        results = [Tensor(Buffer(dtype, math.prod(shape)), shape) for dtype in dtypes]
        self.homes |= dict.fromkeys([x.buffer for x in results], self.home([], [x.buffer for x in operands]))
        self.deferred.append(
            Deferred(operands, results, axis, build, len(self.nodes), (self.scope, self.floor))
        )
        return results

    @contextlib.contextmanager
    def resumed(self, deferred: Deferred) -> Iterator[None]:
        """Builds in the operation's scope. No node is reused, since it might come later."""
        outer, self._made = (self.scope, self.floor), {}
        self.scope, self.floor = deferred.scopes
        yield
        self.scope, self.floor = outer

    def define(self, shape: Shape, body: Expr, pieced: bool = False) -> Tensor:
        """The array whose element at `position` is `body`."""
        return self.add(Compute, self.home([body]), [body.dtype], shape, shape, body, pieced)[0]

    def compute(
        self, shape: Sequence[int], element: Callable[[Indices], Expr], pieced: bool = False
    ) -> Tensor:
        return self.define(tuple(shape), element(unravel(position(math.prod(shape)), shape)), pieced)

    def view(self, x: Tensor, shape: Sequence[int], source: Callable[[Indices], Sequence[Expr]]) -> Tensor:
        at = position(math.prod(shape))
        offset = ravel(source(unravel(at, shape)), x.shape)
        if offset is at and math.prod(shape) == x.size:
            return x.reshape(shape)
        return self.define(tuple(shape), x.flat(offset))

    def map(self, function: Callable[..., Expr], *operands: Tensor) -> Tensor:
        """Scalar operands are broadcast."""
        widest = max(operands, key=lambda x: len(x.shape))
        elements = [x.flat(position(x.size)) for x in operands]
        body = function(*elements)
        for x, element in zip(operands, elements, strict=True):
            if body is element and x.size == widest.size:
                return x.reshape(widest.shape)
        return self.define(widest.shape, body)

    def full(self, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        return self.define(tuple(shape), const(value, dtype))
