"""Kinds of job that JAX users report as slow. Their sizes are fixed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import normal, program, uniform


def _key_bits(rng):
    return rng.integers(0, 2**32, 2, dtype=np.uint32)


@program
def while_scalar_walk(rng, size):
    """Data-dependent while loop, one table read and a few scalar ops a trip."""

    def fn(hops, tolls):
        hops, tolls = jnp.asarray(hops), jnp.asarray(tolls)

        def step(state):
            at, paid, trips = state
            return at + hops[at], paid + tolls[at], trips + 1

        zero = jnp.int32(0)
        return lax.while_loop(lambda s: s[0] < hops.shape[0], step, (zero, zero, zero))

    n = 200_000  # About 100,000 trips.
    return fn, (rng.integers(1, 4, n, dtype=np.int32), rng.integers(0, 9, n, dtype=np.int32))


@program
def orbit_scan_grad_f64(rng, size):
    """Gradient through 600 leapfrog steps of a star and three light planets."""

    def loss(mass, pos, vel):
        def step(state, _):
            p, v = state
            p = p + 0.005 * v
            gap = p[None] - p[:, None]
            pull = mass * (jnp.sum(gap * gap, -1) + jnp.eye(4)) ** -1.5
            v = v + 0.01 * jnp.sum(pull[..., None] * gap, 1)
            return (p + 0.005 * v, v), v[0, 0]

        _, wobble = lax.scan(step, (pos, vel), length=600)
        return 1e6 * jnp.sum(wobble**2)

    radius, phase = np.array([1.0, 1.7, 2.9]), rng.uniform(0, 6.28, 3)
    pos, vel = np.zeros((4, 3)), np.zeros((4, 3))
    pos[1:] = np.stack([radius * np.cos(phase), radius * np.sin(phase), 0.01 * radius], 1)
    vel[1:, :2] = np.stack([-np.sin(phase), np.cos(phase)], 1) / np.sqrt(radius)[:, None]
    return jax.value_and_grad(loss, (0, 1, 2)), (np.array([1.0, 1e-4, 2e-4, 1e-4]), pos, vel)


@program
def tridiagonal_sweeps(rng, size):
    """Implicit diffusion in 4096 columns: forward and reverse scans on the last axis."""

    def fn(mix, heat):
        def down(above, row):
            k, q = row
            pivot = 1 + 2 * k - k * above[0]
            here = k / pivot, (q + k * above[1]) / pivot
            return here, here

        def up(below, row):
            here = row[1] + row[0] * below
            return here, here

        zero = jnp.zeros_like(heat[:, 0])
        _, rows = lax.scan(down, (zero, zero), (mix.T, heat.T))
        return lax.scan(up, zero, rows, reverse=True)[1].T

    return fn, (uniform(rng, 0.1, 2, 4096, 96), normal(rng, 4096, 96))


@program
def scan_inplace_buffer(rng, size):
    """Scan that reads one cell of a big carry and rewrites a short overlapping window."""

    def fn(shelf, spots):
        def step(shelf, at):
            taken = shelf[at + 3]
            window = lax.dynamic_slice(shelf, (at + 2,), (12,))
            return lax.dynamic_update_slice(shelf, window[::-1], (at,)), taken

        return lax.scan(step, shelf, spots)

    return fn, (normal(rng, 8192), rng.integers(0, 8192 - 16, 3000, dtype=np.int32))


@program
def roll_finite_volume(rng, size):
    """Two slope-limited periodic Burgers steps written with jnp.roll."""

    def outflow(u, axis):
        ahead, behind = jnp.roll(u, -1, axis) - u, u - jnp.roll(u, 1, axis)
        slope = 0.5 * (jnp.sign(ahead) + jnp.sign(behind)) * jnp.minimum(abs(ahead), abs(behind))
        near, far = u + 0.5 * slope, jnp.roll(u - 0.5 * slope, -1, axis)
        flux = 0.25 * (near**2 + far**2) - 0.5 * jnp.maximum(abs(near), abs(far)) * (far - near)
        return flux - jnp.roll(flux, 1, axis)

    def fn(u):
        for _ in range(2):
            u = u - 0.1 * (outflow(u, 0) + outflow(u, 1))
        return u

    return fn, (uniform(rng, -1, 1, 256, 256),)


@program
def total_variation_3d_grad(rng, size):
    """Smoothed total variation of a volume and its gradient: slices feeding a sum."""

    def penalty(v):
        core = v[:-1, :-1, :-1]
        steps = v[1:, :-1, :-1] - core, v[:-1, 1:, :-1] - core, v[:-1, :-1, 1:] - core
        return jnp.sqrt(sum(s * s for s in steps) + 1e-3).sum()

    return jax.value_and_grad(penalty), (normal(rng, 96, 96, 96),)


@program
def cumsum_columns_f64(rng, size):
    """Running integrals along the first and along the last axis."""

    def fn(density, thickness):
        load = jnp.cumsum(density * thickness[:, None, None], axis=0)
        return load, jnp.cumsum(density, axis=2)

    return fn, (rng.uniform(1, 2, (64, 48, 96)), rng.uniform(0.5, 5, 64))


@program
def argsort_columns(rng, size):
    """Argsort of many short columns, then reorder a second array by it."""

    def fn(score, payload):
        return jnp.take_along_axis(payload, jnp.argsort(score, axis=0), axis=0)

    return fn, (normal(rng, 64, 768), normal(rng, 64, 768))


@program
def metropolis_loop(rng, size):
    """Random-walk Metropolis that splits a key and draws a few numbers every step.

    Accept/reject is discontinuous: one rounding difference can change the chain.
    """

    def fn(bits, x0, stiffness):
        def energy(x):
            return jnp.sum(stiffness * (x * x - 1) ** 2)

        def step(_, state):
            key, x, total = state
            key, move_key, coin_key = jax.random.split(key, 3)
            offer = x + 0.2 * jax.random.normal(move_key, x.shape)
            take = jnp.log(jax.random.uniform(coin_key)) < energy(x) - energy(offer)
            x = jnp.where(take, offer, x)
            return key, x, total + x

        start = jax.random.wrap_key_data(bits), x0, jnp.zeros_like(x0)
        return lax.fori_loop(0, 600, step, start)[2] / 600

    return fn, (_key_bits(rng), normal(rng, 8), uniform(rng, 0.5, 1.5, 8))


@program
def dirichlet_draws(rng, size):
    """Dirichlet samples: a rejection loop for every element.

    A rounding difference can flip a rejection and change a single row.
    """

    def fn(bits, counts):
        return jax.random.dirichlet(jax.random.wrap_key_data(bits), counts + 0.5)

    return fn, (_key_bits(rng), rng.poisson(3, (512, 8)).astype(np.float32))


@program
def segment_softmax(rng, size):
    """Softmax over ragged groups of edges: scatter-max, gather, scatter-add."""
    nodes, edges = 5000, 250_000

    def fn(score, owner):
        top = jax.ops.segment_max(score, owner, nodes, indices_are_sorted=True)
        lifted = jnp.exp(score - top[owner])
        return lifted / jax.ops.segment_sum(lifted, owner, nodes, indices_are_sorted=True)[owner]

    return fn, (normal(rng, edges), np.sort(rng.integers(0, nodes, edges, dtype=np.int32)))


@program
def small_batched_solve(rng, size):
    """8000 independent three-parameter ridge fits through linalg.solve."""

    def fit(design, seen):
        return jnp.linalg.solve(design.T @ design + jnp.eye(3), design.T @ seen)

    return jax.vmap(fit), (normal(rng, 8000, 9, 3), normal(rng, 8000, 9))


@program
def depthwise_conv(rng, size):
    """Channels-last 3x3 depthwise convolution with bias and ReLU6."""

    def fn(x, taps, bias):
        y = lax.conv_general_dilated(
            x,
            taps,
            (1, 1),
            "SAME",
            feature_group_count=x.shape[-1],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return jnp.clip(y + bias, 0, 6)

    return fn, (normal(rng, 2, 48, 48, 64), normal(rng, 3, 3, 1, 64), normal(rng, 64))
