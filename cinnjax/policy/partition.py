"""What the partition copies, embeds and cuts. These change speed and compile time, never results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from cinnjax.jax_ir import catalogue
from cinnjax.jax_ir.jaxprs import CONTROL_FLOW, dtype, elements, shape, size_in_bytes, update

# A write is small if it changes at most 1/this of an array of over so many elements.
_SPARSITY, LARGE_ARRAY = 8, 4096

# A constant up to this size is compiled into its groups, where it can fold. A larger one is an input, so that
# it is neither hashed nor copied, and groups that differ only in its values share their code.
_EMBEDDED_ELEMENTS = 256

# Constants up to this size are merged if their values are equal, and larger ones if they are one object.
COMPARED_ELEMENTS = 1 << 16

# A slice is followed back through at most so many views and joins, which keeps the clean-up linear.
FOLDED_VIEWS = 64

# The most equations that are copied into each group that needs their result, to save storing it.
COPIED_EQUATIONS = 16

# An equation sinks to the group that uses it if its operands, then stored in its place, are under so many
# times its size.
SINKING_GROWTH = 1.5

# A group is cut into pieces of at most so many equations and results. A call may overwrite as many inputs as
# it may have results: XLA's compile time grows with the cube of their number.
PIECE_EQUATIONS = 2_000
PIECE_RESULTS = 256
CUT_BYTES = 64 << 20  # no cut stores a larger array, unless the group reads or returns one as large
HANDOVER_BYTES = 256  # what passing any value from one call to another costs

# Equal parts of a group become pieces if that spares compiling so many equations, and adds at most this share
# to their time.
SAVED_EQUATIONS, _REPEAT_SHARE = 40, 0.02

# An array of so many bytes is made again if so many products lie between it and a use. What it is made from
# must be so many times smaller.
RECOMPUTED_BYTES, _PRODUCTS_BETWEEN, _SMALLER = 64 << 20, 3, 8

# A loop with more equations than this, or a piece that could not be cut below it, would compile for too long.
UNCUT_EQUATIONS = 10_000


def is_small_write(eqn: JaxprEqn, times: int = 1) -> bool:
    """Whether `eqn`, run so many times, changes so little of an array that a copy would cost far more."""
    if (written := update(eqn)) is None:
        return False
    return elements(eqn.invars[0]) > max(_SPARSITY * times * elements(written), LARGE_ARRAY)


def cuts_at_periods(saved_equations: int, cut_seconds: float, piece_seconds: float) -> bool:
    return saved_equations >= SAVED_EQUATIONS and cut_seconds < _REPEAT_SHARE * piece_seconds


def is_kept_long(array: Var, products_between: int) -> bool:
    return products_between >= _PRODUCTS_BETWEEN and size_in_bytes(array) >= RECOMPUTED_BYTES


def is_small_beside(size: int, array: Var) -> bool:
    return _SMALLER * size <= size_in_bytes(array)


def recomputes(recipe: Sequence[JaxprEqn], inputs: Sequence[Var], array: Var) -> bool:
    """One product at most is repeated. It is thin, as its operands are small beside its result."""
    products = sum(eqn.primitive.name in catalogue.PRODUCTS for eqn in recipe)
    is_straight = not any(eqn.primitive.name in CONTROL_FLOW for eqn in recipe)
    return products <= 1 and is_straight and is_small_beside(sum(map(size_in_bytes, inputs)), array)


def is_large_constant(constant: JaxprEqn) -> bool:
    return elements(constant.outvars[0]) > _EMBEDDED_ELEMENTS


def multiplies_after_loop(product: JaxprEqn) -> bool:
    """Whether a product's operands are better stacked than its result added to a sum on every trip.

    A narrow float's sum is rounded on every trip, and stays in its loop.
    """
    (result,), (batch, _) = product.outvars, product.params["dimension_numbers"][1]
    is_large = elements(result) > LARGE_ARRAY * math.prod(shape(result)[: len(batch)])
    return is_large and dtype(result).itemsize >= 4 and sum(map(elements, product.invars)) < elements(result)
