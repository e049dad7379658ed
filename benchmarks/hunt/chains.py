"""Random programs: chains of the steps that users write, at sizes from tiny to far beyond the cache.

A step is a `Partial` that takes an array and gives one. The arrays that it holds, such as weights and
indices, are arguments of the program.
"""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.tree_util import Partial

MOST_ELEMENTS = 1 << 24

# A step that costs more for each element gets fewer, so that no program takes much over a tenth of a second.
_MOST_WORK = 1 << 26

_BUILDERS = []


class Unsuitable(Exception):
    """The step does not fit the array."""


def chain(rng):
    """A function and its arguments."""
    shape = _shape(rng, _between(rng, 8, MOST_ELEMENTS))
    dtype = rng.choice(["float32", "bfloat16", "float64"], p=[0.9, 0.1, 0] if not _is_wide() else [0, 0, 1])
    x = _floats(rng, shape, dtype)
    return _run, (_steps(_Draw(rng, x.shape, x.dtype, _MOST_WORK), rng.integers(1, 7)), x)


def lone(rng, kinds):
    """A program of one step, of one of these kinds."""
    kind = kinds[rng.integers(len(kinds))]
    while True:
        d = _Draw(rng, _shape(rng, _between(rng, 64, MOST_ELEMENTS // 8)), jnp.dtype("float32"), _MOST_WORK)
        with contextlib.suppress(Unsuitable):
            return _run, ([kind(d)], d.floats(*d.shape))


def long(rng):
    """Many steps on a tiny array, whose time is all overhead."""
    d = _Draw(rng, _shape(rng, _between(rng, 4, 64)), jnp.dtype("float32"), 1 << 12)
    return _run, (_steps(d, _between(rng, 20, 120), keeps_shape=True), d.floats(*d.shape))


def _is_wide():
    return jax.config.jax_enable_x64


def _run(steps, x):
    return functools.reduce(lambda value, step: step(value), steps, x)


def _between(rng, low, high):
    """Evenly spread over the orders of magnitude."""
    return int(math.exp(rng.uniform(math.log(low), math.log(max(low, high) + 1))))


def _shape(rng, size):
    extents = [int(size**share) for share in rng.dirichlet([2] * rng.choice([1, 2, 2, 2, 3, 3, 4]))]
    return tuple(1 << n.bit_length() - 1 if rng.random() < 0.4 else n for n in extents)


def _floats(rng, shape, dtype):
    return np.resize(rng.standard_normal(min(math.prod(shape), 100_003)).astype(jnp.dtype(dtype)), shape)


class _Draw:
    """What a step is drawn for: the array that it takes, and the `work` that it may do."""

    def __init__(self, rng, shape, dtype, work):
        self.rng, self.shape, self.dtype, self.work = rng, shape, dtype, work
        self.size, self.rank = math.prod(shape), len(shape)
        self.axis = int(rng.choice([self.rank - 1, rng.integers(self.rank)]))
        self.length = shape[self.axis]

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def floats(self, *shape):
        self.needs(math.prod(shape) <= MOST_ELEMENTS)
        return _floats(self.rng, shape, self.dtype)

    def indices(self, count, stop):
        found = self.rng.integers(0, stop, count, np.int32)
        return np.sort(found) if found.ndim and self.rng.random() < 0.3 else found

    def count(self, cost, low=1, high=MOST_ELEMENTS):
        """How many times the step may do something that costs so much."""
        self.needs(low * cost <= self.work)
        return _between(self.rng, low, min(high, self.work // cost))

    def along(self, index):
        return (slice(None),) * self.axis + (index,)

    def needs(self, condition):
        if not condition:
            raise Unsuitable

    def body(self, shape, trips):
        """A few steps that keep the shape."""
        return _steps(
            _Draw(self.rng, shape, self.dtype, self.work // trips // 2), self.rng.integers(1, 4), True
        )


def _steps(first, count, keeps_shape=False):
    steps, shape = [], first.shape
    for _ in range(20 * count):
        d = _Draw(first.rng, shape, first.dtype, first.work)
        try:
            d.needs(d.size <= d.work)
            found = d.one_of(*_BUILDERS)(d)
        except Unsuitable:
            continue
        new = jax.eval_shape(_run, [found], jax.ShapeDtypeStruct(shape, d.dtype))
        fits = new.shape == shape if keeps_shape else 0 < new.size <= MOST_ELEMENTS
        if fits and new.dtype == d.dtype:
            steps, shape = [*steps, found], new.shape
        if len(steps) == count or not shape:
            break
    return steps


def step(weight):
    """Registers a function that draws a step, as a function and the arrays that it holds."""

    def register(build):
        def draw(d):
            found = build(d)
            return Partial(*found) if isinstance(found, tuple) else Partial(found)

        _BUILDERS.extend([draw] * weight)
        return draw

    return register


@step(4)
def unary(d):
    cheap = nn.relu, jnp.abs, jnp.floor, lambda x: 0.5 * x + 1, lambda x: jnp.clip(x, -1, 1), lambda x: x % 3
    costly = jnp.tanh, jnp.sin, jnp.arctan, nn.gelu, nn.silu, nn.softplus, nn.elu, lax.erf
    composed = lambda x: jnp.exp(-x * x), lambda x: jnp.log1p(x * x), lambda x: (1 + x * x) ** 0.3
    return d.one_of(*cheap, *costly, *composed, lambda x: x * lax.rsqrt(1 + x * x))


@step(4)
def binary(d):
    shape = d.one_of(d.shape, d.shape[-1:], [n if d.rng.random() < 0.5 else 1 for n in d.shape])
    masked, ratio = lambda y, x: jnp.where(y > 0, x, 0), lambda y, x: x / (1 + y * y)
    return d.one_of(jnp.add, jnp.multiply, jnp.maximum, jnp.hypot, jnp.arctan2, masked, ratio), d.floats(
        *shape
    )


@step(3)
def reduction(d):
    argmax = lambda x, axis: jnp.argmax(x, axis).astype(x.dtype)
    reduce = d.one_of(jnp.sum, jnp.mean, jnp.max, jnp.var, nn.logsumexp, argmax)
    axis = d.one_of(d.axis, d.axis, None)
    return lambda x: reduce(x, axis)


@step(3)
def normalisation(d):
    unit = lambda x, axis: x / (1 + jnp.linalg.norm(x, axis=axis, keepdims=True))
    normalise = d.one_of(nn.softmax, nn.log_softmax, nn.standardize, unit, lambda x, axis: x - x.mean())
    return lambda x: normalise(x, d.axis)


@step(1)
def prefix(d):
    d.needs(8 * d.size <= d.work)
    accumulate = d.one_of(jnp.cumsum, jnp.cumsum, lax.cummax)
    return lambda x: accumulate(x, d.axis)


@step(4)
def movement(d):
    order, stride, shift = d.rng.permutation(d.rank), d.one_of(2, 3, 7), int(d.rng.integers(d.length + 1))
    shape = d.rng.permutation(d.shape)
    return d.one_of(
        lambda x: x.transpose(order),
        lambda x: x.transpose(order).reshape(d.shape) + x,
        lambda x: x.reshape(shape),
        lambda x: jnp.flip(x, d.axis),
        lambda x: jnp.roll(x, shift, d.axis),
        lambda x: x[d.along(slice(None, None, stride))],
        lambda x: x[d.along(slice(shift // 2, None))],
        lambda x: jnp.pad(x, 1, ("constant", "edge", "reflect")[stride % 3]),
        lambda x: jnp.concatenate([x, x * x], d.axis),
        lambda x: jnp.stack([x, -x, x * x], d.axis + 1),
        lambda x: jnp.repeat(x, stride, d.axis),
    )


@step(2)
def stencil(d):
    def padded(x):
        wide = jnp.pad(x, [(1, 1) if axis == d.axis else (0, 0) for axis in range(d.rank)])
        return 0.5 * x + 0.25 * (wide[d.along(slice(2, None))] + wide[d.along(slice(-2))])

    def periodic(x):
        return sum(jnp.roll(x, shift, axis) for shift in (1, -1) for axis in range(d.rank)) / (2 * d.rank)

    return d.one_of(padded, periodic)


@step(1)
def window(d):
    width = d.count(2 * d.size, 2, min(d.length, 64))
    window, strides = (
        [n if axis == d.axis else 1 for axis in range(d.rank)] for n in (width, d.one_of(1, 2))
    )
    init, combine = d.one_of((0.0, lax.add), (-np.inf, lax.max))
    return lambda x: lax.reduce_window(x, init, combine, window, strides, "SAME")


@step(2)
def gather(d):
    d.needs(8 * d.size <= d.work)
    if d.rng.random() < 0.3:
        return lambda at, x: jnp.take_along_axis(x, at, d.axis), d.indices(d.shape, d.length)
    count = d.one_of(d.length, _between(d.rng, 1, 2 * d.length))
    return lambda at, x: x[d.along(at)], d.indices(count, d.length)


@step(2)
def scatter(d):
    d.needs(16 * d.size <= d.work)
    if d.rng.random() < 0.4:
        bins = _between(d.rng, 2, d.shape[0])
        return lambda at, x: jax.ops.segment_sum(x, at, bins), d.indices(d.shape[0], bins)
    count, how = _between(d.rng, 1, d.length), d.one_of("add", "set")
    values = d.floats(*d.shape[: d.axis], count, *d.shape[d.axis + 1 :])
    return lambda at, y, x: getattr(x.at[d.along(at)], how)(y), d.indices(count, d.length), values


@step(1)
def update(d):
    count = _between(d.rng, 1, d.length)
    block = lambda at, x: 2 * lax.dynamic_slice_in_dim(x, at // 2, count, d.axis)
    return lambda at, x: lax.dynamic_update_slice_in_dim(x, block(at, x), at, d.axis), d.indices((), d.length)


@step(3)
def product(d):
    columns = d.one_of(d.count(max(1, d.size // 16), high=4096), d.shape[-1])
    d.needs(columns * d.size <= 16 * d.work and d.size // d.shape[-1] * columns <= MOST_ELEMENTS)
    scale = d.shape[-1] ** -0.5
    if d.rank > 2 and d.rng.random() < 0.4:
        return lambda w, x: x @ w * scale, d.floats(*d.shape[:-2], d.shape[-1], columns)
    if d.rng.random() < 0.3:
        return lambda w, x: x @ w.T * scale, d.floats(columns, d.shape[-1])
    return lambda w, x: x @ w * scale, d.floats(d.shape[-1], columns)


@step(1)
def convolution(d):
    d.needs(d.rank in (3, 4) and d.shape[-1] <= 256)
    channels, taps = d.shape[-1], [d.one_of(1, 3, 3, 5)] * (d.rank - 2)
    groups, filters = d.one_of((1, channels), (1, _between(d.rng, 1, 64)), (channels, channels))
    d.needs(d.size * math.prod(taps) * filters // groups <= 4 * d.work)
    layout = ("NWC", "WIO", "NWC") if d.rank == 3 else ("NHWC", "HWIO", "NHWC")
    options = {"dimension_numbers": layout, "feature_group_count": groups}
    convolve = lambda w, x: 0.1 * lax.conv_general_dilated(x, w, [1] * len(taps), "SAME", **options)
    return convolve, d.floats(*taps, channels // groups, filters)


@step(1)
def ordering(d):
    d.needs(256 * d.size <= d.work)
    count = _between(d.rng, 1, min(d.shape[-1], 64))
    return d.one_of(lambda x: jnp.sort(x, d.axis), lambda x: lax.top_k(x, count)[0])


@step(1)
def noise(d):
    d.needs(32 * d.size <= d.work)
    key = jax.random.key(0)
    dropout = lambda key, x: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x, 0)
    return d.one_of(dropout, lambda key, x: x + jax.random.normal(key, x.shape, x.dtype)), key


@step(1)
def library(d):
    d.needs(64 * d.size <= d.work and d.dtype != jnp.bfloat16)
    length = d.shape[-1]
    if length > 64 or d.size * length > MOST_ELEMENTS or d.rng.random() < 0.4:
        return lambda w, x: jnp.fft.irfft(jnp.fft.rfft(x) * jnp.exp(1j * w), length), d.floats(
            length // 2 + 1
        )
    d.needs(8 * d.size * length**2 <= d.work)
    matrix = lambda x: x[..., None] * x[..., None, :] / (1 + (x * x).sum()) + jnp.eye(length, dtype=x.dtype)
    solve = lambda x: jnp.linalg.solve(matrix(x), x[..., None])[..., 0]
    factors = (
        jnp.linalg.cholesky,
        lambda a: abs(jnp.linalg.qr(a, "r")),
        lambda a: jnp.linalg.eigvalsh(a)[..., None],
    )
    factor = d.one_of(*factors, lambda a: jnp.linalg.svdvals(a)[..., None])
    return d.one_of(solve, lambda x: factor(matrix(x)).sum(-1))


@step(2)
def recurrence(d):
    d.needs(d.shape[0] > 1 and d.rank > 1 and 4096 * d.shape[0] <= d.work)
    body, keeps_all = d.body(d.shape[1:], d.shape[0]), d.rng.random() < 0.7

    def run(body, x):
        return lax.scan(lambda c, y: (jnp.tanh(_run(body, c) + y),) * 2, x[0], x)[keeps_all]

    return d.one_of(run, run, lambda body, x: lax.map(functools.partial(_run, body), x)), body


@step(2)
def iteration(d):
    trips = d.count(8 * max(d.size, 512), 2, 1000)
    advance = lambda body: lambda _, x: jnp.clip(_run(body, x), -3, 3)
    if d.rng.random() < 0.6:
        return lambda body, x: lax.fori_loop(0, trips, advance(body), x), d.body(d.shape, trips)
    return lambda n, body, x: lax.fori_loop(0, n, advance(body), x), np.int32(trips), d.body(d.shape, trips)


@step(1)
def sweep(d):
    trips = d.count(4096 + 8 * d.size // d.length, 2, 4 * d.length)
    row = d.shape[: d.axis] + d.shape[d.axis + 1 :] or (1,)
    body, at = d.body(row, trips), lambda i: d.along(i % d.length)
    changed = lambda body, i, x: jnp.tanh(_run(body, x[at(i + 1)].reshape(row))).reshape(x[at(i)].shape)
    return lambda body, x: lax.fori_loop(0, trips, lambda i, x: x.at[at(i)].set(changed(body, i, x)), x), body


@step(1)
def branch(d):
    arms = d.body(d.shape, 1), d.one_of([], d.body(d.shape, 1))
    choose = lambda p, arms, x: lax.cond(p, *(functools.partial(_run, arm) for arm in arms), x)
    return choose, np.bool_(d.rng.integers(2)), arms
