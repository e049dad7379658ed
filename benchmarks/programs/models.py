"""Whole programs, in which XLA keeps the large matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import cross_entropy, layer_norm, normal, program, scaled


@program
def mlp_train_step(rng, size):
    def loss(params, x, labels):
        for w, gain, bias in params[:-1]:
            x = jax.nn.gelu(layer_norm(x @ w, gain, bias))
        return cross_entropy(x @ params[-1], labels)

    def fn(params, x, labels):
        value, grads = jax.value_and_grad(loss)(params, x, labels)
        return value, jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)

    params = [(normal(rng, 128, 128) / 11, 1 + normal(rng, 128) / 10, normal(rng, 128)) for _ in range(3)]
    n = scaled(1024, size)
    return fn, (
        [*params, normal(rng, 128, 10) / 11],
        normal(rng, n, 128),
        rng.integers(0, 10, n, dtype=np.int32),
    )


@program
def transformer_block(rng, size):
    def fn(x, qkv, out, up, down):
        q, k, v = jnp.moveaxis((layer_norm(x, 1.0, 0.0) @ qkv).reshape(*x.shape[:2], 3, 4, 32), 2, 0)
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out
        return x + jax.nn.gelu(layer_norm(x, 1.0, 0.0) @ up) @ down

    weights = [normal(rng, a, b) / a**0.5 for a, b in [(128, 384), (128, 128), (128, 512), (512, 128)]]
    return fn, (normal(rng, scaled(4, size), 256, 128), *weights)


@program
def leapfrog_logistic_regression(rng, size):
    def fn(weights, momentum, x, y):
        def energy(w):
            logits = x @ w
            return (jax.nn.softplus(logits) - y * logits).sum() + 0.5 * (w * w).sum()

        def step(_, state):
            w, p = state
            p = p - 0.002 * jax.grad(energy)(w)
            return w + 0.002 * p, p

        return lax.fori_loop(0, 100, step, (weights, momentum))

    n = scaled(2000, size)
    return fn, (
        normal(rng, 12) / 4,
        normal(rng, 12),
        normal(rng, n, 12),
        (normal(rng, n) > 0).astype(np.float32),
    )
