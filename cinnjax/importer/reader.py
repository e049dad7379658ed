"""Reads MLIR into plain Python objects, following calls, so that the rules see a flat list of operations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir

from cinnjax.errors import Declined
from cinnjax.ir.dtypes import BF16, BOOL, F16, F32, F64, SIGNED, UNSIGNED, DType
from cinnjax.ir.index import Shape

_DTYPES = {"i1": BOOL, "f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
_DTYPES |= {f"i{bits}": dtype for bits, dtype in SIGNED.items()}
_DTYPES |= {f"ui{bits}": dtype for bits, dtype in UNSIGNED.items()}
_COMPLEX = {"complex<f32>": F32, "complex<f64>": F64}
_DTYPES |= _COMPLEX

_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


@dataclass(slots=True, eq=False)
class Value:
    """A complex one has the `dtype` of its parts."""

    shape: Shape
    dtype: DType
    source: Op | None = None
    is_complex: bool = False


@dataclass(slots=True, eq=False)
class Op:
    """`name` lacks the `stablehlo.` in front. Attributes are read from `raw` when a rule asks for them.

    One that stands for half of a complex operation makes the real `part`, 0, or the imaginary one, 1.
    `location` is MLIR's, of the operation or of the outermost call that led to it.
    """

    name: str
    raw: Any
    operands: list[Value]
    regions: list[Region]
    results: list[Value] = field(default_factory=list)
    part: int | None = None
    location: Any = None

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def __getitem__(self, attribute: str) -> Any:
        return self.raw.attributes[attribute]

    def integer(self, attribute: str) -> int:
        return int(ir.IntegerAttr(self[attribute]).value)

    def integers(self, attribute: str, default: Shape = ()) -> Shape:
        return tuple(map(int, self[attribute])) if attribute in self.raw.attributes else default


@dataclass(slots=True, eq=False)
class Region:
    params: list[Value]
    ops: list[Op]
    yields: list[Value]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


def read(module: ir.Module) -> Region:
    """The module's `main` function. Raises `Declined` on a type that kernels cannot hold."""
    functions = {
        ir.StringAttr(op.attributes["sym_name"]).value: op.regions[0].blocks[0]
        for op in module.body.operations
        if op.operation.name == "func.func"
    }
    return _Reader(functions).region(functions["main"], {})


@dataclass(slots=True)
class _Reader:
    functions: dict[str, Any]
    types: dict[Any, tuple[Shape, str]] = field(default_factory=dict)

    def value(self, raw: Any, source: Op | None = None) -> Value:
        kind = raw.type
        if kind not in self.types:
            dense = isinstance(kind, ir.RankedTensorType) and kind.has_static_shape
            if not dense or str(kind.element_type) not in _DTYPES:
                raise Declined(f"{kind} is not a dense array of a supported type")
            self.types[kind] = tuple(kind.shape), str(kind.element_type)
        shape, name = self.types[kind]
        return Value(shape, _DTYPES[name], source, name in _COMPLEX)

    def region(self, block: Any, values: dict[Any, Value]) -> Region:
        params = [self.value(argument) for argument in block.arguments]
        ops: list[Op] = []
        return Region(params, ops, self.block(block, params, values, ops))

    def block(
        self, block: Any, arguments: list[Value], values: dict[Any, Value], ops: list[Op], call: Any = None
    ) -> list[Value]:
        values.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = [view.operation for view in block.operations]
        for raw in body:
            name, operands = raw.name, [values[operand] for operand in raw.operands]
            if name in _CALLEES:
                callee = self.functions[ir.FlatSymbolRefAttr(raw.attributes[_CALLEES[name]]).value]
                results = self.block(callee, operands, {}, ops, call or raw.location)
            elif name == "sdy.sharding_constraint":
                results = operands
            else:
                regions = [self.region(region.blocks[0], values) for region in raw.regions]
                op = Op(
                    name.removeprefix("stablehlo."), raw, operands, regions, location=call or raw.location
                )
                results = op.results = [self.value(result, op) for result in raw.results]
                ops.append(op)
            values.update(zip(raw.results, results, strict=True))
        return [values[operand] for operand in terminator.operands]
