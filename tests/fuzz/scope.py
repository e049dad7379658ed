"""The body of a function being generated, and the means to keep its arithmetic exact.

Floats hold whole numbers, and each has a bound that stays within its significand. So sums and products are
exact in any order, contracted or not, and any difference from the reference is a fault.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from random import Random

import jax
import jax.numpy as jnp

from tests.fuzz.program import IMPORTS, Input, Statement, Value, function, kind_of, listed, names_in

SMALL = 9
MOST_ELEMENTS = 300_000
# Of an array inside loops and batches, counted once for every trip and item.
MOST_VISITS = 1_500_000


class Rejected(Exception):
    """The operation does not suit its operands, or could not be kept exact and small."""


def require(condition):
    if not condition:
        raise Rejected


def exact_up_to(dtype):
    return 2 ** (jnp.finfo(dtype).nmant + 1) if kind_of(dtype) == "f" else math.inf


@dataclass
class Scope:
    """`repeats` counts the trips and items around this body. In a `linear` one no bound may be lowered."""

    rng: Random
    dtypes: list[str]
    extents: list[int]
    special_floats: bool
    inputs: list[Input] = field(default_factory=list)
    serial_numbers: itertools.count = field(default_factory=itertools.count)
    values: list[Value] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    repeats: int = 1
    depth: int = 0
    linear: bool = False

    def inner(self, parameters, repeats=1, linear=False):
        return dataclasses.replace(
            self,
            values=[*self.values, *parameters],
            statements=[],
            repeats=self.repeats * max(repeats, 1),
            depth=self.depth + 1,
            linear=linear,
        )

    # Choices

    def chance(self, percent):
        return self.rng.randrange(100) >= 100 - percent

    def choose(self, *options):
        return self.rng.choice(options)

    def axis(self, value):
        require(value.rank)
        return self.rng.randrange(value.rank)

    def extent(self, most=math.inf):
        return self.choose(*[extent for extent in self.extents if extent <= most] or [1])

    def shape(self, ranks=(2, 1, 3, 2, 2, 3, 1, 0, 4)):
        shape = []
        for _ in range(self.choose(*ranks)):
            shape.append(self.extent(self.room() // max(math.prod(shape), 1)))
        return tuple(shape)

    def room(self):
        return min(MOST_ELEMENTS, MOST_VISITS // self.repeats)

    def pick(self, suits=lambda value: True):
        """A value in sight, most likely a recent one, so that operations form chains."""
        suitable = [value for value in reversed(self.values) if suits(value) and value.size <= self.room()]
        require(suitable)
        return suitable[0] if not self.chance(45) else self.choose(*suitable)

    # Statements

    def name(self):
        return f"v{next(self.serial_numbers)}"

    def parameter(self, shape, dtype, bound):
        return Value(self.name(), tuple(shape), dtype, bound)

    def input(self, shape, dtype, bound=SMALL, wild=None):
        require(math.prod(shape) <= self.room())
        if wild is None:
            wild = self.chance(30) and (kind_of(dtype) != "f" or self.special_floats)
        self.inputs.append(Input(self.parameter(shape, dtype, bound), wild))
        return self.inputs[-1].value

    def state(self, text, bounds):
        """Adds `text`, which assigns the names that key `bounds`. JAX finds their shapes and dtypes."""
        in_sight = {value.name: value for value in (*(entry.value for entry in self.inputs), *self.values)}
        operands = [in_sight[name] for name in sorted(names_in(text) & in_sight.keys())]
        untyped = tuple(Value(name, (), "", 0) for name in bounds)
        namespace = {}
        exec(IMPORTS + function("f", operands, [Statement(text, untyped)], listed(untyped)), namespace)
        try:
            types = jax.eval_shape(
                namespace["f"], *(jax.ShapeDtypeStruct(v.shape, v.dtype) for v in operands)
            )
        except NotImplementedError as lack:  # such as a rule to batch a window's initial value
            raise Rejected from lack
        results = []
        for (name, bound), result in zip(bounds.items(), types, strict=True):
            dtype = result.dtype.name
            require(result.size <= self.room() and bound <= exact_up_to(dtype) and not result.weak_type)
            results.append(
                Value(name, result.shape, dtype, max(bound, 1) if kind_of(dtype) == "f" else SMALL)
            )
        self.statements.append(Statement(text, tuple(results)))
        self.values += results
        return results

    def let(self, expression, bound=1):
        name = self.name()
        return self.state(f"{name} = {expression}", {name: bound})[0]

    # Making an operand suit

    def within(self, x, bound):
        """`x`, made smaller if it is a float that could exceed `bound`."""
        if x.kind != "f" or x.bound <= bound:
            return x
        require(bound >= 1 and not self.linear)
        k = min(int(bound), SMALL)
        smaller = (
            f"jnp.clip({x}, -{k}, {k})",
            f"jnp.fmod({x}, {k + 1})",
            f"({x}.astype('int32') % {k + 1}).astype({x.dtype!r})",
        )
        return self.let(self.choose(*smaller), k)

    def summable(self, x, terms):
        """`x` as numbers of which any `terms` have an exact sum."""
        if x.kind == "b" or terms > exact_up_to(x.dtype):
            x = self.cast(x, "int32" if x.kind == "b" else "float32")
        return self.within(x, exact_up_to(x.dtype) / max(terms, 1))

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        if x.kind in "iu" and kind_of(dtype) == "f":
            return self.let(f"({x} % {SMALL + 1}).astype({dtype!r})", SMALL)
        x = self.within(x, exact_up_to(dtype))
        return self.let(f"{x}.astype({dtype!r})", x.bound)

    def fit(self, x, shape, dtype):
        """An array of this very shape and dtype, made from `x` if it has any elements."""
        shape = tuple(shape)
        if x.shape != shape:
            if broadcasts(x.shape, shape):
                x = self.let(f"jnp.broadcast_to({x}, {shape})", x.bound)
            elif x.size == math.prod(shape):
                x = self.let(f"{x}.reshape({shape})", x.bound)
            elif x.rank == len(shape) and all(a >= b for a, b in zip(x.shape, shape, strict=True)):
                x = self.let(f"{x}[{', '.join(f':{extent}' for extent in shape)}]", x.bound)
            elif x.size:
                x = self.let(f"jnp.resize({x}, {shape})", x.bound)
            else:
                return self.input(shape, dtype)
        return self.cast(x, dtype)

    def constant(self, shape, dtype):
        table = f"np.arange({math.prod(shape)}).reshape({shape}) * {self.choose(7, 3, 0)} % 10"
        return self.let(f"jnp.asarray(({table}).astype(jnp.dtype({dtype!r})))", SMALL)

    def operand(self, shape, dtype):
        """An array of this very shape and dtype: a constant, one in sight, an input, or one made to fit."""
        shape = tuple(shape)
        if math.prod(shape) <= 1000 and self.chance(12):
            return self.constant(shape, dtype)
        if any(value.shape == shape for value in self.values) and not self.chance(30):
            return self.cast(self.choose(*[v for v in self.values if v.shape == shape]), dtype)
        return self.fit(self.pick(), shape, dtype) if self.chance(35) else self.input(shape, dtype)

    def partner(self, x, dtype=None):
        """An array that broadcasts to the shape of `x`."""
        dtype = dtype or x.dtype
        if self.chance(35):
            shape = [1 if self.chance(50) else extent for extent in x.shape]
            return self.operand(shape[self.rng.randrange(x.rank + 1) :], dtype)
        return self.cast(self.choose(*[v for v in self.values if broadcasts(v.shape, x.shape)], x), dtype)

    def indices(self, shape, extent):
        """Indices for an axis of `extent`: most in range, some just outside, some as far out as can be."""
        if self.chance(40):
            computed = self.operand(shape, "int32")
            return self.let(f"{computed} * 7 % {extent + 2} - 1") if self.chance(60) else computed
        # JAX adds the extent to a negative index in the index's own type.
        dtype = self.choose("int32", "int32", "uint32", *[t for t in self.dtypes if t == "int64"])
        return self.input(shape, dtype, extent + 1, wild=self.chance(60))


def broadcasts(shape, target):
    return len(shape) <= len(target) and all(
        a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False)
    )
