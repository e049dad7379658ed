"""Scalar expressions: the one language of array elements, indices and elementary functions.

Expressions are interned, so equal ones are the same object and a DAG is never walked as a tree.

    leaves      const, axis (a loop variable), param (a `Function`'s argument)
    arithmetic  add sub mul div rem neg abs min max
    floats      fma sqrt floor ceil trunc round_even copysign
    bits        and or xor not shl shr (logical) sar (arithmetic) popcount clz
    others      eq ne lt le, select, convert, bitcast, rare, and the names in `ELEMENTARY`
    dots        dot_i8 dot_i16 dot_bf16 (see `dots.py`)
    indices     linear floordiv mod clamp (see `index.py`)
    memory      load

Each means what it does in StableHLO under XLA: integers wrap, division by zero and over-wide shifts
are defined, casts to integers saturate, and `min` and `max` pass NaN on.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from cinnjax.ir.dtypes import BOOL, INDEX, UNSIGNED, DType

if TYPE_CHECKING:
    from cinnjax.ir.buffers import Buffer

ELEMENTARY = frozenset(
    """exp exp2 expm1 log log2 log1p sin cos tan asin acos atan2 sinh cosh tanh erf erfc pow cbrt rsqrt
    logistic""".split()
)

Attribute: TypeAlias = "int | str | Buffer | Function | tuple[int, int] | tuple[tuple[int, ...], int] | None"

# The field that shows each operation's attribute. A `linear` has two, and a `clamp`'s are its bounds.
_FIELDS = {"const": "literal", "axis": "name", "param": "position", "load": "buffer", "rare": "function"}
_FIELDS |= {"floordiv": "divisor", "mod": "divisor"}

_NO_AXES: frozenset[Expr] = frozenset()
_serials = itertools.count()


class Expr:
    """A node of an expression DAG. Make one with `build` or the functions below, and never change it.

    `axes` holds the loop variables that it depends on. An index lies in `low <= value <= high`.
    Arithmetic and bitwise operators build expressions, and a Python number takes the other side's type.
    `==` stays identity. `attr` is for rebuilding a node; read it through the field of its operation.
    """

    __slots__ = "__weakref__ args attr axes dtype high low op serial weights constant".split()
    __slots__ += list(dict.fromkeys(_FIELDS.values()))

    literal: int  # an integer's value, or a float's bits
    name: str
    position: int
    buffer: Buffer
    function: Function
    divisor: int
    weights: tuple[int, ...]
    constant: int

    def __init__(
        self, op: str, dtype: DType, args: tuple[Expr, ...], attr: Attribute, low: int, high: int
    ) -> None:
        self.op, self.dtype, self.args, self.attr = op, dtype, args, attr
        if op in _FIELDS:
            setattr(self, _FIELDS[op], attr)
        elif op == "linear":
            self.weights, self.constant = cast("tuple[tuple[int, ...], int]", attr)
        self.low, self.high, self.serial = low, high, next(_serials)
        axes = _NO_AXES
        for arg in args:
            if not arg.axes <= axes:
                axes = arg.axes if axes <= arg.axes else axes | arg.axes
        self.axes: frozenset[Expr] = axes

    def __hash__(self) -> int:
        return self.serial  # not the address, so that sets iterate alike in every run

    @property
    def extent(self) -> int:
        """The number of values that an axis takes."""
        return self.high + 1

    @property
    def value(self) -> Any:
        """A constant as a NumPy scalar."""
        if self.dtype.is_float:
            return np.array(self.literal, UNSIGNED[self.dtype.bits].numpy).view(self.dtype.numpy)[()]
        return self.dtype.numpy.type(self.literal)

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, divisor: int) -> Expr:
        return build("floordiv", INDEX, (self,), divisor)

    def __mod__(self, divisor: int) -> Expr:
        return build("mod", INDEX, (self,), divisor)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Expr:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return apply("sar" if self.dtype.kind == "signed" else "shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the kernel runs")


Operand = Expr | int | float
Rule = Callable[[str, DType, tuple[Expr, ...], Any], Expr | None]

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_rules: dict[str, list[Rule]] = {}


def simplifies(*ops: str) -> Callable[[Rule], Rule]:
    """Registers a rule that returns a simpler expression with the very same bits, or None."""

    def register(rule: Rule) -> Rule:
        for op in ops:
            _rules.setdefault(op, []).append(rule)
        return rule

    return register


def intern(
    op: str, dtype: DType, args: tuple[Expr, ...], attr: Attribute, low: int = 0, high: int = 0
) -> Expr:
    """The one node of this form, unsimplified."""
    key = (op, dtype, attr, *[arg.serial for arg in args])
    found = _interned.get(key)
    if found is None:
        found = _interned.setdefault(key, Expr(op, dtype, args, attr, low, high))
    return found


def build(op: str, dtype: DType, args: tuple[Expr, ...], attr: Attribute = None) -> Expr:
    for rule in _rules.get(op, ()):
        simpler = rule(op, dtype, args, attr)
        if simpler is not None:
            return simpler
    return intern(op, dtype, args, attr)


def const(value: Any, dtype: DType = INDEX) -> Expr:
    """A float rounds to `dtype`; an integer wraps."""
    if dtype is INDEX:
        return intern("const", dtype, (), int(value), int(value), int(value))
    if dtype.is_float:
        with np.errstate(over="ignore"):
            bits = np.array(value, dtype.numpy).view(UNSIGNED[dtype.bits].numpy)
        return intern("const", dtype, (), int(bits))
    low, high = dtype.limits
    return intern("const", dtype, (), (int(value) - low) % (high - low + 1) + low)


def axis(extent: int, name: str = "i") -> Expr:
    """A new loop variable, 0 <= i < extent. `name` is for printing."""
    made = Expr("axis", INDEX, (), name, 0, extent - 1)
    made.axes = frozenset([made])
    return made


def param(position: int, dtype: DType) -> Expr:
    return intern("param", dtype, (), position)


def apply(op: str, *operands: Operand) -> Expr:
    """An operation whose operands all have one type."""
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    args = tuple([x if isinstance(x, Expr) else const(x, dtype) for x in operands])
    assert all(arg.dtype is dtype for arg in args), f"{op} of {[arg.dtype for arg in args]}"
    return build(op, BOOL if op in ("eq", "ne", "lt", "le") else dtype, args)


def select(condition: Expr, yes: Operand, no: Operand) -> Expr:
    dtype = next(x.dtype for x in (yes, no) if isinstance(x, Expr))
    yes, no = (x if isinstance(x, Expr) else const(x, dtype) for x in (yes, no))
    assert condition.dtype is BOOL and yes.dtype is no.dtype
    return build("select", dtype, (condition, yes, no))


def convert(x: Expr, dtype: DType) -> Expr:
    return build("convert", dtype, (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    return build("bitcast", dtype, (x,))


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


@dataclass(frozen=True, slots=True)
class Function:
    """Expressions of `param`s: a reduction's combiner, or a cold path that is compiled out of line."""

    name: str
    params: tuple[Expr, ...]
    results: tuple[Expr, ...]


def rare(condition: Expr, usual: Expr, cold: Function, *args: Expr) -> Expr:
    """`cold(*args)` where `condition` holds and `usual` elsewhere. It is called only if a lane needs it."""
    return build("rare", usual.dtype, (condition, usual, *args), cold)


def walk(roots: Iterable[Expr], known: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each node once, after its arguments, without recursion. It does not enter nodes that are `known`."""
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node.serial not in seen and not (known and known(node)):
            seen.add(node.serial)
            stack.append((node, True))
            stack.extend([(arg, False) for arg in reversed(node.args)])
