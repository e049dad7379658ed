"""Views, gathers and updates, and random numbers, which are functions of an index too."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from tests.ops.case import case, grad_of, indices, within
from tests.ops.elementwise import DTYPES
from tests.support import WILD, bf16, f32, f64, i32
from tests.support import whole_numbers as whole

CUBE, TABLE = whole(5, 7, 37), whole(7, 19)


def _views():
    views = {
        "broadcast": lambda x: x[:, :1] * x[0] + x[..., 3:4],
        "iota": lambda x: x + lax.broadcasted_iota(f32, x.shape, 1) * jnp.arange(37),
        "reshape that merges": lambda x: x.reshape(35, 37) + 1,
        "reshape across axes": lambda x: (x + x[0]).reshape(37, 5, 7).sum(1),
        "transpose": lambda x: x.transpose(2, 0, 1) + 1,
        "transpose then reshape": lambda x: x.T.reshape(7, -1) + 1,
        "slices": lambda x: x[1:, :-1, 2::3] - x[:-1, 1:, 1::3],
        "reverse": lambda x: x[::-1, :, ::-1] * x,
        "pad": lambda x: jnp.pad(x + 1, ((0, 1), (2, 0), (3, 17)), constant_values=4),
        "interior and negative pad": lambda x: lax.pad(
            x + 1, x[0, 0, 0], [(-1, 1, 0), (1, -2, 1), (-3, 2, 2)]
        ),
        "pad modes": lambda x: [jnp.pad(x[0], 3, mode) + 1 for mode in ("edge", "reflect", "wrap")],
        "concatenate": lambda x: [
            jnp.concatenate([x, x[:1] * 2, -x]),
            jnp.concatenate([x[..., :3], x + 1], 2),
        ],
        "stack": lambda x: jnp.stack([x, x * 2, -x], -1),
        "split": lambda x: [part * 2 for part in jnp.split(x, [3, 20], 2)],
        "roll": lambda x: jnp.roll(x, (1, -2), (1, 2)) + jnp.roll(x, 11),
        "tile and repeat": lambda x: jnp.tile(x, (2, 1, 2)) + jnp.repeat(jnp.repeat(x, 2, 0), 2, 2),
        "triangle and diagonal": lambda x: (jnp.tril(x, 1), jnp.diagonal(x, 2, 1, 2) + 1),
        "stencil": lambda x: sum(
            jnp.pad(x, 1)[1:-1, i : i + 7, j : j + 37] for i in range(3) for j in range(3)
        ),
        "gradient of slices": grad_of(lambda x: x[1::2, ::-1, 5:30:4] * x[:2, :, :7]),
    }
    yield from (case(name, fn, CUBE) for name, fn in views.items())
    yield case("large transpose", lambda x: x.T + 1, whole(517, 263))
    for dtype in DTYPES:
        moves = lambda x: (
            x.T,
            jnp.concatenate([x[:, ::-1], x[:, ::2]], 1),
            jnp.pad(x, 1),
            x.reshape(-1, 4).T,
        )
        yield case(f"moves of {dtype}", moves, whole(20, 67, dtype=i32).astype(dtype))
    for start in (-2, 3, 99):
        window = lambda x, i: (lax.dynamic_slice(x * 2, (i, 1, i), (2, 5, 17)), jnp.roll(x, i, 2))
        yield case(f"dynamic slice at {start}", window, CUBE, i32(start))


def _gathers():
    for mode in ("clip", "fill", "promise_in_bounds"):
        at = indices(-7, 7, 37) if mode == "promise_in_bounds" else np.tile(WILD, 3)
        take = lambda x, i, m=mode: [(x + 1).at[key].get(mode=m) for key in (i, (..., i), (i, i[::-1]))]
        yield case(f"gather, {mode}", take, TABLE, at)
    for dtype in DTYPES:
        yield case(
            f"gather from {dtype}",
            lambda x, i: jnp.take(x, i),
            TABLE.astype(i32).astype(dtype),
            np.tile(WILD, 3),
        )
    for dtype in (np.int8, np.uint8, np.uint32, np.int64):
        yield case(f"gather by {dtype.__name__}", lambda x, i: x[i] * 2, TABLE, WILD.astype(dtype))
    yield case("take_along_axis", lambda x, i: jnp.take_along_axis(x, i, 1), CUBE, indices(-9, 9, 5, 3, 37))
    windows = jax.vmap(lambda row, i: lax.dynamic_slice(row, (i,), (4,)))
    yield case("batched dynamic slice", windows, TABLE, indices(-3, 25, 7))
    yield case("gather of a gather", lambda x, i: x[i[i]].sum(0), TABLE, indices(0, 7, 37))
    yield case("searchsorted", jnp.searchsorted, np.sort(whole(19)), whole(67, seed=1))


def _updates():
    at = np.r_[WILD, indices(0, 7, 27)]
    for op in ("add", "multiply", "min", "max"):
        for mode in ("clip", "drop"):
            rows = lambda x, i, u, op=op, mode=mode: getattr((x + 1).at[i], op)(u * 3, mode=mode) - 1
            yield case(f"scatter {op}, {mode}", rows, TABLE.astype(i32), at, whole(37, 19, dtype=i32))
    for dtype in DTYPES:
        x, u = (whole(n, dtype=i32).astype(dtype) for n in (7, 37))
        other = "min" if dtype.kind == "b" else "add"
        scatters = lambda x, i, u, other=other: (x.at[i].max(u), getattr(x.at[i], other)(u))
        yield case(f"scatter into {dtype}", scatters, x, at, u)
    unique = i32([5, -7, 3, 99, 1])
    yield case("set rows", lambda x, i: (x * 2).at[i].set(x[:5] + 1), TABLE, unique)
    yield case("set columns", lambda x, i: x.at[:, i].set(-1.0, unique_indices=True), TABLE, unique)
    yield case("set a strided slice", lambda x: x.at[1::2, 3:30:5].set(x[:3, :4] * 2), TABLE)
    yield case("apply", lambda x, i: x.at[i].apply(jnp.square), TABLE, unique)
    yield case("add at points", lambda x, i: x.at[i, i[::-1]].add(1.0), TABLE, at)
    yield case("batched scatter", jax.vmap(lambda x, i: x.at[i].add(2.0)), TABLE, indices(-3, 25, 7, 5))
    yield case("gather gradient", grad_of(lambda x, i: x[i]), TABLE, at)
    yield case("bincount", lambda i: jnp.bincount(i, length=37), indices(0, 40, 100_003))
    for order, ids in [("any", indices(-1, 132, 20_011)), ("sorted", np.sort(indices(0, 131, 20_011)))]:
        segments = lambda x, i, s=order == "sorted": jax.ops.segment_sum(x * 2, i, 131, indices_are_sorted=s)
        yield case(f"large segment sum, {order} order", segments, whole(20_011, 19), ids)
    for start in (-2, 1, 99):
        update = lambda x, i: lax.dynamic_update_slice(x + 1, x[:2, :3, :17] * 2, (i, 2, i)) * 3
        yield case(f"dynamic update at {start}", update, CUBE, i32(start))


def _random():
    key_data = lambda keys: [random.key_data(key) for key in keys]
    exact = {
        "bits": lambda key: [random.bits(key, (5, 37), dtype) for dtype in (np.uint8, np.uint16, np.uint32)],
        "split and fold_in": lambda key: key_data([random.split(key, 19), random.fold_in(key, 7)]),
        "uniform": lambda key: [random.uniform(key, (131,), dtype) for dtype in (f32, bf16, np.float16)],
        "one number": random.uniform,
        "randint": lambda key: random.randint(key, (7, 19), -5, 1000),
        "bernoulli, summed": lambda key: random.bernoulli(key, 0.3, (67, 131)).sum(1),
        "batched keys": lambda key: jax.vmap(lambda k: random.bits(k, (3,)))(random.split(key, 37)),
        "short permutation": lambda key: random.permutation(key, 11),
        "categorical": lambda key: random.categorical(key, jnp.arange(7.0) / 4, shape=(37,)),
    }
    rounded = {
        "normal": lambda key: random.normal(key, (7, 37)),
        "exponential": lambda key: random.exponential(key, (131,)),
        "truncated normal": lambda key: random.truncated_normal(key, -1, 2, (131,)),
    }
    seeded = lambda draw: lambda seed: draw(random.key(seed))
    yield from (case(name, seeded(draw), i32(3)) for name, draw in exact.items())
    yield from (
        case(name, seeded(draw), i32(3), compare=within(2e-5, 2e-6)) for name, draw in rounded.items()
    )
    wide = lambda key: (random.bits(key, (37,), np.uint64), random.uniform(key, (37,), f64))
    yield case("64 bits", seeded(wide), np.int64(2**40 + 3))


FAMILIES = {
    "views": list(_views()),
    "gathers": list(_gathers()),
    "updates": list(_updates()),
    "random": list(_random()),
}
