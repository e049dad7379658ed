"""Element-wise chains."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs.common import normal, program, scaled


def _adam(params, grads, m, v):
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
    params = jax.tree.map(lambda p, m, v: p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), params, m, v)
    return params, m, v


@program
def bias_gelu(rng, size):
    return lambda x, b: jax.nn.gelu(x + b), (normal(rng, scaled(512, size), 2048), normal(rng, 2048))


@program
def adam_update(rng, size):
    def tree():
        shapes = [(scaled(256, size), 256), (256,)] * 8
        return [normal(rng, *shape) for shape in shapes]

    return _adam, (tree(), tree(), tree(), [abs(v) + 0.1 for v in tree()])


@program
def black_scholes(rng, size):
    def fn(spot, strike, years):
        spread = 0.3 * jnp.sqrt(years)
        d1 = (jnp.log(spot / strike) + 0.065 * years) / spread
        cdf = jax.scipy.stats.norm.cdf
        discounted = strike * jnp.exp(-0.02 * years)
        call = spot * cdf(d1) - discounted * cdf(d1 - spread)
        return call, call - spot + discounted

    n = scaled(500_000, size)
    return fn, tuple(rng.uniform(lo, hi, n).astype(np.float32) for lo, hi in [(5, 30), (1, 99), (0.2, 9)])


@program
def haversine_f64(rng, size):
    def fn(lat1, lon1, lat2, lon2):
        h = jnp.sin((lat2 - lat1) / 2) ** 2 + jnp.cos(lat1) * jnp.cos(lat2) * jnp.sin((lon2 - lon1) / 2) ** 2
        return 12742.0 * jnp.arcsin(jnp.sqrt(h))

    return fn, tuple(rng.uniform(-1.2, 1.2, scaled(200_000, size)) for _ in range(4))


@program
def dropout(rng, size):
    def fn(key, x):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    return fn, (jax.random.key(1), normal(rng, scaled(1024, size), 768))
