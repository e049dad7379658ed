"""Replaces each complex array by two real ones, so that no later pass meets a complex number.

Only a group's inputs and outputs keep the two parts side by side, as memory does, along a last axis of 2.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxlib.mlir.dialects import stablehlo

from cinnjax.errors import Declined
from cinnjax.importer.builder import Builder, Tensor
from cinnjax.importer.complex_math import FORMULAS, Formula, equal
from cinnjax.importer.reader import Op, Region, Value
from cinnjax.importer.scalars import EXPRESSION
from cinnjax.importer.views import concatenate
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, Function, build, const, convert, param, walk

# These do the same to each part, and so do those that combine elements, if they only add or replace them.
_LINEAR = frozenset(
    """add broadcast_in_dim concatenate constant convert dynamic_slice dynamic_update_slice gather negate pad
    reshape reverse select slice subtract transpose""".split()
)
_COMBINING = frozenset({"reduce", "reduce_window", "scatter"})
_BILINEAR = frozenset({"convolution", "dot_general"})
# These take any number of arrays.
_VARIADIC = frozenset("case custom_call if optimization_barrier reduce reduce_window sort while".split())


def without_complex(region: Region) -> Region:
    """`region` with two parameters or results for each complex one. Raises `Declined` if it has no rule."""
    return _Splitter().region(region)


def apart(b: Builder, x: Tensor) -> list[Tensor]:
    """The parts of a complex array in memory."""
    if not x.size:
        return [x.reshape(x.shape[:-1])] * 2
    return [b.view(x, x.shape[:-1], lambda at: (*at, const(part))) for part in range(2)]  # noqa: B023


def together(b: Builder, real: Tensor, imag: Tensor) -> Tensor:
    if not real.size:
        return Tensor(Buffer(real.dtype, 0), (*real.shape, 2))
    return concatenate(b, [x.reshape((*x.shape, 1)) for x in (real, imag)], len(real.shape))


@dataclass(slots=True)
class _Splitter:
    """`parts` has the real values that stand for a value of the original. `ops` collects a region's."""

    parts: dict[Value, Sequence[Value]] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)

    def read(self, values: Sequence[Value]) -> list[Value]:
        return [part for value in values for part in self.parts.get(value, [value])]

    def define(self, values: Sequence[Value]) -> list[Value]:
        for value in values:
            if value.is_complex:
                self.parts[value] = [replace(value, is_complex=False) for _ in range(2)]
        return self.read(values)

    def region(self, region: Region) -> Region:
        inner, params = _Splitter(self.parts), self.define(region.params)
        for op in region.ops:
            inner.add(op)
        return Region(params, inner.ops, self.read(region.yields))

    def add(self, op: Op) -> None:
        is_real = not any(value.is_complex for value in (*op.operands, *op.results))
        if not is_real and (parts := self.replacement(op)):
            self.parts[op.results[0]] = parts
        elif is_real or op.name in _VARIADIC:
            params = op.regions[0].params if op.name == "sort" else []
            op.operands, op.regions = self.read(op.operands), [*map(self.region, op.regions)]
            if params:  # a comparator takes the two sides by turns
                sides = zip(self.read(params[::2]), self.read(params[1::2]), strict=True)
                op.regions[0].params = [value for pair in sides for value in pair]
            op.results = self.define(op.results)
            self.ops.append(op)
        else:
            raise Declined(f"{op.raw.name} of complex numbers is not supported")

    def replacement(self, op: Op) -> Sequence[Value]:
        """The parts of the only result, if other operations can compute them."""
        operands = self.read(op.operands)
        all_complex = all(x.is_complex for x in (*op.operands, *op.results))
        if op.name == "convert" and not all_complex:
            parts = 1 + op.results[0].is_complex
            return self.formula(
                op, lambda x, *_: (convert(x, op.dtype), const(0, op.dtype))[:parts], operands
            )
        if op.name == "iota":
            return self.formula(op, lambda x: (x, const(0, op.dtype)), [self.like(op, [])])
        if op.name == "compare":
            direction = stablehlo.ComparisonDirectionAttr(op["comparison_direction"]).value
            formulas: dict[str, Formula] = {"EQ": lambda *z: (equal(*z),), "NE": lambda *z: (~equal(*z),)}
            return self.formula(op, formulas[direction], operands) if direction in formulas else ()
        if op.name in FORMULAS:
            return self.formula(op, FORMULAS[op.name], operands)
        if op.name in _BILINEAR and all_complex:
            products = [self.like(op, [x, y]) for x in operands[:2] for y in operands[2:]]
            return self.formula(op, lambda ac, ad, bc, bd: (ac - bd, ad + bc), products)
        only_adds = all(inner.name in ("add", "subtract") for region in op.regions for inner in region.ops)
        if op.name in _LINEAR or (op.name in _COMBINING and only_adds and len(op.results) == 1):
            sides = [[self.read([x])[part * x.is_complex] for x in op.operands] for part in range(2)]
            return [self.like(replace(op, part=part), side) for part, side in enumerate(sides)]
        return ()

    def like(self, op: Op, operands: list[Value]) -> Value:
        """Adds a copy of `op` with a real result."""
        new = replace(op, operands=operands)
        new.results = [Value(op.shape, op.dtype, new)]
        self.ops.append(new)
        return new.results[0]

    def formula(self, op: Op, formula: Formula, operands: Sequence[Value]) -> list[Value]:
        """Each step is an operation of its own, so that fusion sees what the two parts share."""
        values = {param(n, x.dtype): x for n, x in enumerate(operands)}
        results = formula(*values)

        def step(node: Expr, used: Sequence[Expr]) -> Value:
            params = {x: param(n, x.dtype) for n, x in enumerate(used)}
            body = build(node.op, node.dtype, tuple(params.get(x, x) for x in node.args), node.attr)
            function = Function(op.name, tuple(params.values()), (body,))
            result = [Value(op.shape, node.dtype)]
            return self.like(Op(EXPRESSION, function, [], [], result), [values[x] for x in used])

        for node in walk(results):
            if node.args:
                values[node] = step(node, [x for x in dict.fromkeys(node.args) if x.op != "const"])
        # A constant takes its shape from an operand.
        return [values.get(x) or step(x, [param(0, operands[0].dtype)]) for x in results]
