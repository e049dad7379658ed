"""Operations with schedules of their own: matrix products, stencils, counted indices and wide windows."""

import math

from tests.fuzz.operations import operation
from tests.fuzz.scope import SMALL, require


def _finite(s, x):
    """Padding is multiplied by some convolutions and skipped by others, which shows only beside infinity."""
    return s.let(f"jnp.where(jnp.isfinite({x}), {x}, 0)", x.bound) if s.special_floats else x


@operation(4, linear=True)
def matrix_product(s, x):
    require(x.rank >= 2)
    x = s.cast(x, s.dtypes[0])
    x = s.let(f"{x}.mT", x.bound) if s.chance(25) else x
    terms = x.shape[-1]
    x = s.summable(x, terms * SMALL)
    columns = s.choose(x.shape[-2], terms, s.rng.randint(5, 200), s.extent(200))
    batch = x.shape[:-2] if s.chance(50) else ()
    swapped = s.chance(40)
    y = s.within(s.operand((*batch, *(terms, columns)[:: -1 if swapped else 1]), x.dtype), SMALL)
    require(x.size * columns * s.repeats <= 30_000_000)
    return s.let(f"{x} @ {y}{'.mT' * swapped}", terms * x.bound * y.bound)


# The types of a product's operands, and of its sums.
_PRODUCT_TYPES = [
    *[("float32", right, "float32") for right in ("float32", "float32", "float32", "float16", "int8")],
    *[("bfloat16", right, "float32") for right in ("bfloat16", "int8")],
    *[(left, "int8", "int32") for left in ("int8", "uint8", "int16")],
]

# An integer has no bound but that of its type.
_LARGEST_WEIGHT = 128


def _side(s, most):
    """Whole blocks, blocks and a short tail, or any length."""
    blocks = 16 * s.rng.randint(1, most // 16)
    return s.choose(blocks, blocks + s.choose(1, 2, 4, 9), s.rng.randint(2, most), s.rng.randint(2, 20))


def _matrix(s, shape, dtype):
    """An operand as a product may find it: stored, turned, looked up, joined, or scaled on the way."""
    rows, columns = shape
    stored = lambda *shape: s.within(s.operand(shape, dtype), SMALL)
    forms = [
        lambda: f"{stored(rows, columns)}",
        lambda: f"{stored(columns, rows)}.T",
        lambda: f"{stored(columns, rows)}.T * jnp.sign({stored(columns)})",
        lambda: f"{stored(rows + 1, 2 * columns)}[1:, ::{s.choose(2, -2)}]",
        lambda: f"{stored(50, columns)}.at[{s.indices((rows,), 50)}].get(mode='clip')",
        lambda: f"{stored(50, rows)}.at[{s.indices((columns,), 50)}].get(mode='clip').T",
        lambda: f"{stored(16)}[{s.input(shape, 'uint8')} % 16]",
        lambda: f"jnp.concatenate([{stored(rows, 1)}, {stored(rows, columns - 1)}], 1)",
    ]
    return s.let(s.choose(*forms[:2] * 2, *forms)(), SMALL)


@operation(3)
def layer(s, x):
    """A product that is large enough for blocks, their tails and panels, whatever the program's extents."""
    left, right, total = s.choose(*_PRODUCT_TYPES)
    m, k, n = _side(s, 300), _side(s, 400), _side(s, 300)
    m, k = x.shape if x.rank == 2 and min(x.shape) > 1 and s.chance(70) else (m, k)
    require(m * k * n * s.repeats <= 10_000_000)
    x = s.within(s.fit(x, (m, k), left), SMALL) if s.chance(75) else _matrix(s, (m, k), left)
    text = f"lax.dot({x}, {_matrix(s, (k, n), right)}.astype({left!r}), preferred_element_type={total!r})"
    return s.let(text, k * SMALL * _LARGEST_WEIGHT)


@operation()
def convolution_layer(s, x):
    """The same for a convolution, or one of its gradients."""
    left, right, total = s.choose(*_PRODUCT_TYPES)
    sizes = {"N": s.choose(1, 2), "H": s.rng.randint(3, 15), "W": s.rng.randint(3, 15), "C": _side(s, 48)}
    taps = {"H": s.choose(3, 1, 2), "W": s.choose(3, 1), "I": sizes["C"], "O": _side(s, 100)}
    require(math.prod([*sizes.values(), *taps.values()]) // taps["I"] * s.repeats <= 10_000_000)
    layouts = s.choose(*[("NHWC", "HWIO", "NHWC")] * 2, ("NCHW", "OIHW", "NCHW"))
    x = _finite(s, s.within(s.fit(x, map(sizes.get, layouts[0]), left), SMALL))
    w = s.input(tuple(map(taps.get, layouts[1])), right, wild=False)
    window = f"{s.choose((1, 1), (1, 1), (2, 2))}, {s.choose('SAME', 'VALID')!r}, dimension_numbers={layouts}"
    window += f", preferred_element_type={total!r}"
    fn = f"lambda x, w: lax.conv_general_dilated(x, w.astype(x.dtype), {window})"
    if right != "float32" or s.chance(40):
        return s.let(f"({fn})({x}, {w})", 9 * taps["I"] * SMALL * _LARGEST_WEIGHT)
    text = f"(lambda y, back: back(jnp.sign(y)))(*jax.vjp({fn}, {x}, {w}))[{s.choose(0, 1)}]"
    return s.let(text, max(x.size, 9 * taps["O"]) * SMALL)


@operation()
def summed_products(s, x):
    """A loop that adds a thin product to a large sum on each trip, as a recurrence's gradient does."""
    trips, thin, side = s.choose(2, 5), s.choose(1, 3), s.rng.randint(66, 90)
    xs = s.within(s.fit(x, (trips, thin, side), s.dtypes[0]), SMALL)
    total = s.within(s.operand((side, side), xs.dtype), SMALL)
    term = s.choose("c[1].T @ x", "(x.T @ c[1]).T", "x.T @ x", "(x.T @ jnp.tile(c[1], 2))[:, ::2]")
    kept = s.choose("c[1]", "x", f"{total}[0] * 2", "c[0][0]")
    step = f"lambda c, x: ((c[0] + {term}, {s.choose('-c[1]', 'x')}), {kept})"
    loop = f"lax.scan({step}, ({total}, {xs}[0]), {xs}, reverse={s.chance(50)})"
    return s.let(f"(lambda c, ys: c[0] + ys.reshape(-1, {side})[-1])(*{loop})", 4000)


@operation()
def descent(s, x):
    """Adds a multiple of a mostly zero array."""
    require(x.rank and x.size)
    x = s.within(s.cast(x, s.dtypes[0]), SMALL)
    x = s.constant(s.choose((250,), (60, 4)), x.dtype) if s.chance(20) else x
    at = s.indices((s.choose(1, 3, 7),), x.shape[0])
    updates = s.within(s.operand((at.size, *x.shape[1:]), x.dtype), SMALL)
    sparse = f"jnp.zeros_like({x}).at[{at}].add({updates})"
    rate = s.choose(2, -2, 0, f"{x}.ravel()[0]", s.within(s.operand((), x.dtype), SMALL))
    text = s.choose(
        "{0} - {1} * {2}", "{2} * {1} + {0}", "{0} + -({1} * {2})", "{1} * {2} - {0}", "{0} - {2}"
    )
    return s.let(text.format(x, rate, sparse), SMALL + at.size * SMALL**2)


@operation(2, linear=True)
def stencil(s, x):
    axis, reach = s.axis(x), s.choose(1, 2, 2, 3)
    require(x.shape[axis] > reach)
    x, before = s.summable(x, reach + 2), ":, " * axis
    terms = [f"{x}[{before}{k}:{x.shape[axis] - reach + k}]" for k in range(reach + 1)]
    total = s.let(" - ".join(terms), x.bound * (reach + 1))
    if s.chance(50):
        return total
    return s.let(
        f"{x}.at[{before}1:{total.shape[axis] + 1}].{s.choose('set', 'add')}({total})", x.bound * (reach + 2)
    )


@operation(3, linear=True)
def counted_index(s, x):
    """Indices made from an iota, which the compiler folds into its own index arithmetic."""
    require(x.size)
    axis = s.axis(x)
    extent, at = (
        x.shape[axis],
        f"jnp.arange({s.extent()}, dtype={s.choose('int32', 'int32', 'int8', 'uint8')!r})",
    )
    for _ in range(s.rng.randint(1, 3)):
        k = s.choose(2, 3, 4, 7, min(extent, 100))
        steps = f"({at} * {k})", f"({at} // {k})", f"({at} % {k})", f"({at} - {k})", f"({k} - {at})"
        at = s.choose(*steps, f"({at} >> 1)", f"jnp.minimum({at}, {k})", f"jnp.maximum({at}, {k})")
    at = s.cast(s.let(at), "int32")
    place, mode = f"{x}.at[{':, ' * axis}{at}]", s.choose("clip", "drop")
    if x.kind == "b" or s.chance(60):
        return s.let(f"{place}.get(mode={mode!r}, fill_value=1)", x.bound)
    x = s.summable(x, at.size + 1)
    updates = s.within(s.operand((*x.shape[:axis], at.size, *x.shape[axis + 1 :]), x.dtype), x.bound)
    return s.let(f"{x}.at[{':, ' * axis}{at}].add({updates}, mode={mode!r})", x.bound * (at.size + 1))


@operation(2, linear=True)
def rearrange(s, x):
    axis = s.axis(x)
    pieces = ", ".join(f"{x}[{':, ' * axis}{k % 3}:{k % 3 + k // 4 + 1}]" for k in range(s.choose(5, 11)))
    texts = [
        f"jnp.repeat({x}, {s.choose(2, 3)}, {axis})",
        f"jnp.tile({x}, {s.choose(2, 3, (2, 1))})",
        f"jnp.concatenate([{pieces}], {axis})",
        f"jnp.concatenate(jnp.array_split({x}, 3, {axis})[::-1], {axis})",
    ]
    if x.size:
        texts.append(f"jnp.pad({x}, {s.choose(1, 2)}, {s.choose('edge', 'reflect', 'wrap')!r})")
    if x.rank > 1:
        texts += [f"jnp.diagonal({x}, {s.choose(0, 1)}, -2, -1)", f"jnp.tril({x}, {s.choose(0, -1)})"]
    return s.let(s.choose(*texts), x.bound)


@operation(linear=True)
def convolve_planes(s, x):
    require(x.rank in (3, 4) and x.size and x.kind == "f")
    spatial = x.rank - 2
    layout = s.choose(("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"))
    layout = tuple(names if spatial == 2 else names.replace("H", "") for names in layout)
    channels = x.shape[layout[0].index("C")]
    groups = s.choose(1, channels)
    sizes = {
        "I": channels // groups,
        "O": groups * s.choose(1, 2, 3),
        "H": s.choose(1, 3),
        "W": s.choose(2, 3),
    }
    terms = math.prod(sizes.values())
    x = _finite(s, s.summable(x, terms * SMALL))
    taps = s.input([sizes[name] for name in layout[1]], x.dtype, wild=False)
    strides, spreads, dilations = (tuple(s.choose(1, 1, 2) for _ in range(spatial)) for _ in range(3))
    padding = [(s.choose(2, 3), s.choose(2, 4)) for _ in range(spatial)]
    options = f"{strides}, {padding}, {spreads}, {dilations}, {layout}, {groups}"
    return s.let(f"lax.conv_general_dilated({x}, {taps}, {options})", x.bound * terms * SMALL)


@operation(2, linear=True)
def convolve_transposed(s, x):
    require(x.rank in (3, 4) and x.size and x.kind == "f")
    layout = s.choose(("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("HNWC", "WIHO", "CNWH"))
    layout = tuple(names if x.rank == 4 else names.replace("H", "") for names in layout)
    sizes = {"I": x.shape[layout[0].index("C")], "O": s.choose(1, 3, 8, 19)}
    sizes |= {name: s.rng.randint(1, 5) for name in layout[1] if name in "HW"}
    terms = math.prod(sizes.values())
    require(terms * x.size * s.repeats <= 10_000_000)
    x = s.summable(x, terms * SMALL)
    taps = s.input([sizes[name] for name in layout[1]], x.dtype, wild=False)
    spreads = tuple(s.choose(2, 1, 2, 3, 4) for _ in x.shape[2:])
    padding = [s.choose((2, 2), (0, 4), (5, -1), (-1, 6), (3, 4)) for _ in spreads]
    options = f"{(1,) * len(spreads)}, {padding}, {spreads}, None, {layout}"
    return s.let(f"lax.conv_general_dilated({x}, {taps}, {options})", x.bound * terms * SMALL)


@operation(2, linear=True)
def through_complex(s, x):
    """A few operations on complex numbers, between two real arrays. A barrier puts them in memory."""
    x, axis = s.cast(x, s.dtypes[0]), s.axis(x)
    terms, before = x.shape[axis] + 2, ":, " * axis
    x, y = (_finite(s, s.summable(v, 4 * SMALL * terms)) for v in (x, s.operand(x.shape, x.dtype)))
    w = _finite(s, s.within(s.operand(x.shape, x.dtype), SMALL))
    steps = [
        f"jnp.cumsum(z, {axis})",
        f"z.sum({axis}, keepdims=True) - z",
        f"jnp.roll(z, 1, {axis}).conj().T",
        f"z.at[{before}1:].add(z[{before}:-1])",
        f"jnp.where(z.real > z.imag, z, 2j)[{before}::2]",
        "lax.scan(lambda c, z: (c * 1j + z, c), jnp.zeros(z.shape[1:], z.dtype), z)[1]" if not axis else "z",
    ]
    stored = lambda text: f"lax.optimization_barrier({text})" if s.chance(30) else text
    product = stored(f"lax.complex({x}, {y}) * ({w} - 1j)")
    result = stored(f"(lambda z: {s.choose(*steps)})({product})")
    bound = 2 * max(x.bound, y.bound) * (w.bound + 1) * terms
    return s.let(f"(lambda z: z.real - z.imag)({result})", bound)


@operation(2, linear=True)
def sparse_sum(s, x):
    """A dense array plus zeros with a few updates, as the gradient of a small read makes."""
    require(x.size and x.kind != "b")
    axis, at = s.axis(x), s.cast(s.indices(s.choose((), (2,), (3,)), max(x.shape, default=1)), "int32")
    x, before = s.summable(x, 8), ":, " * axis
    update = f"{x}.at[{before}{at}].get(mode='clip')"
    zeros = f"jnp.zeros_like({x}).at[{before}{at}]"
    terms = [x, *(f"{zeros}.{how}({update})" for how in s.choose(["add"], ["set"], ["set", "add"]))]
    s.rng.shuffle(terms)
    return s.let(" + ".join(map(str, terms)), 8 * x.bound)


@operation()
def own_combiner(s, x):
    require(x.kind in "iu" and x.size)
    axis, zero = s.axis(x), f"jnp.dtype({x.dtype!r}).type(0)"
    if s.chance(50):
        return s.let(f"lax.reduce({x}, {zero}, lambda a, b: a + b + a * b, ({axis},))")
    require(x.shape[axis] <= 20)
    return s.let(f"lax.associative_scan(lambda a, b: a ^ b, {x}, {s.chance(30)}, {axis})")


@operation(2, linear=True)
def cancelling_updates(s, x):
    """Updates that cancel each other, and that would swallow `x` if they were added to it in turn."""
    require(x.size and x.kind == "f" and x.dtype != "float16")
    axis, at = s.axis(x), s.cast(s.indices((), max(x.shape, default=1)), "int32")
    # XLA would add a scatter to `x` in place, and it does not do that for these.
    zeros, huge = f"jnp.zeros_like({x})", f"jnp.full_like({x}[{':, ' * axis}:1], 2.0**60)"
    up, down = (f"lax.dynamic_update_slice_in_dim({zeros}, {sign}{huge}, {at}, {axis})" for sign in "+-")
    return s.let(f"{x} + ({up} + {down})", x.bound)


@operation()
def mixed_reductions(s, x):
    """A long sum of tenths, which is far from whole if it drifts, beside work that must keep its order."""
    require(not s.depth)
    x = s.fit(x, s.choose((8, 30_011), (20_011, 9), (100_003,), (9, 120, 200)), "int32")
    axes = tuple(axis for axis, extent in enumerate(x.shape) if extent > 100)
    terms = math.prod(x.shape[axis] for axis in axes)
    tenths = f"jnp.where({x} * {x} != 2, np.float32(0.1), np.float32(0))"
    other = s.choose(
        f"lax.reduce(y, np.float32(0), lambda a, b: jnp.where(a > b, a, b), {axes})",
        f"y.prod({axes})",
        f"lax.cummax(y, {axes[0]}).max({axes})",
    )
    return s.let(f"(lambda y: jnp.round(y.sum({axes}) * {1e5 / terms} + {other}))({tenths})", 10_001)


@operation(2)
def seeded_window(s, x):
    """A window with any initial value and any associative combiner, over padding and holes."""
    require(x.size and x.kind in "iu")
    axis = s.axis(x)
    along = lambda value, other=1: tuple(value if d == axis else other for d in range(x.rank))
    odd = "lambda a, b: jnp.where({0} & 1 == 1, {0}, {1})"
    combiner = s.choose("lax.add", "lax.max", "lambda a, b: a + b + 1", odd.format(*"ab"), odd.format(*"ba"))
    if x.shape[axis] <= 16 and s.chance(50):
        size, stride, spread = x.shape[axis], 1, 1
        padding = s.choose((size - 1, 0), (0, size - 1))
    else:
        size, stride, spread = s.choose(2, 3, 11), s.choose(1, 2), s.choose(1, 1, 2)
        padding = s.choose(0, 1, size), s.choose(size, size - 1)
    window = f"{along(size)}, {along(stride)}, {along(padding, (0, 0))}, {along(spread)}"
    return s.let(f"lax.reduce_window({x}, {s.operand((), x.dtype)}, {combiner}, {window})")


@operation(2, linear=True)
def unsigned_index(s, x):
    """`lax` takes indices as they are, where `jax.numpy` would make them signed."""
    require(x.size and x.rank)
    dtype = s.choose("uint32", "uint8", "uint16", *[t for t in s.dtypes if t == "uint64"])
    at = s.input((s.choose(5, 3, s.extent(300)), 1), dtype, min(x.shape[0], 200), wild=s.chance(40))
    rest = tuple(range(1, x.rank))
    numbers = f"({rest}, (0,), (0,))"
    if x.kind == "b" or s.chance(60):
        mode = s.choose("promise_in_bounds", "clip")
        text = (
            f"lax.gather({x}, {at}, lax.GatherDimensionNumbers{numbers}, {(1, *x.shape[1:])}, mode={mode!r})"
        )
        return s.let(text, x.bound)
    x = s.summable(x, at.size + 1)
    updates = s.within(s.operand((at.size, *x.shape[1:]), x.dtype), x.bound)
    text = f"lax.scatter_add({x}, {at}, {updates}, lax.ScatterDimensionNumbers{numbers}, mode='drop')"
    return s.let(text, x.bound * (at.size + 1))


@operation()
def bitcast(s, x):
    require(x.kind in "iu")
    if x.dtype.endswith("8"):
        require(x.rank and x.shape[-1] in (2, 4))
        return s.let(f"lax.bitcast_convert_type({x}, 'int{8 * x.shape[-1]}')")
    return s.let(f"lax.bitcast_convert_type({x}, {s.choose('uint8', 'int16')!r})")


@operation()
def barrier(s, x):
    """Ends a group, so that the next may overwrite what it is handed."""
    require(not s.depth or s.chance(30))
    return s.let(f"lax.optimization_barrier({x})", x.bound)
