"""What a generated program calls: its data, and the comparison with JAX."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from tests.fuzz.guard import guarded
from tests.fuzz.program import kind_of
from tests.support import assert_equal, host_with, left_to_xla, lower_natively

# The reference spends nearly all its time compiling.
_QUICK_COMPILE = {"xla_backend_optimization_level": 0}


def data(shape, dtype, bound, seed, wild=False):
    """Whole numbers up to `bound` in size. `wild` mixes in an integer's extremes, or NaN and infinities."""
    rng, kind = np.random.default_rng(seed), kind_of(dtype)
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    array = np.asarray(rng.integers(0 if kind == "u" else -bound, bound + 1, shape)).astype(dtype)
    if wild and kind == "f":
        # Few enough that most rows and sums stay finite.
        extremes, share = [np.nan, np.inf, -np.inf], min(0.2, 3 / max(array.size, 1))
    elif wild:
        info = np.iinfo(dtype)
        extremes, share = [info.min, info.max, info.max // 2 + 1, info.min + 1, info.max // 3], 0.25
    else:
        return array
    return np.where(rng.random(shape) < share, rng.choice(np.array(extremes, dtype), shape), array).astype(
        dtype
    )


def check(program, inputs, *, backend, x64, vector_bits, threads, guard, donate=()):
    """Raises if cinnjax and JAX differ. Returns how much ran on our kernels: "all", "some" or "none"."""
    with jax.enable_x64(x64), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        arrays = [jax.device_put(array.copy()) for array in inputs]
        with host_with(vector_bits, threads), guarded() if guard else contextlib.nullcontext():
            lowered = lower_natively(program, *arrays, backend=backend, donate_argnums=donate)
            results = jax.block_until_ready(lowered.compile()(*arrays))
        for position, array in enumerate(arrays):
            if position not in donate:
                assert np.asarray(array).tobytes() == inputs[position].tobytes(), f"input {position} changed"
        try:
            assert_equal(results, jax.jit(program, compiler_options=_QUICK_COMPILE)(*inputs))
        except AssertionError:
            # XLA's fusions have faults of their own, so un-jitted JAX has the last word.
            assert_equal(results, program(*map(jnp.asarray, inputs)))
    if "custom_call @cinnjax" not in lowered.as_text():
        return "none"
    return "some" if left_to_xla(lowered) else "all"


def run(source):
    """Runs the source of a generated program, and returns what its `check` did."""
    namespace = {}
    exec(compile(source, "<generated>", "exec"), namespace)
    return namespace["outcome"]
