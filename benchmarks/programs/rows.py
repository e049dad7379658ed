"""Reductions along the last axis, with their producers and consumers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import cross_entropy, layer_norm, normal, program, scaled


@program
def softmax(rng, size):
    return jax.nn.softmax, (normal(rng, scaled(1024, size), 1000),)


@program
def rms_norm(rng, size):
    def fn(x, gain):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain

    return fn, (normal(rng, scaled(1024, size), 768), normal(rng, 768))


@program
def residual_layer_norm(rng, size):
    def fn(x, skip, gain, bias):
        return layer_norm(x + skip, gain, bias)

    n = scaled(1024, size)
    return fn, (normal(rng, n, 768), normal(rng, n, 768), normal(rng, 768), normal(rng, 768))


@program
def layer_norm_backward(rng, size):
    def fn(x, gain, bias, cotangent):
        return jax.vjp(layer_norm, x, gain, bias)[1](cotangent)

    n = scaled(1024, size)
    return fn, (normal(rng, n, 768), normal(rng, 768), normal(rng, 768), normal(rng, n, 768))


@program
def cross_entropy_grad(rng, size):
    n = scaled(256, size)
    labels = rng.integers(0, 4099, n, dtype=np.int32)
    return jax.value_and_grad(cross_entropy), (normal(rng, n, 4099), labels)


@program
def causal_softmax_bf16(rng, size):
    def fn(scores):
        mask = jnp.tril(jnp.ones(scores.shape[-2:], bool))
        masked = jnp.where(mask, scores.astype(jnp.float32) * 0.125, -jnp.inf)
        return jax.nn.softmax(masked).astype(scores.dtype)

    return fn, (normal(rng, scaled(16, size), 256, 256).astype(jnp.bfloat16),)
