"""One primitive operation as LLVM text, on a scalar or a vector, for x86, Arm and NVPTX alike.

LLVM leaves undefined much that XLA defines (division by zero, over-wide shifts, casts out of range), and
calls library routines for some casts. The rules here close those gaps, and set no fast-math flag.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cinnjax.ir.dtypes import BF16, BOOL, F16, F32, F64, U16, U32, U64, UNSIGNED, DType
from cinnjax.ir.expr import Expr, const

Put = Callable[[str], str]
"""Appends an instruction and returns the name of its result."""


def llvm_type(dtype: DType, lanes: int = 1) -> str:
    """Narrow floats are held as their bits."""
    element = "float" if dtype is F32 else "double" if dtype is F64 else f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(constant: Expr, lanes: int = 1) -> str:
    """A constant as an operand, without its type."""
    dtype, bits = constant.dtype, constant.literal
    if dtype is F32:  # LLVM spells a float as the double of equal value; a cast would alter a NaN's bits
        if bits >> 23 & 0xFF == 0xFF:
            bits = bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
        else:
            bits = int.from_bytes(struct.pack(">d", float(constant.value)))
    text = f"0x{bits:016X}" if dtype in (F32, F64) else str(bits)
    return text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})"


def emit(put: Put, op: str, dtype: DType, operands: Sequence[tuple[DType, str]], lanes: int) -> str:
    """Emits `op` with a result of type `dtype`, and returns the operand text that stands for the result."""
    return _rules[op](_Writer(put, lanes), op, dtype, *[_Value(*operand) for operand in operands]).text


@dataclass(slots=True)
class _Value:
    dtype: DType
    text: str

    @property
    def number(self) -> int | float | None:
        """What a `literal` stands for; None for any other operand."""
        word = self.text.removesuffix(")").rpartition(" ")[2]
        if word.startswith("0x"):
            return float(struct.unpack(">d", bytes.fromhex(word[2:]))[0])
        return int(word) if word.removeprefix("-").isdigit() else None


@dataclass(slots=True)
class _Writer:
    """Typed instructions of one width. A Python number takes the type of the operand beside it."""

    put: Put
    lanes: int

    def typed(self, x: _Value) -> str:
        return f"{llvm_type(x.dtype, self.lanes)} {x.text}"

    def value(self, x: _Value | float, dtype: DType) -> _Value:
        return x if isinstance(x, _Value) else _Value(dtype, literal(const(x, dtype), self.lanes))

    def binary(self, opcode: str, a: _Value, b: _Value | float) -> _Value:
        return _Value(a.dtype, self.put(f"{opcode} {self.typed(a)}, {self.value(b, a.dtype).text}"))

    def compare(self, predicate: str, a: _Value, b: _Value | float) -> _Value:
        return _Value(BOOL, self.binary(f"{'f' if a.dtype.is_float else 'i'}cmp {predicate}", a, b).text)

    def select(self, condition: _Value, yes: _Value | float, no: _Value) -> _Value:
        operands = ", ".join(map(self.typed, (condition, self.value(yes, no.dtype), no)))
        return _Value(no.dtype, self.put(f"select {operands}"))

    def cast(self, opcode: str, x: _Value, dtype: DType) -> _Value:
        return _Value(dtype, self.put(f"{opcode} {self.typed(x)} to {llvm_type(dtype, self.lanes)}"))

    def bits(self, x: _Value) -> _Value:
        return self.cast("bitcast", x, UNSIGNED[x.dtype.bits])

    def call(self, intrinsic: str, *args: _Value, flag: str = "") -> _Value:
        dtype = args[0].dtype
        suffix = f"{f'v{self.lanes}' if self.lanes > 1 else ''}{'f' if dtype.is_float else 'i'}{dtype.bits}"
        callee = f"{llvm_type(dtype, self.lanes)} @llvm.{intrinsic}.{suffix}"
        return _Value(dtype, self.put(f"call {callee}({', '.join(map(self.typed, args))}{flag})"))


_Rule = Callable[..., _Value]
_rules: dict[str, _Rule] = {}


def _emits(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _rules.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _sign(dtype: DType) -> str:
    return "s" if dtype.kind == "signed" else "u"


@_emits("dot_bf16", "dot_i8", "dot_i16")
def _dot(w: _Writer, op: str, dtype: DType, total: _Value, *words: _Value) -> _Value:
    """Only for x86, on 128 bits or more. Where it can, LLVM joins `pmadd` and its addition into one."""
    bits, item = 32 * w.lanes, {"dot_bf16": "bfloat", "dot_i8": "i8", "dot_i16": "i16"}[op]
    kind, result = f"<{bits // (8 if item == 'i8' else 16)} x {item}>", llvm_type(dtype, w.lanes)
    operands = ", ".join(f"{kind} {w.put(f'bitcast {w.typed(word)} to {kind}')}" for word in words)
    if op == "dot_i16":
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return w.binary("add", total, _Value(dtype, w.put(f"call {result} @llvm.x86.{name}({operands})")))
    name = f"avx512.vpdpbusd.{bits}" if op == "dot_i8" else f"avx512bf16.dpbf16ps.{bits}"
    return _Value(dtype, w.put(f"call {result} @llvm.x86.{name}({w.typed(total)}, {operands})"))


@_emits("add", "sub", "mul")
def _arithmetic(w: _Writer, op: str, dtype: DType, a: _Value, b: _Value) -> _Value:
    if dtype is BOOL:
        return w.binary({"add": "or", "sub": "xor", "mul": "and"}[op], a, b)
    return w.binary(f"f{op}" if dtype.is_float else op, a, b)


@_emits("div", "rem")
def _divide(w: _Writer, op: str, dtype: DType, a: _Value, b: _Value) -> _Value:
    """Integers: x / 0 has all bits set, x % 0 is x, and MIN / -1 wraps.

    `frem` is a libm call on CPUs and inexact on NVPTX, so kernels take `elementary.expand`'s remainder.
    """
    if dtype.is_float:
        return w.binary(f"f{op}", a, b)
    if b.number not in (None, 0, -1):
        return w.binary(_sign(dtype) + op, a, b)
    by_zero = unsafe = w.compare("eq", b, 0)
    if dtype.kind == "signed":
        overflows = w.binary("and", w.compare("eq", a, dtype.limits[0]), w.compare("eq", b, -1))
        unsafe = w.binary("or", by_zero, overflows)
    b = w.select(unsafe, 1, b)
    if w.lanes > 1 and dtype.bits <= 32:
        # CPUs divide integers lane by lane. A float that holds them truncates to the same quotient.
        wide = F32 if dtype.bits <= 16 else F64
        ratio = w.binary("fdiv", _convert(w, op, wide, a), _convert(w, op, wide, b))
        quotient = w.cast(f"fpto{_sign(dtype)}i", ratio, dtype)
        result = quotient if op == "div" else w.binary("sub", a, w.binary("mul", quotient, b))
    else:
        result = w.binary(_sign(dtype) + op, a, b)
    return w.select(by_zero, -1 if op == "div" else a, result)


@_emits("neg")
def _negate(w: _Writer, op: str, dtype: DType, x: _Value) -> _Value:
    if dtype.is_float:
        return _Value(dtype, w.put(f"fneg {w.typed(x)}"))
    return w.binary("sub", w.value(0, dtype), x)


@_emits("abs")
def _absolute(w: _Writer, op: str, dtype: DType, x: _Value) -> _Value:
    if dtype.is_float:
        return w.call("fabs", x)
    return w.call("abs", x, flag=", i1 false") if dtype.kind == "signed" else x


@_emits("min", "max")
def _extreme(w: _Writer, op: str, dtype: DType, a: _Value, b: _Value) -> _Value:
    """Floats pass NaN on and put -0 below +0, in half the x86 instructions of `llvm.maximum`."""
    if dtype is BOOL:
        return w.binary("or" if op == "max" else "and", a, b)
    if not dtype.is_float:
        return w.call(_sign(dtype) + op, a, b)
    beats = "og" if op == "max" else "ol"
    for x, bound in ((a, b), (b, a)):
        number = bound.number
        if number is not None and number == number:
            wins_ties = str(number) == ("0.0" if op == "max" else "-0.0")
            return w.select(w.compare(beats + ("e" if wins_ties else "t"), bound, x), bound, x)
    # Each select is one instruction. The two differ only for a pair of zeros, or if one of them is NaN,
    # and the union of a NaN's bits with any others is a NaN.
    one, other = (w.bits(w.select(w.compare(beats + "t", x, y), x, y)) for x, y in ((a, b), (b, a)))
    result = w.binary("or", one, other)
    if op == "max":
        both_negative = w.binary("or", w.binary("and", one, other), (1 << dtype.bits - 1) - 1)
        result = w.binary("and", result, both_negative)
    return w.cast("bitcast", result, dtype)


@_emits("fma", "sqrt", "floor", "ceil", "trunc", "round_even", "copysign", "popcount")
def _intrinsic(w: _Writer, op: str, dtype: DType, *args: _Value) -> _Value:
    return w.call({"round_even": "roundeven", "popcount": "ctpop"}.get(op, op), *args)


@_emits("clz")
def _leading_zeros(w: _Writer, op: str, dtype: DType, x: _Value) -> _Value:
    return w.call("ctlz", x, flag=", i1 false")


@_emits("and", "or", "xor")
def _bitwise(w: _Writer, op: str, dtype: DType, a: _Value, b: _Value) -> _Value:
    return w.binary(op, a, b)


@_emits("not")
def _invert(w: _Writer, op: str, dtype: DType, x: _Value) -> _Value:
    return w.binary("xor", x, -1)


@_emits("shl", "shr", "sar")
def _shift(w: _Writer, op: str, dtype: DType, x: _Value, count: _Value) -> _Value:
    """The count is unsigned, and one of the type's width or more shifts every bit out."""
    opcode = {"shl": "shl", "shr": "lshr", "sar": "ashr"}[op]
    if count.number in range(dtype.bits):
        return w.binary(opcode, x, count)
    if op == "sar":
        return w.binary(opcode, x, w.call("umin", count, w.value(dtype.bits - 1, dtype)))
    return w.select(w.compare("uge", count, dtype.bits), 0, w.binary(opcode, x, count))


@_emits("eq", "ne", "lt", "le")
def _compare(w: _Writer, op: str, dtype: DType, a: _Value, b: _Value) -> _Value:
    if a.dtype.is_float:
        return w.compare("une" if op == "ne" else "o" + op, a, b)
    return w.compare(op if op in ("eq", "ne") else _sign(a.dtype) + op, a, b)


@_emits("select")
def _select(w: _Writer, op: str, dtype: DType, condition: _Value, yes: _Value, no: _Value) -> _Value:
    return w.select(condition, yes, no)


@_emits("bitcast")
def _bitcast(w: _Writer, op: str, dtype: DType, x: _Value) -> _Value:
    return w.cast("bitcast", x, dtype)


@_emits("convert")
def _convert(w: _Writer, op: str, dtype: DType, x: _Value) -> _Value:
    if x.dtype.is_narrow and x.dtype is not dtype:
        x = _widen(w, x)
    source = x.dtype
    if source is dtype:
        return x
    if dtype is BOOL:
        return _compare(w, "ne", BOOL, x, w.value(0, source))
    if dtype.is_narrow:
        return _narrow(w, _to_float32_for(w, x, dtype), dtype)
    if source.is_float and dtype.is_float:
        return w.cast("fpext" if dtype is F64 else "fptrunc", x, dtype)
    if source.is_float:
        return _saturate(w, x, dtype)
    if dtype.is_float:
        return w.cast(f"{_sign(source)}itofp", x, dtype)
    if dtype.bits > source.bits:
        return w.cast("sext" if source.kind == "signed" else "zext", x, dtype)
    return w.cast("trunc", x, dtype) if dtype.bits < source.bits else _Value(dtype, x.text)


def _saturate(w: _Writer, x: _Value, dtype: DType) -> _Value:
    """Float to integer. LLVM takes a vector `llvm.fptosi.sat` apart into scalars."""
    low, high = dtype.limits
    raised = w.select(w.compare("ogt", x, low), x, w.value(low, x.dtype))  # NaN becomes `low`
    result = w.select(w.compare("oge", x, high + 1), high, w.cast(f"fpto{_sign(dtype)}i", raised, dtype))
    return w.select(w.compare("uno", x, x), 0, result) if low else result


def _half(w: _Writer) -> str:
    return "half" if w.lanes == 1 else f"<{w.lanes} x half>"


def _widen(w: _Writer, x: _Value) -> _Value:
    if x.dtype is BF16:
        return w.cast("bitcast", w.binary("shl", w.cast("zext", x, U32), 16), F32)
    half = w.put(f"bitcast {w.typed(x)} to {_half(w)}")
    return _Value(F32, w.put(f"fpext {_half(w)} {half} to {llvm_type(F32, w.lanes)}"))


def _narrow(w: _Writer, x: _Value, dtype: DType) -> _Value:
    """Rounds a float32 to nearest, ties to even."""
    if dtype is F16:
        half = w.put(f"fptrunc {w.typed(x)} to {_half(w)}")
        return _Value(F16, w.put(f"bitcast {_half(w)} {half} to {llvm_type(F16, w.lanes)}"))
    bits = w.bits(x)
    odd = w.binary("and", w.binary("lshr", bits, 16), 1)
    rounded = w.binary("add", w.binary("add", bits, 0x7FFF), odd)
    rounded = w.select(w.compare("uno", x, x), w.binary("or", bits, 0x400000), rounded)
    return _Value(BF16, w.cast("trunc", w.binary("lshr", rounded, 16), U16).text)


def _to_float32_for(w: _Writer, x: _Value, narrow: DType) -> _Value:
    """A float32 that rounds to the same narrow float as `x`: rounding to nearest twice would not."""
    if not x.dtype.is_float:
        if x.dtype.bits <= 16 or narrow is F16:  # exact, or far beyond float16's range
            return _convert(w, "convert", F32, x)
        if x.dtype.bits == 64:
            size = _absolute(w, "abs", x.dtype, x)
            x = w.select(w.compare("ult", size, 1 << 53), x, _round_to_odd(w, x, 11))
        x = _convert(w, "convert", F64, x)
    if x.dtype is F32:
        return x
    # The 14 bits that remain are enough for float16, and fit float32 even where bfloat16 is subnormal.
    shortened = _round_to_odd(w, w.cast("bitcast", x, U64), 39)
    return w.cast("fptrunc", w.cast("bitcast", shortened, F64), F32)


def _round_to_odd(w: _Writer, x: _Value, dropped: int) -> _Value:
    """Clears the low bits, and sets the next one if any of them was set."""
    mask = (1 << dropped) - 1
    carry = w.binary("add", w.binary("and", x, mask), mask)
    return w.binary("and", w.binary("or", x, carry), ~mask)
