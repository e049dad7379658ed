"""Constants, iotas and element-wise operations on arrays."""

from __future__ import annotations

import functools

from cinnjax.importer.builder import Builder, Indices, Tensor, imports
from cinnjax.importer.reader import Op
from cinnjax.importer.scalars import SCALAR_RULES, constant_data
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import UNSIGNED, DType
from cinnjax.ir.expr import Expr, bitcast, const, convert
from cinnjax.ir.graph import position


def cast(b: Builder, x: Tensor, dtype: DType) -> Tensor:
    return b.map(lambda element: convert(element, dtype), x) if x.size else x


@imports(*SCALAR_RULES)
def _element_wise(b: Builder, op: Op, *operands: Tensor) -> Tensor:
    return b.map(functools.partial(SCALAR_RULES[op.name], op), *operands)


@imports("constant")
def _constant(b: Builder, op: Op) -> Tensor:
    data = constant_data(op)
    table = Buffer(op.dtype, data.size, "table", data)
    return b.define(op.shape, table[0]) if data.size == 1 else Tensor(table, op.shape)


@imports("optimization_barrier")
def _barrier(b: Builder, op: Op, *operands: Tensor) -> list[Tensor]:
    """Copies that hide where they came from, so no node is merged across them and no product contracted."""
    return [
        Tensor(b.define(x.shape, x.flat(position(x.size))).buffer, x.shape) if x.size else x for x in operands
    ]


@imports("iota")
def _iota(b: Builder, op: Op) -> Tensor:
    return b.compute(op.shape, lambda at: convert(at[op.integer("iota_dimension")], op.dtype))


@imports("bitcast_convert")
def _bitcast(b: Builder, op: Op, x: Tensor) -> Tensor:
    """Between sizes, the narrower array has one more axis, with the least significant part first."""
    if x.dtype.bits == op.dtype.bits:
        return b.map(lambda element: bitcast(element, op.dtype), x)
    source, target = UNSIGNED[x.dtype.bits], UNSIGNED[op.dtype.bits]

    def part(at: Indices) -> Expr:
        return convert(bitcast(x[at[:-1]], source) >> convert(at[-1] * target.bits, source), target)

    def joined(at: Indices) -> Expr:
        parts = [convert(bitcast(x[(*at, const(n))], source), target) for n in range(x.shape[-1])]
        return functools.reduce(lambda upper, lower: (upper << source.bits) | lower, reversed(parts))

    return b.compute(
        op.shape, lambda at: bitcast((part if source.bits > target.bits else joined)(at), op.dtype)
    )
