"""The register of programs, and what several of them use.

A builder takes a random generator and a size factor and returns `(fn, args)`. Size 1 takes `jax.jit` about
0.3 to 30 ms on two cores. Names that end in `_f64` run under `jax.enable_x64`.
"""

import jax
import numpy as np
from jax import lax

BUILDERS = {}


def program(build):
    """Registers `build` as "family/name", where the family is its module or folder under `programs`."""
    family = build.__module__.split(".")[2]
    BUILDERS[f"{family}/{build.__name__}"] = build
    return build


def scaled(n, size):
    return max(2, int(n * size))


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def uniform(rng, low, high, *shape):
    return rng.uniform(low, high, shape).astype(np.float32)


def indices(rng, limit, *shape):
    return rng.integers(0, limit, shape, dtype=np.int32)


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def cross_entropy(logits, labels):
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    return -(targets * jax.nn.log_softmax(logits)).sum(-1).mean()
