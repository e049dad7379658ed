"""Each primitive operation gives un-jitted JAX's bits on edge values, in scalars and in vectors."""

import itertools
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from cinnjax.codegen.scalar import literal
from cinnjax.ir.dtypes import BF16, BOOL, ELEMENT_TYPES, F16, F32, F64, I32, I64, U32, U64
from cinnjax.ir.expr import apply, const, convert, fma, intern, param
from tests.codegen.expr_runner import assert_self_contained, compile_for_host, machine, module

COMPARISONS = {"eq": lax.eq, "ne": lax.ne, "lt": lax.lt, "le": lax.le, "min": lax.min, "max": lax.max}
ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div, "neg": lambda a, b: -a}
LOGIC = {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor, "not": lambda a, b: ~a}
INTEGER = {
    "rem": lax.rem,
    "abs": lambda a, b: abs(a),
    "shl": lax.shift_left,
    "shr": lax.shift_right_logical,
    "sar": lax.shift_right_arithmetic,
    "popcount": lambda a, b: lax.population_count(a),
    "clz": lambda a, b: lax.clz(a),
}
FLOAT = {
    "copysign": jax.numpy.copysign,
    "abs": lambda a, b: abs(a),
    "sqrt": lambda a, b: lax.sqrt(a),
    "floor": lambda a, b: lax.floor(a),
    "ceil": lambda a, b: lax.ceil(a),
    "trunc": lambda a, b: jax.numpy.trunc(a),
    "round_even": lambda a, b: lax.round(a, lax.RoundingMethod.TO_NEAREST_EVEN),
}
UNARY = "neg not abs popcount clz sqrt floor ceil trunc round_even".split()
COMPUTED = [dtype for dtype in ELEMENT_TYPES if not dtype.is_narrow]


def operations(dtype):
    if dtype is BOOL:
        return COMPARISONS | LOGIC | {"add": lax.bitwise_or, "mul": lax.bitwise_and}
    return COMPARISONS | ARITHMETIC | (FLOAT if dtype.is_float else LOGIC | INTEGER)


def operation(op, a, b):
    return apply(op, a) if op in UNARY else apply(op, a, b)


def edges(dtype):
    if dtype.is_float:
        sizes = [0, 0.5, 1, 1.5, 2.5, 127.5, 128, 255.9, 256, 32768, 65504, 65520, 1e30, np.inf, np.nan]
        sizes += [2.0**n * scale for n in (31, 32, 63, 64) for scale in (1, 1 - 2.0**-24)]
        with np.errstate(over="ignore"):
            return np.array(sizes + [-float(size) for size in sizes]).astype(dtype.numpy)
    low, high = dtype.limits
    values = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, high // 3, high - 1, high}
    return np.array(sorted(v for v in values if low <= v <= high), dtype.numpy)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]


def assert_same_bits(actual, expected, message):
    expected = np.asarray(expected)
    assert actual.dtype == expected.dtype, message
    bits = f"u{actual.itemsize}"
    wrong = (actual.view(bits) != expected.view(bits)) & ~((actual != actual) & (expected != expected))
    assert not wrong.any(), f"{message}: {actual[wrong]} for {expected[wrong]} at {np.flatnonzero(wrong)}"


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_operations_match_jax(dtype):
    table, arrays = operations(dtype), pairs(dtype)
    results = [operation(op, param(0, dtype), param(1, dtype)) for op in table]
    with jax.enable_x64():
        expected = jax.jit(lambda a, b: [f(a, b) for f in table.values()])(*arrays)
    for lanes in (1, 8):
        actual = compile_for_host([dtype] * 2, results, lanes)(*arrays)
        for op, ours, theirs in zip(table, actual, expected, strict=True):
            assert_same_bits(ours, theirs, f"{op} in {lanes} lanes")


@pytest.mark.parametrize("dtype", [I32, U32, F32, F64], ids=str)
def test_a_literal_operand_gives_the_same_bits_as_a_variable(dtype):
    ops = ["min", "max"] if dtype.is_float else ["div", "rem", "shl", "shr", "sar"]
    numbers = [0.0, -0.0, 1.5, -np.inf, np.nan] if dtype.is_float else [0, -1, 7, -7, 31, 32]
    x, y, values = param(0, dtype), param(1, dtype), edges(dtype)

    def both_ways(other):
        return [intern(op, dtype, args, None) for op in ops for args in ((x, other), (other, x))]

    general = compile_for_host([dtype] * 2, both_ways(y))
    for constant in [const(number, dtype) for number in numbers]:
        actual = compile_for_host([dtype], both_ways(constant))(values)
        for ours, theirs in zip(actual, general(values, np.full_like(values, constant.value)), strict=True):
            assert_same_bits(ours, theirs, constant.value)


@pytest.mark.parametrize("source", ELEMENT_TYPES, ids=str)
def test_conversions_match_jax(source):
    values, results = edges(source), [convert(param(0, source), dtype) for dtype in ELEMENT_TYPES]
    with jax.enable_x64():
        expected = jax.jit(lambda x: [x.astype(dtype.numpy) for dtype in ELEMENT_TYPES])(values)
    for lanes in (1, 8):
        actual = compile_for_host([source], results, lanes)(values)
        for dtype, ours, theirs in zip(ELEMENT_TYPES, actual, expected, strict=True):
            assert_same_bits(ours, theirs, f"to {dtype} in {lanes} lanes")


@pytest.mark.parametrize(
    ("source", "narrow"), [*itertools.product([F32, F64], [F16, BF16]), *[(t, BF16) for t in (I32, I64, U64)]]
)
def test_narrow_floats_are_rounded_once(source, narrow):
    """Values on, just below and just above the midpoint of each pair of neighbouring narrow floats."""
    last = np.array(ml_dtypes.finfo(narrow.numpy).max).view(np.uint16)
    bits = np.arange(last, dtype=np.uint16)
    below, above = bits.view(narrow.numpy), (bits + 1).view(narrow.numpy)
    middle = (below.astype(np.float64) + above.astype(np.float64)) / 2
    keep = np.full(len(bits), True) if source.is_float else (middle > 512) & (middle < source.limits[1])
    middle = middle[keep].astype(source.numpy)
    step = np.spacing(middle) if source.is_float else 1
    values = np.concatenate([middle - step, middle, middle + step])
    expected = np.concatenate([below[keep], np.where(bits % 2, above, below)[keep], above[keep]])
    run = compile_for_host([source], [convert(param(0, source), narrow)])

    assert_same_bits(run(values)[0], expected, "positive")
    if source.kind != "unsigned":
        assert_same_bits(run(-values)[0], -expected, "negative")


def test_fma_rounds_once():
    x = param(0, F64)
    (actual,) = compile_for_host([F64], [fma(x, x, -1.0)])([1 + 2.0**-30])
    assert Fraction(actual[0]) == Fraction(1 + 2.0**-30) ** 2 - 1


def test_a_literal_keeps_the_bits_of_a_signalling_nan():
    assert literal(intern("const", F32, (), 0xFF800001)) == "0xFFF0000020000000"


def test_vector_casts_and_small_divisions_stay_vectors():
    x, n = param(0, F32), param(1, I32)
    code = machine("x86_64-linux-gnu", "haswell").emit_assembly(module([F32, I32], [convert(x, I32) / n], 8))
    assert "vcvttps2dq" in code and "vcvttss2si" not in code and "idiv" not in code


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_operations_need_no_library_on_any_target(dtype):
    a, b = param(0, dtype), param(1, dtype)
    results = [convert(a, target) for target in ELEMENT_TYPES]
    results += [] if dtype.is_narrow else [operation(op, a, b) for op in operations(dtype)]
    assert_self_contained([dtype] * 2, results)
