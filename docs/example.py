"""Prints how cinnjax fuses the gradient of a layer norm, and times it against jax.jit."""

import jax
import jax.numpy as jnp

import cinnjax


def loss(gain, x):
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    return jnp.tanh(centred * scale * gain).sum()


step = cinnjax.fuse(jax.grad(loss, argnums=(0, 1)))  # where jax.jit was
args = jnp.ones(1024), jax.random.normal(jax.random.key(0), (4096, 1024))

print(cinnjax.explain(step, *args))
print(cinnjax.benchmark(step, *args))
