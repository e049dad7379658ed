"""Index arithmetic, kept in a normal form so that equal positions are the same expression.

An index is a constant, an *atom*, or a `linear` sum of atoms. An atom is an axis, a `floordiv`, `mod` or
`clamp` of an index, or an integer from an array. Every index knows its bounds, and most rules rest on them.
The argument of a `floordiv` or `mod` is never negative.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cinnjax.ir.dtypes import BOOL, INDEX, U64, DType
from cinnjax.ir.expr import Expr, apply, build, const, convert, intern, simplifies, walk

Shape = tuple[int, ...]
Terms = dict[Expr, int]

ZERO = const(0)

_ARITHMETIC = ("linear", "floordiv", "mod", "clamp")

# A sum past this has its weights reduced before a `mod`, so that no chain of views overflows an index.
_LARGE = 1 << 31


def terms(index: Expr) -> tuple[Terms, int]:
    """The coefficient of each atom, and the constant."""
    if index.op == "linear":
        return dict(zip(index.args, index.weights, strict=True)), index.constant
    return ({}, index.literal) if index.op == "const" else ({index: 1}, 0)


def weighted_sum(parts: Sequence[tuple[Expr, int]], constant: int = 0) -> Expr:
    total: Terms = {}
    for part, weight in parts:
        if part.op == "const":
            constant += weight * part.literal
        elif part.op == "linear":
            constant += weight * part.constant
            for atom, coefficient in zip(part.args, part.weights, strict=True):
                total[atom] = total.get(atom, 0) + weight * coefficient
        else:
            total[part] = total.get(part, 0) + weight
    return linear(total, constant)


def linear(atoms: Mapping[Expr, int], constant: int = 0) -> Expr:
    kept = sorted([item for item in atoms.items() if item[1]], key=lambda item: item[0].serial)
    if not kept:
        return const(constant)
    if len(kept) == 1 and kept[0][1] == 1 and not constant:
        return kept[0][0]
    if (joined := _join_digits(kept)) is not None:
        return weighted_sum(joined, constant)
    low, high = _bounds(kept)
    args, coefficients = zip(*kept, strict=True)
    return intern("linear", INDEX, args, (coefficients, constant), low + constant, high + constant)


def _bounds(parts: Sequence[tuple[Expr, int]]) -> tuple[int, int]:
    low = high = 0
    for atom, weight in parts:
        low += weight * (atom.low if weight > 0 else atom.high)
        high += weight * (atom.high if weight > 0 else atom.low)
    return low, high


def _join_digits(parts: list[tuple[Expr, int]]) -> list[tuple[Expr, int]] | None:
    """4 * (x // 4) + x % 4 is x, and 4 * (x // 4 % 3) + x % 4 is x % 12."""
    for lower, weight in parts:
        if lower.op != "mod":
            continue
        for upper, other in parts:
            if other == weight * lower.divisor and upper.op in ("floordiv", "mod"):
                whole, quotient = lower.args[0], lower.args[0] // lower.divisor
                if upper.op == "mod" and upper.args[0] is quotient:
                    whole %= lower.divisor * upper.divisor
                elif upper is not quotient:
                    continue
                return [(whole, weight), *[p for p in parts if p[0] is not lower and p[0] is not upper]]
    return None


@simplifies("linear")
def _relinearise(op: str, dtype: DType, args: tuple[Expr, ...], attr: Any) -> Expr:
    return weighted_sum(list(zip(args, attr[0], strict=True)), attr[1])


@simplifies("add", "sub", "mul", "neg")
def _arithmetic(op: str, dtype: DType, args: tuple[Expr, ...], attr: Any) -> Expr | None:
    if dtype is not INDEX:
        return None
    if op == "neg":
        return weighted_sum([(args[0], -1)])
    a, b = args
    if op != "mul":
        return weighted_sum([(a, 1), (b, 1 if op == "add" else -1)])
    assert "const" in (a.op, b.op), "indices are linear"
    return weighted_sum([(b, a.literal) if a.op == "const" else (a, b.literal)])


def _divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that index = divisor * whole + rest, with the least rest in [0, divisor)."""
    atoms, constant = terms(index)
    rest = {atom: weight for atom, weight in atoms.items() if weight % divisor}
    whole = {atom: weight // divisor for atom, weight in atoms.items() if not weight % divisor}
    shift = (_bounds(list(rest.items()))[0] + constant) // divisor
    return linear(whole, shift), linear(rest, constant - shift * divisor)


def _common_factor(index: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """A factor f of the divisor with index = f * upper + lower and 0 <= lower < f."""
    if index.op != "linear":
        return None
    for factor in sorted({math.gcd(weight, divisor) for weight in index.weights} - {1}, reverse=True):
        upper, lower = _divide(index, factor)
        if lower.high < factor:
            return factor, upper, lower
    return None


@simplifies("floordiv")
def _floordiv(op: str, dtype: DType, args: tuple[Expr, ...], divisor: int) -> Expr:
    (index,) = args
    if divisor == 1:
        return index
    if index.low // divisor == index.high // divisor:
        return const(index.low // divisor)
    whole, rest = _divide(index, divisor)
    if rest.high < divisor:
        return whole
    if rest.op == "floordiv":
        return whole + rest.args[0] // (rest.divisor * divisor)
    if rest.op == "mod" and rest.divisor % divisor == 0:
        return whole + rest.args[0] // divisor % (rest.divisor // divisor)
    if found := _common_factor(rest, divisor):
        return whole + found[1] // (divisor // found[0])
    return whole + intern(op, INDEX, (rest,), divisor, 0, rest.high // divisor)


@simplifies("mod")
def _mod(op: str, dtype: DType, args: tuple[Expr, ...], divisor: int) -> Expr:
    rest = _divide(args[0], divisor)[1]
    if rest.high < divisor:
        return rest
    atoms, constant = terms(rest)
    opened = [
        (a.args[0] if a.op == "mod" and w * a.divisor % divisor == 0 else a, w) for a, w in atoms.items()
    ]
    if any(part is not atom for (part, _), atom in zip(opened, atoms, strict=True)):
        total = weighted_sum(opened, constant)
        if total.high - total.low > _LARGE:
            atoms, constant = terms(total)
            total = linear({atom: weight % divisor for atom, weight in atoms.items()}, constant)
        return total % divisor
    if found := _common_factor(rest, divisor):
        factor, upper, lower = found
        return upper % (divisor // factor) * factor + lower
    return intern(op, INDEX, (rest,), divisor, 0, divisor - 1)


def clamp(index: Expr, low: int, high: int) -> Expr:
    return build("clamp", INDEX, (index,), (low, high))


@simplifies("clamp")
def _clamp(op: str, dtype: DType, args: tuple[Expr, ...], attr: tuple[int, int]) -> Expr:
    (index,) = args
    low, high = (min(max(bound, attr[0]), attr[1]) for bound in (index.low, index.high))
    if low == high:
        return const(low)
    if (low, high) == (index.low, index.high):
        return index
    return intern(op, INDEX, index.args if index.op == "clamp" else args, (low, high), low, high)


@simplifies("lt", "le", "eq", "ne")
def _compare(op: str, dtype: DType, args: tuple[Expr, ...], attr: Any) -> Expr | None:
    a, b = args
    if a.dtype is not INDEX:
        return None
    gap = a - b
    if op in ("eq", "ne"):
        known = gap.op == "const" or gap.low > 0 or gap.high < 0
        return const((gap is ZERO) == (op == "eq"), BOOL) if known else None
    limit = int(op == "le")
    return const(gap.high < limit, BOOL) if gap.high < limit or gap.low >= limit else None


def from_integer(value: Expr) -> Expr:
    """An array's integer as an index. It may be anything, so it must be clamped before any arithmetic."""
    return convert(apply("min", value, (1 << 63) - 1) if value.dtype is U64 else value, INDEX)


def within(index: Expr, low: int, high: int) -> Expr:
    return (index >= low) & (index <= high)


def volume(axes: Iterable[Expr]) -> int:
    return math.prod(axis.extent for axis in axes)


def strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def ravel(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major offset of an element."""
    return weighted_sum(list(zip(indices, strides(shape), strict=True)))


def flatten(axes: Sequence[Expr]) -> Expr:
    """The number of an iteration of a nest over these axes."""
    return ravel(axes, [axis.extent for axis in axes])


def unravel(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(offset // stride % extent for stride, extent in zip(strides(shape), shape, strict=True))


def step(index: Expr, axis: Expr) -> float:
    """Roughly how far `index` moves when `axis` goes up by one. An index from an array may jump anywhere."""
    if axis not in index.axes:
        return 0
    if index.op == "linear" and all(atom is axis or axis not in atom.axes for atom in index.args):
        return abs(index.weights[index.args.index(axis)])
    steps: dict[Expr, float] = {axis: 1}
    for node in walk([index], lambda part: axis not in part.axes or part.op not in _ARITHMETIC):
        inner = [_step_of(arg, axis, steps) for arg in node.args]
        if node.op == "linear":
            steps[node] = sum(abs(weight) * move for weight, move in zip(node.weights, inner, strict=True))
        elif node.op == "floordiv":
            steps[node] = inner[0] / node.divisor
        else:
            steps[node] = min(inner[0], node.high - node.low)
    return _step_of(index, axis, steps)


def _step_of(index: Expr, axis: Expr, known: Mapping[Expr, float]) -> float:
    return known.get(index, math.inf if axis in index.axes else 0)
