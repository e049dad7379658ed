"""CINN's operator set as a JAX user spells it, each operator between a producer and a consumer."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.ops.case import case, indices, within
from tests.support import f32, i32, normal
from tests.support import whole_numbers as whole


def _among_neighbours(fn):
    return lambda x, *rest: fn(x + 1, *rest) * 2


def _binary(a, b):
    size = abs(b) + 1
    return a + b - a * b + jnp.maximum(a, b) - jnp.minimum(a, b) + a % size + a // size + (a < b)


def _lookup_table(table, ids):
    return jnp.where((ids == 2)[..., None], 0, table[ids])


def _operators():
    # Each operator's arguments, and then the same with rank 0 wherever that has a meaning.
    operators = {
        "broadcasting binary": (_binary, (whole(3, 1, 19), whole(5, 1)), (f32(7), f32(-3))),
        "binary with a scalar": (_binary, (whole(19), f32(2)), (f32(7), whole(19))),
        "broadcast_to": (lambda x: jnp.broadcast_to(x, (3, 5, 19)), (whole(5, 1),), (f32(7),)),
        "isclose": (jnp.isclose, (whole(5, 19), whole(19, seed=1) + 1e-6), (f32(2), f32(3.00001))),
        "gather_nd": (
            lambda x, i: x[i[..., 0], i[..., 1]],
            (whole(5, 7, 19), indices(-5, 5, 3, 11, 2)),
            (whole(5, 7), i32([4, -2])),
        ),
        "logical right shift": (
            lax.shift_right_logical,
            (whole(37, dtype=i32), indices(0, 40, 37)),
            (i32(-77), i32(3)),
        ),
        "lookup_table": (_lookup_table, (whole(7, 19), indices(0, 7, 3, 11)), (whole(7, 19), i32(2))),
        "one_hot": (lambda i: jax.nn.one_hot(i, 19), (indices(-3, 22, 5, 7),), (i32(4),)),
        "reciprocal": (jnp.reciprocal, (whole(5, 19),), (f32(2),)),
    }
    for name, (fn, arrays, scalars) in operators.items():
        yield case(name, _among_neighbours(fn), *arrays)
        yield case(f"{name}, rank 0", _among_neighbours(fn), *scalars)
    for method in ("nearest", "bilinear", "bicubic"):
        for antialias in (False, True):
            resize = lambda x, m=method, a=antialias: jax.image.resize(x, (2, 29, 7, 3), m, a)
            name = f"resize {method}{', antialiased' * antialias}"
            yield case(name, _among_neighbours(resize), normal(2, 11, 19, 3), compare=within(2e-5, 2e-5))


OPERATORS = list(_operators())
