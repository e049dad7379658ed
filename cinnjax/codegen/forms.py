"""The vector instructions that LLVM may be given.

An assertion that fails in LLVM ends the process, and its rules for vectors are where they do. So we keep to
the forms that `tests/codegen/sweep.py` compiles for every kind of host. Any other is an error, which can fall
back to XLA.
"""

from __future__ import annotations

import re

from cinnjax.errors import CompileError

WIDTHS = (2, 4, 8, 16, 32, 64)
ELEMENTS = frozenset("i1 i8 i16 i32 i64 half float double".split())
OPERATIONS = frozenset(
    """alloca load store getelementptr extractelement insertelement shufflevector select define call ret
    add sub mul sdiv udiv srem urem and or xor shl lshr ashr icmp fadd fsub fmul fdiv fneg fcmp
    bitcast trunc sext zext fptrunc fpext fptosi fptoui sitofp uitofp
    abs smin smax umin umax ctpop ctlz fabs copysign fma sqrt floor ceil roundeven
    masked.load masked.store masked.gather masked.scatter
    x86.avx2.permd x86.avx512.permvar.si.512 x86.avx512.permvar.di.512
    x86.sse2.pmadd.wd x86.avx2.pmadd.wd x86.avx512.pmaddw.d.512
    x86.avx512.vpdpbusd.128 x86.avx512.vpdpbusd.256 x86.avx512.vpdpbusd.512
    x86.avx512bf16.dpbf16ps.128 x86.avx512bf16.dpbf16ps.256 x86.avx512bf16.dpbf16ps.512""".split()
)

# Only these may have part of a vector, so nothing is computed in a length that is not a power of two.
_MOVES = ("load", "store", "shufflevector")

_INSTRUCTION = re.compile(
    r"^ *(?:%\S+ = )?(\w+) [^<\n]*<(\d+) x (\w+)>(?: @llvm\.([\w.]+?)(?:\.v\d\w+)?\()?", re.M
)
_VOID_CALL = re.compile(r"call void @llvm\.([\w.]+)\(<(\d+) x (\w+)>")
_COMPUTED_LANE = re.compile(r"(?:extract|insert)element .*, i\d+ %[\w.]+$", re.M)


def used(text: str) -> set[tuple[str, int, str]]:
    """The opcode or intrinsic of each instruction on vectors, with the length and element of its first."""
    found = {(callee or op, int(n), element) for op, n, element, callee in set(_INSTRUCTION.findall(text))}
    return found | {(callee, int(n), element) for callee, n, element in _VOID_CALL.findall(text)}


def check(text: str) -> None:
    for op, length, element in used(text):
        fits = length in WIDTHS or (op in _MOVES and length < WIDTHS[-1])
        if not (fits and op in OPERATIONS and element in ELEMENTS):
            raise CompileError(f"LLVM is not known to compile {op} on <{length} x {element}>")
    # On x86, LLVM makes a permutation of several such, and fails if they leave some of their indices unused.
    if found := _COMPUTED_LANE.search(text):
        raise CompileError(f"LLVM is not known to compile a lane chosen at run time: {found[0]}")
