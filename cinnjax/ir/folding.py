"""Simplifies scalar expressions as they are built. Every rule keeps the result's bits.

Integers that count (iotas, loop counters) are turned into indices, whose bounds decide comparisons. That is
how a slice at a loop's counter becomes a plain offset, with no clamp and no test for a negative index.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import BOOL, F32, INDEX, UNSIGNED, DType
from cinnjax.ir.expr import Attribute, Expr, apply, bitcast, const, convert, intern, simplifies
from cinnjax.ir.index import clamp

TRUE, FALSE = const(True, BOOL), const(False, BOOL)

_Args = tuple[Expr, ...]
_Folds = dict[str, Callable[..., Any]]
_COMMON: _Folds = {name: getattr(operator, name) for name in "add sub mul neg abs eq ne lt le".split()}
_BITWISE: _Folds = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_INTEGER: _Folds = {**_COMMON, **_BITWISE, "min": min, "max": max}
_FLOAT: _Folds = {**_COMMON, "div": operator.truediv, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil}


def _is_plain(x: Expr) -> bool:
    """NumPy and the kernels may disagree on NaN's bits and on subnormals."""
    return not x.dtype.is_float or x.value == 0 or abs(float(x.value)) >= float(np.finfo(np.float32).tiny)


@simplifies("add", "mul", "min", "max")
def _boolean(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    return apply("or" if op in ("add", "max") else "and", *args) if dtype is BOOL else None


@simplifies(*(_INTEGER | _FLOAT))
def _constants(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    for arg in args:
        if arg.op != "const":
            return None
    if not args[0].dtype.is_float:
        return const(_INTEGER[op](*[arg.literal for arg in args]), dtype) if op in _INTEGER else None
    if op not in _FLOAT or not all(map(_is_plain, args)):
        return None
    with np.errstate(all="ignore"):
        result = const(_FLOAT[op](*[arg.value for arg in args]), dtype)
    return result if _is_plain(result) else None


def _equals(x: Expr, number: float) -> bool:
    return x.op == "const" and x is const(number, x.dtype)


@simplifies("add", "sub", "mul", "div")
def _neutral(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    a, b = args
    if dtype is INDEX or (a.op != "const" and b.op != "const"):
        return None
    neutral = {"add": -0.0, "sub": 0.0, "mul": 1, "div": 1}[op]
    if _equals(b, neutral):
        return a
    if op in ("add", "mul") and _equals(a, neutral):
        return b
    if op == "mul" and not dtype.is_float and (_equals(a, 0) or _equals(b, 0)):
        return const(0, dtype)
    if op == "div" and dtype.is_float and b.op == "const":
        mantissa, exponent = math.frexp(b.value)
        if abs(mantissa) == 0.5 and abs(exponent) < 100:
            return a * (1 / float(b.value))
    return None


@simplifies("fma")
def _plain_product(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    a, b, c = args
    return a * b if _equals(c, -0.0) else a + c if _equals(b, 1) else b + c if _equals(a, 1) else None


@simplifies("and", "or", "xor")
def _logic(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    for x, other in (args, args[::-1]):
        if _equals(other, 0):
            return other if op == "and" else x
        if op != "xor" and _equals(other, -1):
            return x if op == "and" else other
    return args[0] if op != "xor" and args[0] is args[1] else None


@simplifies("not", "neg")
def _twice(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    return args[0].args[0] if args[0].op == op else None


@simplifies("select")
def _select(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    condition, yes, no = args
    if condition.op == "const":
        return yes if condition.literal else no
    if yes.op == no.op == "const" and dtype is BOOL and yes is not no:
        return condition if yes.literal else ~condition
    return yes if yes is no else None


@simplifies("max", "min")
def _infinite_bound(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    for x, other in (args, args[::-1]):
        if dtype.is_float and _equals(other, -math.inf if op == "max" else math.inf):
            return x
    return None


@simplifies("max", "min")
def _constant_bound(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    a, b = args
    if not dtype.is_float or a.op != "const" or b.op != "const" or not all(map(_is_plain, args)):
        return None
    if a.value == b.value:  # the two zeros are left to the kernel
        return a if a is b else None
    return a if (a.value < b.value) == (op == "min") else b


@simplifies("bitcast")
def _bitcast(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    (x,) = args
    if x.dtype is dtype:
        return x
    if x.op == "const":
        bits = const(x.literal, UNSIGNED[dtype.bits]).literal
        return intern("const", dtype, (), bits) if dtype.is_float else const(bits, dtype)
    return bitcast(x.args[0], dtype) if x.op == "bitcast" else None


def _as_index(x: Expr) -> Expr | None:
    if not x.dtype.is_integer:
        return None
    if x.op == "const":
        return const(x.literal) if abs(x.literal) < 1 << 62 else None
    if x.op == "convert" and x.args[0].dtype is INDEX and _fits(x.args[0], x.dtype):
        return x.args[0]
    return None


def _fits(index: Expr, dtype: DType) -> bool:
    low, high = dtype.limits
    return max(low, -(1 << 62)) <= index.low and index.high <= min(high, 1 << 62)


@simplifies("convert")
def _convert(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    (x,) = args
    if x.dtype is dtype:
        return x
    if x.op == "const":
        if not x.dtype.is_float and (abs(x.literal) < 1 << 24 or not dtype.is_float):
            return const(x.literal != 0 if dtype is BOOL else x.literal, dtype)
        if x.dtype.is_float and dtype.is_float and _is_plain(x) and 32 in (x.dtype.bits, dtype.bits):
            return const(x.value, dtype)
        if x.dtype.is_float and dtype.is_integer and 0 <= float(x.value) <= min(dtype.limits[1], 1 << 30):
            return const(int(x.value), dtype)
    elif (index := _as_index(x)) is not None:
        return convert(index, dtype)
    if dtype is INDEX:
        low, high = x.dtype.limits
        return intern(op, dtype, args, None, low, min(high, INDEX.limits[1]))
    if x.op == "convert" and x.dtype is F32 and dtype.is_narrow and x.args[0].dtype is dtype:
        return x.args[0]
    if x.op == "convert" and x.dtype.is_narrow and dtype is F32 and x.args[0].dtype.bits <= 8:
        return convert(x.args[0], F32)  # either narrow float holds any 8-bit integer
    if x.op == "convert" and x.dtype.is_narrow and dtype is F32 and _needs_no_rounding(x.args[0], x.dtype):
        return x.args[0]
    return None


def _needs_no_rounding(x: Expr, narrow: DType) -> bool:
    """Whether a float32 only picks one of some narrow floats, or changes its sign."""

    def is_widened(value: Expr) -> bool:
        if value.op == "const":
            return _is_plain(value) and const(value.value, narrow).value == value.value
        return value.op == "convert" and (value.args[0].dtype is narrow or value.args[0].dtype.bits <= 8)

    return x.dtype is F32 and all(map(is_widened, _through(x, ("min", "max", "neg", "abs"))))


def _through(x: Expr, ops: tuple[str, ...], depth: int = 4) -> Iterator[Expr]:
    """What `x` is made from by a few of these operations."""
    if x.op in ops and depth:
        for arg in x.args:
            yield from _through(arg, ops, depth - 1)
    else:
        yield x


@simplifies("add", "sub", "mul", "div", "rem", "min", "max", "shl", "shr", "sar", "eq", "ne", "lt", "le")
def _counting(op: str, dtype: DType, args: _Args, attr: Attribute) -> Expr | None:
    if args[0].dtype is INDEX or (a := _as_index(args[0])) is None or (b := _as_index(args[1])) is None:
        return None
    if op in ("eq", "ne", "lt", "le"):
        return apply(op, a, b)
    if op in ("mul", "min", "max") and a.op == "const":
        a, b = b, a
    if op in ("add", "sub"):
        result = apply(op, a, b)
    elif b.op != "const":
        return None
    elif op == "mul":
        result = a * b
    elif op == "min":
        result = clamp(a, min(a.low, b.literal), b.literal)
    elif op == "max":
        result = clamp(a, b.literal, max(a.high, b.literal))
    elif op in ("div", "rem") and a.low >= 0 and b.literal > 0:
        result = a // b.literal if op == "div" else a % b.literal
    elif op in ("shl", "shr", "sar") and a.low >= 0 and 0 <= b.literal < dtype.bits:
        result = a * (1 << b.literal) if op == "shl" else a // (1 << b.literal)
    else:
        return None
    return convert(result, dtype) if _fits(result, dtype) else None


@simplifies("load")
def _table(op: str, dtype: DType, args: _Args, buffer: Buffer) -> Expr | None:
    if buffer.data is None or args[0].op != "const":
        return None
    element = buffer.data[args[0].literal]
    if dtype.is_float:
        return intern("const", dtype, (), int(element.view(UNSIGNED[dtype.bits].numpy)))
    return const(element, dtype)
