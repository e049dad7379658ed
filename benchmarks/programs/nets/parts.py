"""What several networks use."""

import jax
import numpy as np
import optax

from benchmarks.programs.common import normal


def count(n, size):
    return max(1, round(n * size))


def matrix(rng, *shape):
    return normal(rng, *shape) * np.float32(shape[-2] ** -0.5)


def dense(rng, n, m):
    return {"w": matrix(rng, n, m), "b": 0.02 * normal(rng, m)}


def affine(p, x):
    return x @ p["w"] + p["b"]


def variables(rng, model, *inputs):
    """Random variables for a Linen model, without compiling its initialisers."""

    def fill(path, leaf):
        if path[-1].key in ("scale", "var"):
            return 1 + 0.02 * normal(rng, *leaf.shape)
        if path[-1].key == "kernel":
            split = leaf.ndim == 3 and path[-2].key != "out"
            fan_in = leaf.shape[0] if split else np.prod(leaf.shape[:-1])
            return normal(rng, *leaf.shape) * np.float32(fan_in**-0.5)
        return 0.05 * normal(rng, *leaf.shape)

    return jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), *inputs))


def training(loss, optimiser, params, *batch):
    """One step. Give Adam a large `eps`, or a gradient that is only rounding noise becomes a full step."""

    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimiser.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), jax.eval_shape(optimiser.init, params))
    return step, (params, state, *batch)
