"""Functions that copy a row for each lane to or from a tile in which the lanes are innermost.

All take (rows, their stride, how many, tile, its pitch, the rows' length). Shuffles are what LLVM is slowest
at, so a module has one function for each form.
"""

from __future__ import annotations

from collections.abc import Sequence

from cinnjax.codegen.shuffles import Vectors, mask_text, numbers
from cinnjax.codegen.statements import Module, Statements
from cinnjax.ir.dtypes import DType

_PARAMETERS = "ptr %rows, i64 %stride, i64 %count, ptr %tile, i64 %pitch, i64 %length"


def transposer(module: Module, dtype: DType, width: int, stride: int, length: int, inward: bool) -> str:
    """Short rows with no gaps between them are a few whole vectors, which take the fewest shuffles."""
    is_dense = stride == length < width
    columns = min(length, width)
    key = (is_dense, dtype, width, columns, inward)
    if key not in module.names:
        name = module.names[key] = f"@transpose{len(module.names)}"
        w = Statements(module)
        (_dense if is_dense else _squares)(w, Vectors(w.get, w.do, dtype, width), columns, inward)
        w.define(f"internal void {name}({_PARAMETERS}) noinline")
    return module.names[key]


def _spaced(v: Vectors, first: str, steps: Sequence[str]) -> list[str]:
    pointers = [first]
    for step in steps:
        pointers.append(v.step(pointers[-1], step))
    return pointers


def _dense(w: Statements, v: Vectors, length: int, inward: bool) -> None:
    """Fewer rows than lanes go through a buffer on the stack."""
    spare, counter = w.slot(f"[{length} x {v.type()}]"), w.slot("i64")
    is_whole = w.get(f"icmp sge i64 %count, {v.width}")
    block = w.get(f"select i1 {is_whole}, ptr %rows, ptr {spare}")
    vectors = [v.step(block, n * v.width) for n in range(length)]
    cells = _spaced(v, "%tile", ["%pitch"] * (length - 1))

    def copy_part(source: str, target: str) -> None:
        w.do(f"store i64 0, ptr {counter}")
        w.add(f"br i1 {is_whole}, label %copied, label %copy", "copy:")
        start = w.get(f"load i64, ptr {counter}")
        total = w.get(f"mul i64 %count, {length}")
        left = w.get(f"trunc i64 {w.get(f'sub i64 {total}, {start}')} to i32")
        kind = f"<{v.width} x i32>"
        first = w.get(f"insertelement {kind} poison, i32 {left}, i64 0")
        spread = w.get(f"shufflevector {kind} {first}, {kind} poison, {kind} zeroinitializer")
        mask = w.get(f"icmp slt {kind} {numbers(range(v.width))}, {spread}")
        v.store(v.step(target, start), v.load(v.step(source, start), mask), v.width if inward else mask)
        following = w.get(f"add i64 {start}, {v.width}")
        w.do(f"store i64 {following}, ptr {counter}")
        w.do(f"br i1 {w.get(f'icmp slt i64 {following}, {length * v.width}')}, label %copy, label %copied")
        w.do("copied:")

    if inward:
        copy_part("%rows", spare)
        for cell, field in zip(cells, v.fields([v.load(at, v.width) for at in vectors]), strict=True):
            v.store(cell, field, v.width)
    else:
        for at, vector in zip(vectors, v.records([v.load(cell, v.width) for cell in cells]), strict=True):
            v.store(at, vector, v.width)
        copy_part(spare, "%rows")


def _squares(w: Statements, v: Vectors, columns: int, inward: bool) -> None:
    """The last square overlaps the one before. Missing rows stand for the last one, which is written last."""
    last_start, counter = w.get(f"sub i64 %length, {columns}"), w.slot("i64")
    w.add(f"store i64 0, ptr {counter}", "br label %square", "square:")
    wanted = w.get(f"load i64, ptr {counter}")
    start = w.get(f"call i64 @llvm.smin.i64(i64 {wanted}, i64 {last_start})")
    # Hidden from LLVM, which would compute all the rows' addresses before the loop and spill them.
    stride = w.get('call i64 asm sideeffect "", "=r,0"(i64 %stride)')
    steps = [
        w.get(f"select i1 {w.get(f'icmp sgt i64 %count, {n}')}, i64 {stride}, i64 0")
        for n in range(1, v.width)
    ]
    rows = _spaced(v, v.step("%rows", start), steps)
    cells = _spaced(v, v.step("%tile", w.get(f"mul i64 {start}, %pitch")), ["%pitch"] * (columns - 1))
    # Only 512-bit vectors have cheap masks, and a row whose length is a power of two needs none.
    has_masks = columns.bit_count() > 1 and v.width * v.dtype.bits == 512
    part = mask_text(columns, v.width) if has_masks else columns
    if inward:
        for cell, column in zip(cells, v.transpose([v.load(row, part) for row in rows]), strict=False):
            v.store(cell, column, v.width)
    else:
        loaded = [v.load(cell, v.width) for cell in cells] + ["poison"] * (v.width - columns)
        for row, vector in reversed(list(zip(rows, v.transpose(loaded), strict=True))):
            v.store(row, vector, part)
    w.do(f"store i64 {w.get(f'add i64 {wanted}, {columns}')}, ptr {counter}")
    w.do(f"br i1 {w.get(f'icmp slt i64 {wanted}, {last_start}')}, label %square, label %done")
    w.do("done:")
