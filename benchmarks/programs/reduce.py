"""Reductions over other axes, and over values that never need to exist in memory."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs.common import normal, program, scaled


@program
def batch_norm(rng, size):
    def fn(x):
        mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
        return jax.nn.relu((x - mean) * lax.rsqrt(var + 1e-5)), mean, var

    return fn, (normal(rng, scaled(16, size), 32, 32, 64),)


@program
def summary_statistics(rng, size):
    def fn(x):
        return x.min(), x.max(), x.argmax(), jnp.abs(x).mean(), jnp.isclose(x, 0, atol=0.01).sum()

    return fn, (normal(rng, scaled(2_000_000, size)),)


@program
def kmeans_assign(rng, size):
    def fn(points, centres):
        distances = ((points[:, None] - centres[None]) ** 2).sum(-1)
        return distances.argmin(1), distances.min(1).sum()

    return fn, (normal(rng, scaled(8000, size), 16), normal(rng, 32, 16))


@program
def nbody_forces(rng, size):
    def fn(position, mass):
        offset = position[None] - position[:, None]
        weight = mass * lax.rsqrt((offset**2).sum(-1) + 0.01) ** 3
        return (offset * weight[..., None]).sum(1)

    n = scaled(1024, size**0.5)
    return fn, (normal(rng, n, 3), abs(normal(rng, n)))


@program
def mixture_log_likelihood_grad_f64(rng, size):
    def fn(means, log_scales, x):
        z = (x[:, None] - means) * jnp.exp(-log_scales)
        return jax.nn.logsumexp((-0.5 * z * z - log_scales).sum(-1), axis=1).mean()

    data = rng.standard_normal((scaled(10_000, size), 4))
    return jax.value_and_grad(fn, (0, 1)), (rng.standard_normal((8, 4)), rng.uniform(0, 0.5, (8, 4)), data)
