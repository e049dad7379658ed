"""Prints how cinnjax fuses the training step of a small network, where its time goes, and what it gains."""

import jax
import jax.numpy as jnp

import cinnjax


def loss(layers, x, labels):
    for w, b in layers[:-1]:
        x = jax.nn.gelu(jax.nn.standardize(x @ w + b))
    w, b = layers[-1]
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w + b), labels[:, None], 1).mean()


@cinnjax.fuse  # where jax.jit was
def step(layers, x, labels):
    value, gradients = jax.value_and_grad(loss)(layers, x, labels)
    return jax.tree.map(lambda p, g: p - 0.1 * g, layers, gradients), value


keys, widths = jax.random.split(jax.random.key(0), 4), [64, 128, 128, 10]
shapes = zip(keys, widths, widths[1:], strict=False)
layers = [(jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n)) for key, m, n in shapes]
x = jax.random.normal(keys[-1], (1024, 64))
args = layers, x, x[:, :10].argmax(1)

print(cinnjax.explain(step, *args))
print(cinnjax.profile(step, *args))
print(cinnjax.benchmark(step, *args))
