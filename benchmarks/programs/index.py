"""Index arithmetic: slices, concatenation, windows, gathers and scatters."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import normal, program, scaled


@program
def rotary_embedding(rng, size):
    def fn(x):
        angle = jnp.arange(x.shape[1])[:, None] * 1e4 ** -(jnp.arange(32) / 32)
        cos, sin = jnp.cos(angle)[:, None], jnp.sin(angle)[:, None]
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).transpose(0, 2, 1, 3)

    return fn, (normal(rng, scaled(8, size), 128, 12, 64),)


@program
def reaction_diffusion_step(rng, size):
    def laplacian(a):
        return sum(jnp.roll(a, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * a

    def fn(u, v):
        reaction = u * v * v
        next_u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        return next_u, v + 0.08 * laplacian(v) + reaction - 0.1 * v

    n = scaled(700, size)
    return fn, (normal(rng, n, 700), normal(rng, n, 700))


@program
def embedding_bag(rng, size):
    def fn(table, ids):
        return jnp.where((ids != 0)[..., None], table[ids], 0).sum(1)

    return fn, (normal(rng, 10_000, 128), rng.integers(0, 10_000, (scaled(512, size), 32), dtype=np.int32))


@program
def graph_message_passing(rng, size):
    def fn(nodes, senders, receivers, weight):
        messages = jax.nn.relu(nodes[senders] - nodes[receivers]) * weight[:, None]
        return jax.ops.segment_sum(messages, receivers, nodes.shape[0])

    n = scaled(40_000, size)
    senders, receivers = rng.integers(0, 4000, (2, n), dtype=np.int32)
    return fn, (normal(rng, 4000, 32), senders, receivers, normal(rng, n))


@program
def resize_and_normalise(rng, size):
    def fn(images):
        shape = (images.shape[0], 224, 224, 3)
        resized = jax.image.resize(images.astype(jnp.float32), shape, "bilinear", antialias=False)
        return (resized / 255 - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])

    return fn, (rng.integers(0, 256, (scaled(4, size), 300, 400, 3), dtype=np.uint8),)


@program
def relu_max_pool(rng, size):
    def fn(x):
        return lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    return fn, (normal(rng, scaled(8, size), 56, 56, 64),)
