"""Functions that vector code calls, so that their code exists once in a module."""

from __future__ import annotations

from cinnjax.codegen.scalar import llvm_type
from cinnjax.codegen.statements import Module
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
