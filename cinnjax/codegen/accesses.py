"""Loads and stores in a lanes loop, by how the lanes' elements lie: together, evenly spaced or anywhere."""

from __future__ import annotations

from collections.abc import Sequence

from cinnjax.codegen.builder import Value, constant, stored_type
from cinnjax.codegen.lanes import Lanes
from cinnjax.codegen.scalar import llvm_type
from cinnjax.codegen.shuffles import Mask, Vectors, numbers
from cinnjax.ir.dtypes import BOOL, I32
from cinnjax.ir.expr import Expr
from cinnjax.policy.instructions import TABLE_VECTORS

# Evenly spaced elements are picked out of whole vectors if they lie within so many.
_MOST_SPANNED = 8


def load(lanes: Lanes, source: Expr, parts: Sequence[Value]) -> Value:
    """A load is in bounds in every lane that exists, so only a tail masks it, and no branch or loop."""
    code, width, layout = lanes.code, lanes.width, lanes.layout(source)
    level = code.load_level(source.buffer, parts, width)
    v, base = lanes.vectors(source.dtype, level), lanes.emitter.element(source.buffer, parts[0], level)
    if layout.is_scattered and _is_small_table(lanes, source):
        return _look_up(lanes, v, base, layout.parts[1].high + 1, parts[1])
    stride, texts = layout.stride, []
    for n, mask in enumerate(lanes.existing(level)):
        start = v.step(base, n * width * stride)
        if stride == 1:  # a private buffer has room for whole vectors
            texts.append(v.load(start, width if source.buffer in lanes.varying else mask))
        elif not stride:
            indices = _safe_indices(lanes, parts[1], n, mask, level)
            texts.append(v.gather_each(base, indices, llvm_type(parts[1].dtype)))
        elif isinstance(mask, str):
            texts.append(v.gather(_pointers(lanes, source, base, parts, n, level), mask))
        elif abs(stride) < width and (mask - 1) * abs(stride) < _MOST_SPANNED * width:
            texts.append(v.load_strided(start, stride, mask))
        else:
            texts.append(v.load_each(v.step(start, lane * stride) for lane in range(mask)))
    return code.cast(Value(v.dtype, texts, level, width), source.dtype)


def _safe_indices(lanes: Lanes, indices: Value, n: int, mask: Mask, level: int) -> str:
    """Vector `n`, with the first lane's index in the lanes past a tail's end. The first always exists."""
    if mask == lanes.width:
        return indices.texts[n]
    v = lanes.vectors(indices.dtype, level)
    return v.blend(mask, indices.texts[n], v.shuffle(indices.texts[0], "poison", [0] * lanes.width))


def _pointers(lanes: Lanes, element: Expr, base: str, parts: Sequence[Value], n: int, level: int) -> str:
    """The addresses of the lanes of vector `n`."""
    layout, kind = lanes.layout(element), llvm_type(stored_type(element.dtype))
    if layout.is_scattered:
        index = f"{parts[1].type} {parts[1].texts[n]}"
    else:
        bits = "i32" if abs(layout.stride) * lanes.pitch <= I32.limits[1] else "i64"
        offsets = [layout.stride * (n * lanes.width + lane) for lane in range(lanes.width)]
        index = f"<{lanes.width} x {bits}> {numbers(offsets, bits)}"
    return lanes.code.pure(f"getelementptr {kind}, ptr {base}, {index}", level)


def _is_small_table(lanes: Lanes, source: Expr) -> bool:
    feature = {256: "+avx2", 512: "+avx512f"}.get(lanes.width * source.dtype.bits)
    if source.dtype.bits < 32 or feature not in lanes.code.module.features or source.buffer in lanes.varying:
        return False
    base, within = lanes.layout(source).parts
    fits = within.low >= 0 and within.high < TABLE_VECTORS * lanes.width
    return fits and base.low >= 0 and base.high + within.high < source.buffer.size


def _look_up(lanes: Lanes, v: Vectors, base: str, size: int, indices: Value) -> Value:
    """A table of a few vectors is loaded whole, and its lanes are permuted."""
    code, result = lanes.code, None
    picks = code.cast(indices, I32).texts[: len(lanes.masks(v.level))]
    for n, count in enumerate(lanes.first(size)):
        table = v.load(v.step(base, n * v.width), count)
        found = Value(v.dtype, [v.look_up(table, pick) for pick in picks], v.level, v.width)
        earlier = code.operate("lt", BOOL, indices, constant(n * v.width, indices.dtype))
        result = code.operate("select", v.dtype, earlier, result, found) if result else found
    assert result
    return result


def store(lanes: Lanes, target: Expr, value: Value) -> bool:
    """Returns whether loading `target` straight afterwards would give `value`."""
    code, width, layout, active = lanes.code, lanes.width, lanes.layout(target), lanes.actives[-1]
    varies, stride = target.buffer in lanes.varying, layout.stride
    if layout.is_scalar and (target.buffer in lanes.private or (value.lanes == 1 and active.count)):
        lanes.emitter.store_scalar(target, value)  # one store does what all the active lanes would
        return not varies or value.lanes > 1
    parts = [lanes.emitter.value(part) for part in layout.parts]
    v, base = lanes.vectors(target.dtype), lanes.emitter.element(target.buffer, parts[0], code.level)
    for n, (mask, text) in enumerate(zip(active.masks, lanes.spread(code.cast(value, v.dtype)), strict=True)):
        start = v.step(base, n * width * stride)
        if stride == 1 and varies:
            # No other thread sees the buffer, so idle lanes store their old values again, if they have any.
            has_old = mask != width and lanes.born[target.buffer] is not active
            v.store(start, v.blend(mask, text, v.load(start, width)) if has_old else text, width)
        elif stride == 1:
            v.store(start, text, mask)
        elif stride == -1 and isinstance(mask, int):
            backward = v.shuffle(text, "poison", [(mask - 1 - k) % width for k in range(width)])
            v.store(v.step(start, 1 - mask), backward, mask)
        elif stride and isinstance(mask, int):
            v.store_each(start, stride, text, mask)
        else:
            v.scatter(_pointers(lanes, target, base, parts, n, code.level), text, mask)
    return value.lanes > 1 and (varies or stride != 0)
