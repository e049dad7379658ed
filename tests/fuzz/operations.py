"""The loop-free operations that the fuzzer draws from. Each takes a scope and an operand, and adds a result.

A *linear* operation only selects, adds and multiplies, so the bound of its result limits its derivatives too.
No operation may tell the zeros or the NaNs apart, as the reference does not keep their signs.
"""

import math
import string

from tests.fuzz.scope import SMALL, exact_up_to, require

OPERATIONS = []
LINEAR = []

# On whole numbers up to SMALL each is far from a half, so it rounds alike however it is computed.
SMOOTH = (
    "8 * jnp.sin({})",
    "7 * jnp.cos({} * 2.0**40)",
    "jnp.exp({} / 4)",
    "9 * jnp.tanh({} / 4)",
    "4 * jnp.log1p(abs({}))",
    "jnp.sqrt(abs({}))",
    "7 / (2 * {} + 1)",
)


def operation(weight=1, linear=False):
    def register(add):
        OPERATIONS.extend([add] * weight)
        LINEAR.extend([add] * weight * linear)
        return add

    return register


# Element-wise


@operation(5, linear=True)
def add(s, x):
    x = s.summable(x, 2)
    y = s.summable(s.partner(x), 2)
    return s.let(f"{x} {s.choose('+', '-')} {y}", x.bound + y.bound)


@operation(4, linear=True)
def multiply(s, x):
    x = s.within(x, exact_up_to(x.dtype) / SMALL)
    if x.kind != "b" and s.chance(25):
        return s.let(f"{x} * {s.choose(2, 3, 1, 0)} + {s.choose(1, 0)}", 3 * x.bound + 1)
    y = s.within(s.partner(x), exact_up_to(x.dtype) / x.bound)
    return s.let(f"{x} * {y}", x.bound * y.bound)


@operation(3)
def compare(s, x):
    y = s.partner(x)
    if s.chance(50):
        return s.let(f"jnp.{s.choose('maximum', 'minimum')}({x}, {y})", max(x.bound, y.bound))
    return s.let(f"{x} {s.choose('<', '<=', '==', '!=', '>', '>=')} {y}")


@operation(2, linear=True)
def select(s, x):
    y = s.partner(x)
    if x.rank and s.chance(40):
        axis = s.axis(x)
        position = f"lax.broadcasted_iota('int32', {x.shape}, {axis})"
        other = f"lax.broadcasted_iota('int32', {x.shape}, {s.axis(x)})"
        condition = s.choose(
            f"{position} < {x.shape[axis] // 2}", f"{position} % 3 == 1", f"{position} <= {other}"
        )
    else:
        condition = f"{x} > {s.partner(x)}"
    return s.let(f"jnp.where({condition}, {x}, {y})", max(x.bound, y.bound))


@operation(2)
def unary(s, x):
    own = {
        "f": ["jnp.floor({} / 2)", "jnp.round({} / 4)", "jnp.ceil({} / 2)", "jnp.isfinite({})"],
        "b": ["~{}"],
    }.get(x.kind, ["~{}", "lax.population_count({})", "lax.clz({})", "{} // 3", "{} % 5"])
    shared = ["-{}", "abs({})", "jnp.sign({})"] * (x.kind != "b")
    return s.let(s.choose(*shared, *own).format(x), x.bound)


@operation(2)
def integer(s, x):
    require(x.kind != "f")
    names = ["bitwise_and", "bitwise_or", "bitwise_xor"]
    if x.kind != "b":
        names += ["div", "rem", "shift_left", "shift_right_logical", "shift_right_arithmetic"]
    return s.let(f"lax.{s.choose(*names)}({x}, {s.operand(x.shape, x.dtype)})")


@operation(2)
def smooth(s, x):
    x = s.within(s.cast(x, x.dtype if x.dtype == "float64" else "float32"), SMALL)
    return s.let(f"jnp.round({s.choose(*SMOOTH).format(x)})", SMALL)


@operation(2)
def cast(s, x):
    return s.cast(x, s.choose(*s.dtypes))


@operation()
def random_bits(s, x):
    key = f"jax.random.fold_in(jax.random.key(1), {s.operand((), 'int32')})"
    if s.chance(50):
        return s.let(f"jax.random.bits({key}, {x.shape}, {s.choose('uint32', 'uint8', 'uint16')!r})")
    return s.let(f"jnp.where(jax.random.bernoulli({key}, 0.5, {x.shape}), {x}, jnp.zeros_like({x}))", x.bound)


# Views


@operation(2, linear=True)
def broadcast(s, x):
    require(x.rank < 5)
    axis, extent = s.rng.randrange(x.rank + 1), s.extent(s.room() // max(x.size, 1))
    shape = (*x.shape[:axis], extent, *x.shape[axis:])
    return s.let(f"jnp.broadcast_to(jnp.expand_dims({x}, {axis}), {shape})", x.bound)


@operation(linear=True)
def pairwise(s, x):
    require(x.rank < 5)
    x = s.summable(x, 2)
    axis = s.axis(x)
    return s.let(f"jnp.expand_dims({x}, {axis}) - jnp.expand_dims({x}, {axis + 1})", 2 * x.bound)


@operation(3, linear=True)
def reshape(s, x):
    # A run of axes is merged, and then split again in some other way.
    start = s.rng.randrange(x.rank + 1)
    stop = s.rng.randint(start, x.rank)
    merged = math.prod(x.shape[start:stop])
    factor = s.choose(*[f for f in range(1, 70) if merged % f == 0])
    middle = s.choose((merged,), (factor, merged // factor), (merged // factor, factor))
    shape = (*x.shape[:start], *middle, *x.shape[stop:])
    require(len(shape) <= 5)
    return s.let(f"{x}.reshape({shape})", x.bound)


@operation(3, linear=True)
def transpose(s, x):
    require(x.rank > 1)
    return s.let(f"{x}.transpose({s.rng.sample(range(x.rank), x.rank)})", x.bound)


def _slices(s, x):
    def along(extent):
        start = s.rng.randint(0, extent // 2)
        stop = s.rng.randint(min(start + 1, extent), extent)
        return s.choose(":", "1:", ":-1", "::-1", f"{start}:{stop}", f"{start}::{s.choose(2, 3, -2)}", ":")

    require(x.rank)
    return ", ".join(map(along, x.shape))


@operation(3, linear=True)
def slice_(s, x):
    return s.let(f"{x}[{_slices(s, x)}]", x.bound)


@operation(2, linear=True)
def pad(s, x):
    def along(extent):
        edge = lambda: s.choose(0, 1, 2, 17, 0, -(extent > 1))
        return (0, 0, 0) if s.chance(40) else (edge(), edge(), s.choose(0, 0, 0, 1, 2))

    fill = s.operand((), x.dtype)
    return s.let(f"lax.pad({x}, {fill}, {list(map(along, x.shape))})", max(x.bound, fill.bound))


@operation(2, linear=True)
def concatenate(s, x):
    axis = s.axis(x)
    extents = [s.choose(x.shape[axis], s.extent()) for _ in range(s.choose(1, 2))]
    parts = [s.operand((*x.shape[:axis], extent, *x.shape[axis + 1 :]), x.dtype) for extent in extents]
    parts.insert(s.rng.randrange(len(parts) + 1), x)
    stack = x.rank < 5 and len({part.shape for part in parts}) == 1 and s.chance(40)
    call = f"stack([{{}}], {s.choose(axis, -1)})" if stack else f"concatenate([{{}}], {axis})"
    return s.let("jnp." + call.format(", ".join(map(str, parts))), max(part.bound for part in parts))


@operation(2, linear=True)
def roll(s, x):
    require(x.size)
    shift = s.operand((), "int32") if s.chance(20) else s.choose(1, -1, 2, -17)
    return s.let(f"jnp.roll({x}, {shift}, {s.axis(x)})", x.bound)


# Indexing


def _index_shape(s, x, axis):
    return s.choose((), *[(s.extent(s.room() * x.shape[axis] // x.size),)] * 3, (3, 2))


@operation(3, linear=True)
def gather(s, x):
    require(x.size)
    axis = s.axis(x)
    mode = s.choose("mode='clip'", "mode='fill', fill_value=1", "mode='promise_in_bounds'", "mode='fill'")
    if s.chance(25):
        at = s.indices((*x.shape[:axis], s.extent(), *x.shape[axis + 1 :]), x.shape[axis])
        return s.let(f"jnp.take_along_axis({x}, {at}, {axis}, {mode})", x.bound)
    shape = _index_shape(s, x, axis)
    at = [s.indices(shape, extent) for extent in x.shape[axis : axis + s.choose(1, 1, 2)]]
    return s.let(f"{x}.at[{':, ' * axis}{', '.join(map(str, at))}].get({mode})", x.bound)


@operation(3, linear=True)
def scatter(s, x):
    require(x.size)
    axis = s.axis(x)
    shape = _index_shape(s, x, axis)
    nonlinear = {"f": ["min", "max"], "b": ["min", "max"]}.get(x.kind, ["min", "max", "multiply"])
    method = s.choose(*["add"] * 2 * (x.kind != "b"), "set", *nonlinear * (not s.linear))
    mode, terms = s.choose("drop", "clip", "promise_in_bounds"), 1
    if method == "set":
        # Which of two writes to one place wins is not defined, so these indices are distinct.
        mode, shape = "drop", (s.extent(x.shape[axis]),)
        at = [f"{s.cast(s.indices((), x.shape[axis]), 'int32')} - jnp.arange({shape[0]}, dtype='int32')"]
    else:
        at = [s.indices(shape, extent) for extent in x.shape[axis : axis + s.choose(1, 1, 2)]]
    if method == "add":
        terms = math.prod(shape) + 1
        x = s.summable(x, terms)
    updates = s.operand((*x.shape[:axis], *shape, *x.shape[axis + len(at) :]), x.dtype)
    updates = s.within(updates, exact_up_to(x.dtype) / terms)
    text = f"{x}.at[{':, ' * axis}{', '.join(map(str, at))}].{method}({updates}, mode={mode!r})"
    return s.let(text, terms * max(x.bound, updates.bound))


def _window(s, x):
    require(x.rank and x.size)
    sizes = tuple(s.choose(extent, 1, s.rng.randint(1, extent)) for extent in x.shape)
    starts = [s.cast(s.indices((), extent), "int32") for extent in x.shape]
    return f"[{', '.join(map(str, starts))}]", sizes


@operation(linear=True)
def dynamic_slice(s, x):
    starts, sizes = _window(s, x)
    return s.let(f"lax.dynamic_slice({x}, {starts}, {sizes})", x.bound)


@operation(2, linear=True)
def dynamic_update(s, x):
    starts, sizes = _window(s, x)
    update = s.operand(sizes, x.dtype)
    return s.let(f"lax.dynamic_update_slice({x}, {update}, {starts})", max(x.bound, update.bound))


@operation(linear=True)
def update_slice(s, x):
    slices = _slices(s, x)
    update = s.operand(s.let(f"{x}[{slices}]", x.bound).shape, x.dtype)
    return s.let(f"{x}.at[{slices}].set({update})", max(x.bound, update.bound))


# Combining


def _axes(s, x):
    require(x.rank)
    axes = (
        (x.rank - 1,)
        if s.chance(35)
        else tuple(sorted(s.rng.sample(range(x.rank), s.rng.randint(1, x.rank))))
    )
    return f"{axes}{', keepdims=True' * s.chance(50)}", math.prod(x.shape[axis] for axis in axes)


@operation(5, linear=True)
def sum_(s, x):
    axes, terms = _axes(s, x)
    x = s.summable(x, terms)
    return s.let(f"{x}.sum({axes}, dtype={x.dtype!r})", x.bound * terms)


@operation(3)
def reduce(s, x):
    axes, terms = _axes(s, x)
    methods = ["max", "min"] * 2 * bool(terms) + ["any", "all"] + ["prod"] * (x.kind != "f")
    return s.let(f"{x}.{s.choose(*methods)}({axes})", x.bound)


@operation(2)
def centre(s, x):
    require(x.size)
    x = s.summable(x, 2)
    return s.let(f"{x} - {x}.max({s.axis(x)}, keepdims=True)", 2 * x.bound)


@operation(2)
def argmax(s, x):
    require(x.size)
    return s.let(f"{x}.{s.choose('argmax', 'argmin')}({s.choose(s.axis(x), s.axis(x), None)})")


@operation(2, linear=True)
def prefix(s, x):
    axis = s.axis(x)
    name = s.choose("cumsum", *["cummax", "cummin"] * (not s.linear), *["cumprod"] * (x.kind in "iu"))
    terms = x.shape[axis] if name == "cumsum" else 1
    x = s.summable(x, terms)
    return s.let(f"lax.{name}({x}, {axis}, reverse={s.chance(30)})", x.bound * terms)


@operation(2, linear=True)
def pool(s, x):
    require(x.rank and x.size)
    pooled = s.rng.sample(range(x.rank), min(x.rank, s.choose(1, 2)))
    window = tuple(s.choose(2, 3, 5) if axis in pooled else 1 for axis in range(x.rank))
    strides = tuple(s.choose(1, 2, 3) if axis in pooled else 1 for axis in range(x.rank))
    shape = f"{window}, {strides}, {s.choose('SAME', 'VALID')!r}"
    if x.kind == "f" and s.chance(50):
        # Without NaN, which the gradient's comparison would make depend on the order of the window.
        x = s.let(f"jnp.where(jnp.isfinite({x}), {x}, 0)", x.bound)
        return s.let(f"lax.reduce_window({x}, -jnp.inf, lax.max, {shape})", x.bound)
    x = s.summable(x, math.prod(window))
    zero = "0.0" if x.kind == "f" else f"jnp.dtype({x.dtype!r}).type(0)"
    return s.let(f"lax.reduce_window({x}, {zero}, lax.add, {shape})", x.bound * math.prod(window))


@operation(linear=True)
def convolve(s, x):
    require(x.rank == 3 and x.size and x.kind == "f")
    width = s.choose(3, 1, 2, 5)
    x = s.summable(x, width * SMALL)
    # An infinite tap times the padding has no agreed value.
    taps = s.input((width, 1, x.shape[2]), x.dtype, wild=False)
    layout = f"dimension_numbers=('NWC', 'WIO', 'NWC'), feature_group_count={x.shape[2]}"
    finite = f"jnp.where(jnp.isfinite({x}), {x}, 0)"
    text = f"lax.conv_general_dilated({finite}, {taps}, ({s.choose(1, 2)},), 'SAME', {layout})"
    return s.let(text, x.bound * width * SMALL)


@operation(3, linear=True)
def product(s, x):
    axis = s.axis(x)
    terms = x.shape[axis]
    left = string.ascii_lowercase[: x.rank]
    batch = [other for other in range(x.rank) if other != axis and s.chance(40)]
    extents = {left[other]: x.shape[other] for other in (*batch, axis)}
    if s.chance(50):
        extents["z"] = s.extent(8)
    right = "".join(s.rng.sample(list(extents), len(extents)))
    x = s.summable(x, terms * SMALL)
    y = s.within(s.operand([extents[letter] for letter in right], x.dtype), SMALL)
    result = left.replace(left[axis], "") + "z" * ("z" in extents)
    return s.let(f"jnp.einsum('{left},{right}->{result}', {x}, {y})", terms * x.bound * y.bound)


@operation(linear=True)
def sort(s, x):
    axis = s.axis(x)
    length, names = x.shape[axis], ["sort", *["argsort", "top_k", "ranks", "two keys"] * (not s.linear)]
    if (name := s.choose(*names)) == "top_k":
        require(x.size)
        count = s.rng.randint(1, min(x.shape[-1], s.choose(3, 40, 9999)))
        return s.let(f"lax.top_k({s.cast(x, 'int32')}, {count})[{s.choose(0, 1)}]")
    text = f"jnp.{'sort' if name == 'sort' else 'argsort'}({x}, {axis}, descending={s.chance(30)})"
    if name == "ranks":
        text = f"jnp.argsort({text}, {axis})"
    elif name == "two keys":
        text = f"jnp.lexsort(({x}, {s.operand(x.shape, x.dtype)}), {axis})"
    if length and s.chance(50):
        count = s.rng.randint(1, min(length, 9))
        start = s.choose(0, length - count, s.rng.randint(0, length - count))
        text = f"lax.slice_in_dim({text}, {start}, {start + count}, axis={axis})"
    return s.let(text, x.bound)
