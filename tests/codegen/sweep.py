"""Small lanes loops of every form that the emitter has, to be compiled for every kind of host.

A failed assertion in LLVM ends the process, so this runs in a child, and names each case before compiling it.
The loops are built as loop IR: a schedule would choose only a few of them, and tracing would take longer.
"""

import itertools
import random
import re
from dataclasses import dataclass

from cinnjax.codegen import cpu as cpu_codegen
from cinnjax.codegen import forms, llvm
from cinnjax.ir import combiners
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dots import BFLOATS, BYTES, DOTS, HALVES
from cinnjax.ir.dtypes import BOOL, ELEMENT_TYPES, F32, F64, I8, I16, I32, I64, INDEX, U32, U64, DType
from cinnjax.ir.expr import apply, axis, const, convert, fma, select
from cinnjax.ir.index import clamp
from cinnjax.ir.loops import Alloc, Binding, Check, Fold, For, If, Program, Store, While
from cinnjax.policy.contractions import has_instruction
from cinnjax.target import Cpu

_X86, _ARM, _MAC = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0"
_AVX2, _AVX512 = "+sse2,+avx2,+fma,+f16c", "+sse2,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"
HOSTS = {
    model: Cpu(triple, model, features, vector_bits, l1_bytes=32 << 10, l2_bytes=1 << 20, threads=1)
    for triple, features, vector_bits, models in [
        (_X86, _AVX512 + ",+avx512vnni,+avx512bf16", 512, "znver4 znver5 sapphirerapids"),
        (_X86, _AVX512, 512, "skylake-avx512"),
        (_X86, _AVX2 + ",+avxvnni", 256, "alderlake"),
        (_X86, _AVX2, 256, "haswell znver3"),
        (_ARM, "", 128, "generic neoverse-n1 neoverse-v2"),
        (_MAC, "", 128, "apple-m1"),
    ]
    for model in models.split()
}
LENGTHS = (*range(1, 18), 31, 33, 47, 63)
INDEX_TYPES = [dtype for dtype in ELEMENT_TYPES if dtype.is_integer]
_ROOM = 4096


@dataclass(frozen=True)
class Case:
    """A loop of `length` lanes from `source` to `target` elements. `size` is a stride or a row's length."""

    form: str
    host: str
    length: int
    width: int
    tail: str
    source: DType
    target: DType
    index: DType
    operation: str
    size: int


class _Loop:
    """The arrays of a case, and what its forms have in common."""

    def __init__(self, case):
        self.case, self.size = case, case.size
        self.x, self.y = Buffer(case.source, _ROOM), Buffer(case.target, _ROOM)
        self.indices, self.flags = Buffer(case.index, _ROOM), Buffer(BOOL, _ROOM)
        self.lane = axis(case.length)

    def changed(self, x):
        """The case's operation on `x`, and then its conversion."""
        if self.case.operation != "none":
            x = convert(x, F32) if x.dtype.is_narrow else x
            other = convert(self.x[self.lane + 1], x.dtype)
            x = operations(x.dtype)[self.case.operation](x, other)
        return convert(x, self.case.target)

    def place(self, size):
        return clamp(convert(self.indices[self.lane], INDEX), 0, size - 1)

    def copy(self, to, source):
        return (Store(self.y[to], self.changed(self.x[source])),)

    def fold(self, to):
        item = self.changed(self.x[self.lane])
        if item.dtype.is_narrow:
            return (Store(self.y[to], item),)
        combiner = combiners.simple(combiners.SIMPLE[self.size % 4], item.dtype)
        return (Fold((self.y[to],), (item,), combiner),)

    def argmax(self):
        item = convert(self.x[self.lane], F32) if self.x.dtype.is_narrow else self.x[self.lane]
        identity = *combiners.simple("max", item.dtype).identity, const(0, self.case.index)
        best, position = Buffer(item.dtype, 1), convert(self.lane, self.case.index)
        self.y = best
        return (
            Fold((best[0], self.indices[0]), (item, position), combiners.arg_extreme(True, identity, False)),
        )

    def rows(self, gap, inward):
        k, stride = axis(self.size), self.size + gap
        tile, row = Buffer((self.x if inward else self.y).dtype, self.size), self.lane * stride + k
        column = k * self.case.length + self.lane
        if inward:
            move = For(k, (Store(tile[k], self.x[row]),), binding=Binding.TRANSPOSE)
            return Alloc(tile), move, For(k, (Store(self.y[column], self.changed(tile[k])),))
        move = For(k, (Store(self.y[row], tile[k]),), binding=Binding.TRANSPOSE)
        return Alloc(tile), For(k, (Store(tile[k], self.changed(self.x[column])),)), move

    def own_table(self):
        table, k = Buffer(self.x.dtype, self.size), axis(self.size)
        fill = For(k, (Store(table[k], self.x[k * self.case.length + self.lane]),))
        change = Store(table[self.place(self.size)], self.x[self.lane])
        return Alloc(table), fill, change, Store(self.y[self.lane], self.changed(table[self.place(2)]))

    def repeated(self):
        left, held = Buffer(self.case.index, 1)[0], Buffer(self.y.dtype, 1)[0]
        start = Store(left, self.indices[self.lane]), Store(held, self.y[self.lane])
        trip = Check(left > 0), Store(left, left - 1), Store(held, self.changed(self.x[self.lane]))
        return Alloc(left.buffer), Alloc(held.buffer), *start, While(trip), Store(self.y[self.lane], held)


FORMS = {
    "contiguous": lambda c: c.copy(c.lane, c.lane),
    "broadcast": lambda c: c.copy(c.lane, 0),
    "reversed load": lambda c: c.copy(c.lane, c.lane.high - c.lane),
    "reversed store": lambda c: c.copy(c.lane.high - c.lane, c.lane),
    "strided load": lambda c: c.copy(c.lane, c.lane * c.size),
    "backward strided load": lambda c: c.copy(c.lane, (c.lane.high - c.lane) * c.size),
    "strided store": lambda c: c.copy(c.lane * c.size, c.lane),
    "repeated elements": lambda c: c.copy(c.lane, c.lane // c.size),
    "gather": lambda c: c.copy(c.lane, c.place(_ROOM)),
    "look-up": lambda c: c.copy(c.lane, c.place(min(c.size, c.case.width))),
    "look-up in two vectors": lambda c: c.copy(c.lane, c.place(c.case.width + 1 + c.size % c.case.width)),
    "scatter": lambda c: c.copy(c.place(_ROOM), c.lane),
    "scattered fold": lambda c: c.fold(c.place(_ROOM)),
    "fold across lanes": lambda c: c.fold(0),
    "argmax across lanes": _Loop.argmax,
    "dense rows in": lambda c: c.rows(0, True),
    "dense rows out": lambda c: c.rows(0, False),
    "spaced rows in": lambda c: c.rows(3, True),
    "spaced rows out": lambda c: c.rows(3, False),
    "table for each lane": _Loop.own_table,
    "while": _Loop.repeated,
}


def operations(dtype):
    """Each primitive on a type, and an elementary function that has a cold path."""
    unary, binary = "not", "add mul min max and or xor"
    if dtype.is_integer:
        unary, binary = "not neg abs popcount clz", binary + " sub div rem shl shr sar"
    elif dtype.is_float:
        unary, binary = "neg abs sqrt floor ceil trunc round_even sin", "add sub mul div min max copysign"
    found = {op: lambda a, b, op=op: apply(op, a) for op in unary.split()}
    found |= {op: lambda a, b, op=op: apply(op, a, b) for op in [*binary.split(), "eq", "ne", "lt", "le"]}
    found["select"] = lambda a, b: select(a < b, a, b)
    return found | ({"fma": lambda a, b: fma(a, b, a)} if dtype.is_float else {})


def program(case):
    c = _Loop(case)
    body = FORMS[case.form](c)
    if case.tail == "counted":
        body = (If(c.lane < clamp(convert(c.indices[0], INDEX), 1, case.length), body),)
    elif case.tail == "masked":
        body = (If(c.flags[c.lane], body),)
    return Program(
        (c.x, c.indices, c.flags), (c.y,), ((For(c.lane, body, binding=Binding.LANES, width=case.width),),)
    )


def _drawn(rng, **given):
    """A case with what is given, and all else by chance. Vectors are mostly as a schedule would have them."""
    host = given.get("host") or rng.choice(list(HOSTS))
    length = given.get("length") or rng.choice(LENGTHS)
    source = given.get("source") or rng.choice(ELEMENT_TYPES)
    widest = min(HOSTS[host].vector_bits // rng.choice([32, max(32, source.bits)]), 1 << length.bit_length())
    chance = {
        "form": rng.choice(list(FORMS)),
        "host": host,
        "length": length,
        "width": rng.choice([widest] * 6 + [2, 4, 8, 16]),
        "tail": rng.choice(["fixed", "fixed", "counted", "masked"]),
        "source": source,
        "target": rng.choice([source, rng.choice(ELEMENT_TYPES)]),
        "index": rng.choice([I32, *INDEX_TYPES]),
        "operation": rng.choice(["none", "none", rng.choice(list(operations(_computed(source))))]),
        "size": rng.choice([2, 3, 4, 5, rng.randint(6, 17)]),
    }
    return Case(**chance | given | {"host": host})


def _computed(dtype):
    return F32 if dtype.is_narrow else dtype


def cases(full, seed=0):
    rng = random.Random(seed)
    return [_drawn(rng, **given) for given in (*_combinations(full), *_operations(full), *_parts(full))]


def _combinations(full):
    """Every combination of the features in each of a few sets."""
    features = {
        "form": FORMS,
        "host": HOSTS,
        "length": LENGTHS,
        "width": (2, 4, 8, 16),
        "tail": ("fixed", "counted", "masked"),
        "source": ELEMENT_TYPES,
        "target": ELEMENT_TYPES,
        "index": INDEX_TYPES,
    }
    more = "form host source", "form length width", "form index tail", "source target host", "source length"
    for names in map(str.split, more if full else ("form host", "source target")):
        for values in itertools.product(*[features[name] for name in names]):
            yield dict(zip(names, values, strict=True))


def _operations(full):
    for source in ELEMENT_TYPES if full else (I64, U64, F32):
        for operation in operations(_computed(source)):
            for host in ("znver4", "haswell", "generic") if full else [None]:
                yield {"form": "contiguous", "source": source, "operation": operation, "host": host}


def _parts(full):
    """Part of a vector in each length: of a look-up, where LLVM is frail, and of narrow products."""
    for index, length in itertools.product(INDEX_TYPES, range(1, 16) if full else (3, 5, 9)):
        for source in (I32, F32, I64, F64) if full else (F32, F64):
            host = ("znver4", "skylake-avx512", "haswell")[(length + source.is_float) % 3]
            yield {
                "form": "look-up",
                "tail": "fixed",
                "host": host,
                "index": index,
                "length": length,
                "source": source,
            }
    for source, width in (I16, 32), (I8, 32), (I8, 64):
        narrow = {"source": source, "target": source, "width": width}
        for length in range(width // 2 + 1, width + 1, 1 if full else 15):
            yield narrow | {"form": "contiguous", "length": length, "tail": "fixed", "host": "znver4"}
        for form in list(FORMS)[:12] if full else ():
            yield narrow | {"form": form, "length": width + 5, "host": "sapphirerapids"}


def compiled(case):
    """The case's LLVM text, once LLVM has compiled it."""
    text = cpu_codegen.emit(program(case), HOSTS[case.host]).llvm
    llvm.emit_object(text, HOSTS[case.host])
    return text


def dots():
    """The LLVM text of each dot instruction on each host that has it, which must compile to just that."""
    names = {BYTES: "vpdpbusd", HALVES: "vpmaddwd|vpdpwssd", BFLOATS: "vdpbf16ps"}
    for dot, width, cpu in itertools.product(DOTS, (4, 8, 16), HOSTS.values()):
        if has_instruction(dot, width, cpu):
            print(dot, width, cpu.model, flush=True)
            lane, words, sums = axis(width), Buffer(U32, width + 1), Buffer(dot.total, width)
            fold = Fold((sums[lane],), (words[width], words[lane]), dot.combiner(is_instruction=True))
            loop = For(lane, (fold,), binding=Binding.LANES, width=width)
            text = cpu_codegen.emit(Program((words,), (sums,), ((loop,),)), cpu).llvm
            assert re.search(names[dot], llvm.emit_assembly(text, cpu)["run"])
            yield text


def main(full):
    reached = {form for text in dots() for form in forms.used(text)}
    for case in cases(full):
        print(case, flush=True)
        reached |= forms.used(compiled(case))
    assert {op for op, _, _ in reached} == forms.OPERATIONS, forms.OPERATIONS - {op for op, _, _ in reached}
    assert {element for _, _, element in reached} == forms.ELEMENTS
    assert {length for _, length, _ in reached} >= set(range(1, 65) if full else forms.WIDTHS)
