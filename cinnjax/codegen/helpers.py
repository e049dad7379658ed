"""Functions that vector code calls, so that their code exists once in a module."""

from __future__ import annotations

from cinnjax.codegen.scalar import llvm_type
from cinnjax.codegen.shuffles import Vectors
from cinnjax.codegen.statements import Module, Statements
from cinnjax.ir.dtypes import DType
from cinnjax.ir.expr import Function


def cold_lanes(module: Module, function: Function, width: int) -> str:
    """(mask, usual values, arguments...) -> the usual values, with the function's in the lanes of the mask."""
    if (function, width) not in module.names:
        callee = module.cold(function)
        name = module.names[function, width] = f"{callee}.{width}"
        result, vector = (llvm_type(function.results[0].dtype, lanes) for lanes in (1, width))
        kinds = [(llvm_type(p.dtype), llvm_type(p.dtype, width)) for p in function.params]
        params = "".join(f", {kind} %a{n}" for n, (_, kind) in enumerate(kinds))
        extracts = "\n  ".join(
            f"%x{n} = extractelement {kind} %a{n}, i64 %lane" for n, (_, kind) in enumerate(kinds)
        )
        module.definitions.append(f"""define internal {vector} {name}(<{width} x i1> %mask, {vector} %usual{params}) noinline nounwind {{
entry:
  br label %next
next:
  %lane = phi i64 [0, %entry], [%following, %joined]
  %before = phi {vector} [%usual, %entry], [%after, %joined]
  %wanted = extractelement <{width} x i1> %mask, i64 %lane
  br i1 %wanted, label %compute, label %joined
compute:
  {extracts}
  %value = call {result} {callee}({", ".join(f"{kind} %x{n}" for n, (kind, _) in enumerate(kinds))})
  %changed = insertelement {vector} %before, {result} %value, i64 %lane
  br label %joined
joined:
  %after = phi {vector} [%before, %next], [%changed, %compute]
  %following = add i64 %lane, 1
  %more = icmp ult i64 %following, {width}
  br i1 %more, label %next, label %done
done:
  ret {vector} %after
}}""")
    return module.names[function, width]


def transposer(module: Module, dtype: DType, width: int, length: int, inward: bool) -> str:
    """(rows, their stride, how many, tile, its pitch, the rows' length): copies one to the other, transposed.

    It moves squares of `width` rows by `width` columns, or by `length` if the rows are shorter than that. The
    last square overlaps the one before it. Missing rows stand for the last one, which is written last.
    """
    columns = min(length, width)
    key = ("transposer", dtype, width, columns, inward)
    if key in module.names:
        return module.names[key]
    name = module.names[key] = f"@transpose{len(module.names)}"
    w = Statements(module)
    v = Vectors(w.get, w.do, dtype, width)
    last_row, last_start = w.get("sub i64 %count, 1"), w.get(f"sub i64 %length, {columns}")
    rows = [w.get(f"call i64 @llvm.smin.i64(i64 {n}, i64 {last_row})") for n in range(width)]
    rows = [v.step("%rows", w.get(f"mul i64 {row}, %stride")) for row in rows]
    counter = w.slot("i64")
    w.scopes[0].lines += [f"store i64 0, ptr {counter}", "br label %square", "square:"]
    wanted = w.get(f"load i64, ptr {counter}")
    start = w.get(f"call i64 @llvm.smin.i64(i64 {wanted}, i64 {last_start})")
    rows, cells = [v.step(row, start) for row in rows], [v.step("%tile", w.get(f"mul i64 {start}, %pitch"))]
    while len(cells) < columns:
        cells.append(v.step(cells[-1], "%pitch"))
    if inward:
        for cell, column in zip(cells, v.transpose([v.load(row, columns) for row in rows]), strict=False):
            v.store(cell, column, width)
    else:
        loaded = [v.load(cell, width) for cell in cells] + ["zeroinitializer"] * (width - columns)
        for row, vector in reversed(list(zip(rows, v.transpose(loaded), strict=True))):
            v.store(row, vector, columns)
    w.do(f"store i64 {w.get(f'add i64 {wanted}, {columns}')}, ptr {counter}")
    w.do(f"br i1 {w.get(f'icmp slt i64 {wanted}, {last_start}')}, label %square, label %done")
    w.do("done:")
    w.define(
        f"internal void {name}(ptr %rows, i64 %stride, i64 %count, ptr %tile, i64 %pitch, i64 %length) noinline"
    )
    return name
