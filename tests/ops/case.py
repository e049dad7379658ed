"""An entry of the catalogue of operations."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import assert_close, assert_equal


@dataclass(frozen=True)
class Case:
    name: str
    fn: Callable
    args: tuple
    compare: Callable
    reference: Callable | None

    @property
    def needs_x64(self):
        return any(arg.real.dtype.itemsize == 8 for arg in self.args)

    def expected(self):
        if self.reference is None:
            return self.fn(*map(jnp.asarray, self.args))
        with np.errstate(all="ignore"):
            return self.reference(*self.args)


def case(name, fn, *args, compare=assert_equal, reference=None):
    """`fn(*args)` must match `reference(*args)`, or else un-jitted `fn`. 64-bit arguments turn on x64."""
    return Case(name, fn, tuple(map(np.asarray, args)), compare, reference)


def within(rtol, atol=0.0):
    return lambda got, want: assert_close(got, want, rtol, atol)


def indices(low, high, *shape, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, dtype=np.int32)


def grad_of(fn):
    """The gradient in the first argument of a sum of `fn`'s result, weighted so that every place differs."""

    def total(*args):
        result = fn(*args)
        return jnp.sum(result * (jnp.arange(result.size) % 5 - 2).reshape(result.shape))

    return jax.grad(total)
