"""Small programs whose groups the tests of the tools know."""

import inspect

import jax
import jax.numpy as jnp

from tests.support import normal

X = normal(24, 1200)


def on_xla(x):
    return jax.lax.approx_max_k(x, x.shape[-1])[0]


def two_groups(x):
    shifted = jnp.exp(x - x.max(-1, keepdims=True))
    ordered = jax.lax.approx_max_k(shifted, x.shape[-1])[0]
    squashed = jnp.tanh(ordered * 3)
    return squashed / squashed.sum(-1, keepdims=True)


def broken_loop(x):
    def step(rows, scale):
        rows = jnp.tanh(rows * scale) - rows.mean(-1, keepdims=True)
        return jax.lax.approx_max_k(rows, x.shape[-1])[0], None

    return jax.lax.scan(step, x, jnp.float32([0, 0, 1, 2]))[0]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + n for n, line in enumerate(lines) if text in line)
    return number
