"""jaxlib's calls of LAPACK and BLAS, made from the kernel to SciPy's routines.

JAX's own lowering surrounds them, and turns an `info` that is not 0 into NaN. A routine takes a matrix column
by column, with the parts of a complex number side by side: views on the way in and out arrange that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxlib.mlir import ir

from cinnjax import libraries
from cinnjax.errors import Declined
from cinnjax.importer.builder import Builder, Indices, Tensor, imports
from cinnjax.importer.complexes import apart, together
from cinnjax.importer.externs import extern
from cinnjax.importer.reader import Op
from cinnjax.importer.reductions import reduce
from cinnjax.importer.views import pad, transpose
from cinnjax.ir import combiners
from cinnjax.ir.dtypes import BOOL, F32, F64, I32, DType
from cinnjax.ir.expr import Expr, apply, const, select
from cinnjax.ir.folding import FALSE, TRUE
from cinnjax.ir.graph import Compute
from cinnjax.ir.index import Shape
from cinnjax.ir.routines import Argument, Array, Intent, Routine
from cinnjax.policy import lapack as policy
from cinnjax.policy.lapack import BLOCK

Parts = Sequence[Tensor]
"""A real array, or the real and imaginary parts of a complex one."""

_INFO = Array(Intent.OUT, I32, ())


@dataclass(frozen=True, slots=True)
class _Call:
    """`name` is the routine's, without the `letter` for its type."""

    b: Builder
    op: Op
    letter: str
    name: str
    batch: Shape

    @property
    def dtype(self) -> DType:
        return F32 if self.letter in "sc" else F64

    @property
    def is_complex(self) -> bool:
        return self.letter in "cz"

    def flag(self, name: str) -> bytes:
        return bytes([ir.IntegerAttr(ir.DictAttr(self.op["mhlo.backend_config"])[name]).value])

    def array(self, intent: Intent, *shape: int) -> Array:
        """Of the routine's own type."""
        return Array(intent, self.dtype, (*shape[::-1], *[2] * self.is_complex))

    def reals(self, count: int) -> Array:
        return Array(Intent.OUT, self.dtype, (count,))

    def workspace(self, count: int) -> tuple[Array, int]:
        return self.array(Intent.OUT, count), count

    def stored(self, x: Parts) -> Tensor:
        turned = [self.turned(part) for part in x]
        return together(self.b, *turned) if self.is_complex else turned[0]

    def loaded(self, x: Tensor) -> list[Tensor]:
        return [self.turned(part) for part in (apart(self.b, x) if self.is_complex else [x])]

    def turned(self, x: Tensor) -> Tensor:
        rank = len(self.batch)
        return transpose(self.b, x, (*range(rank), *reversed(range(rank, len(x.shape)))))

    def run(self, sides: Shape, operands: Sequence[Tensor], *arguments: Argument) -> list[Tensor]:
        """An integer is passed by reference. `sides` are the rows, columns and steps, for the policy."""
        if max(x for x in arguments if isinstance(x, int)) > I32.limits[1]:
            raise Declined(f"a workspace of {self.name} is too large for LAPACK's integers")
        passed = tuple(np.int32(x).tobytes() if isinstance(x, int) else x for x in arguments)
        words = self.dtype.bytes // 4 * (4 if self.is_complex else 1)
        cost = policy.instructions(sides, words)
        is_threaded = self.name != "trsm" and policy.is_threaded(math.prod(sides), math.prod(self.batch))
        bracket = None if is_threaded else ("cinnjax_confine_blas", "cinnjax_release_blas")
        routine = Routine(f"scipy_{self.letter}{self.name}", passed, cost, is_threaded, bracket)
        return extern(self.b, routine, self.batch, *operands)

    def failing(self, info: Tensor, is_bad: Tensor) -> Tensor:
        return self.b.map(lambda code, bad: select(bad, 1, code), info, is_bad)

    def any(self, extents: Shape, test: Callable[[Indices], Expr]) -> Tensor:
        """For each item."""
        item = lambda at, taps: [test(at + taps)]
        return reduce(self.b, self.batch, extents, item, [FALSE], combiners.simple("or", BOOL))[0]

    def finite(self, a: Parts, is_read: Callable[[Expr, Expr], Expr]) -> tuple[Parts, Tensor]:
        """Zeros in place of each matrix with a NaN or an infinity, on which iterations may never end."""

        def is_bad(at: Indices) -> Expr:
            return is_read(*at[-2:]) & ~((abs(a[0][at]) < math.inf) & (abs(a[-1][at]) < math.inf))

        def cleared(x: Tensor) -> Tensor:
            return self.b.compute(x.shape, lambda at: select(bad[at[:-2]], 0, x[at]))

        bad = self.any(a[0].shape[-2:], is_bad)
        return [*map(cleared, a)], bad


def _potrf(c: _Call, a: Parts) -> Parts:
    """Not every LAPACK counts a NaN as a failure."""
    n = a[0].shape[-1]
    x, info = c.run((n, n, n // 6), [c.stored(a)], c.flag("uplo"), n, c.array(Intent.INOUT, n, n), n, _INFO)
    factor = c.loaded(x)
    has_nan = c.any((n,), lambda at: apply("ne", *[factor[0][(*at, at[-1])]] * 2))
    return [*factor, c.failing(info, has_nan)]


def _getrf(c: _Call, a: Parts) -> Parts:
    m, n = a[0].shape[-2:]
    arguments = m, n, c.array(Intent.INOUT, m, n), m, Array(Intent.OUT, I32, (min(m, n),)), _INFO
    x, pivots, info = c.run((m, n, min(m, n) // 3), [c.stored(a)], *arguments)
    return [*c.loaded(x), pivots, info]


def _trsm(c: _Call, a: Parts, b: Parts) -> Parts:
    """Always from the left, where each right-hand side is contiguous and threads can share them.

    X A = B is A' X' = B'. A real triangle that is stored already is read where it is, as its own transpose.
    """
    k, is_left, trans = a[0].shape[-1], c.flag("side") == b"L", c.flag("trans_x")
    is_lower, is_transposed = c.flag("uplo") == b"L", (trans != b"N") == is_left
    if trans == b"C":
        a = [a[0], *(c.b.map(operator.neg, part) for part in a[1:])]
    if c.is_complex or isinstance(a[0].node, Compute):
        triangle = c.stored(a)
    else:
        triangle, is_lower, is_transposed = a[0], not is_lower, not is_transposed
    flags = b"L", b"L" if is_lower else b"U", b"T" if is_transposed else b"N", c.flag("diag")

    sides, rank = c.stored(b if is_left else [*map(c.turned, b)]), len(c.batch)
    columns, one = sides.shape[rank], np.array([1, 0], c.dtype.numpy).tobytes()
    pieces = policy.solve_pieces(k, columns, math.prod(c.batch))
    n = -(-columns // pieces)
    shape = (*c.batch, pieces * n, *sides.shape[rank + 1 :])
    padded = pad(c.b, sides, const(0, c.dtype), shape, [0] * len(shape), [1] * len(shape))
    arguments = *flags, k, n, one, c.array(Intent.IN, k, k), k, c.array(Intent.INOUT, k, n), k
    (x,) = replace(c, batch=(*c.batch, pieces)).run((k, n, k // 2), [triangle, padded], *arguments)
    solved = c.loaded(c.b.view(x.reshape(shape), sides.shape, lambda at: at))
    return solved if is_left else [*map(c.turned, solved)]


def _geqrf(c: _Call, a: Parts) -> Parts:
    m, n = a[0].shape[-2:]
    arguments = m, n, c.array(Intent.INOUT, m, n), m, c.array(Intent.OUT, min(m, n)), *c.workspace(BLOCK * n)
    x, taus, *_ = c.run((m, n, 2 * min(m, n)), [c.stored(a)], *arguments, _INFO)
    return [*c.loaded(x), *c.loaded(taus)]


def _orgqr(c: _Call, a: Parts, taus: Parts) -> Parts:
    (m, n), k = a[0].shape[-2:], taus[0].shape[-1]
    arguments = m, n, k, c.array(Intent.INOUT, m, n), m, c.array(Intent.IN, k), *c.workspace(BLOCK * n), _INFO
    return c.loaded(c.run((m, n, 2 * k), [c.stored(a), c.stored(taus)], *arguments)[0])


def _syevd(c: _Call, a: Parts) -> Parts:
    n, uplo = a[0].shape[-1], c.flag("uplo")
    a, is_bad = c.finite(a, lambda row, column: row >= column if uplo == b"L" else row <= column)
    reals, integers = 1 + 6 * n + 2 * n * n, 3 + 5 * n
    # To apply the reflectors in blocks takes more than the least workspace.
    spaces: tuple[Argument, ...] = c.workspace(
        (n * (n + 2) if c.is_complex else reals) + BLOCK * (n + BLOCK + 1)
    )
    spaces += (c.reals(reals), reals) * c.is_complex + (Array(Intent.OUT, I32, (integers,)), integers)
    arguments = c.flag("mode"), uplo, n, c.array(Intent.INOUT, n, n), n, c.reals(n), *spaces, _INFO
    vectors, values, *_, info = c.run((n, n, 8 * n), [c.stored(a)], *arguments)
    return [*c.loaded(vectors), values, c.failing(info, is_bad)]


def _gesdd(c: _Call, a: Parts) -> Parts:
    """The workspaces are the largest that LAPACK's documentation asks for, with room for blocks."""
    (m, n), mode = a[0].shape[-2:], c.flag("mode")
    (short, long), (a, is_bad) = sorted((m, n)), c.finite(a, lambda row, column: TRUE)
    u, vt = {b"A": ((m, m), (n, n)), b"S": ((m, short), (short, n)), b"N": ((1, 1), (1, 1))}[mode]
    square = short * short * (mode != b"N")
    count = (2 if c.is_complex else 4) * square + 10 * short + BLOCK * (m + n + BLOCK + 1)
    reals = 7 * short + max(5 * square, 2 * square + 2 * long * short * (mode != b"N"))
    spaces: tuple[Argument, ...] = c.workspace(count)
    spaces += (c.reals(reals),) * c.is_complex + (Array(Intent.OUT, I32, (8 * short,)),)
    results = c.reals(short), c.array(Intent.OUT, *u), u[0], c.array(Intent.OUT, *vt), vt[0]
    arguments = mode, m, n, c.array(Intent.INOUT, m, n), m, *results, *spaces, _INFO
    x, values, left, right, *_, info = c.run((m, n, 12 * short), [c.stored(a)], *arguments)
    vectors = [*c.loaded(left), *c.loaded(right)]
    if mode == b"N":
        vectors = [c.b.full(result.shape, 0, c.dtype) for result in c.op.results[-1 - len(vectors) : -1]]
    return [*c.loaded(x), values, *vectors, c.failing(info, is_bad)]


_RULES: dict[str, Callable[..., Parts]] = {"potrf": _potrf, "getrf": _getrf, "trsm": _trsm, "geqrf": _geqrf}
_RULES |= {"orgqr": _orgqr, "ungqr": _orgqr, "syevd": _syevd, "heevd": _syevd, "gesdd": _gesdd}


def _routine(op: Op) -> str | None:
    """The name in LAPACK of a custom call that has a rule here."""
    library, _, rest = ir.StringAttr(op["call_target_name"]).value.partition("_")
    name, _, suffix = rest.partition("_")
    return name if (library, suffix) == ("lapack", "ffi") and name[1:] in _RULES else None


@imports("custom_call")
def _custom_call(b: Builder, op: Op, *parts: Tensor) -> Parts:
    name = _routine(op)
    if not name or not b.is_cpu or not all(x.size for x in parts) or not libraries.has(f"scipy_{name}"):
        raise Declined(f"{op.raw.name} to {op['call_target_name']} is not supported")
    call = _Call(b, op, name[0], name[1:], parts[0].shape[:-2])
    step = 1 + call.is_complex
    return _RULES[call.name](call, *[parts[n : n + step] for n in range(0, len(parts), step)])
