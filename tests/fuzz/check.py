"""What a generated program calls: its data, and the comparison with JAX."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from cinnjax.ir.loops import Binding, While, loops, statements
from cinnjax.policy import partition as limits
from cinnjax.policy.plan import Plan
from tests.fuzz.guard import guarded
from tests.fuzz.program import kind_of
from tests.fuzz.reference import evaluate
from tests.plans import decisions
from tests.support import (
    assert_equal,
    compiles,
    factorising,
    host_with,
    left_to_xla,
    lower_natively,
    pieces_of,
)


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


def check(
    program,
    inputs,
    *,
    backend,
    x64,
    vector_bits,
    threads,
    guard,
    l2_bytes=None,
    piece=None,
    deny=(),
    donate=(),
    plan=None,
    in_lapack=None,
):
    """Raises if cinnjax and JAX differ. Returns words for what was reached.

    One of "all", "some" and "none" tells how much ran on our kernels, and the others name their schedules.
    """
    with jax.enable_x64(x64), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        arrays = [jax.device_put(array.copy()) for array in inputs]
        jitted = jax.jit(program)  # so that the compiler and the reference share one trace
        with (
            host_with(vector_bits, threads, l2_bytes),
            pieces_of(piece or limits.PIECE_EQUATIONS),
            factorising(in_lapack),
            guarded() if guard else contextlib.nullcontext(),
            compiles() as made,
        ):
            options = {"backend": backend, "deny": deny, "plan": Plan(**plan or {}), "donate_argnums": donate}
            lowered = lower_natively(jitted, *arrays, **options)
            results = jax.block_until_ready(lowered.compile()(*arrays))
        for position, array in enumerate(arrays):
            if position not in donate:
                assert np.asarray(array).tobytes() == inputs[position].tobytes(), f"input {position} changed"
        try:
            with np.errstate(all="ignore"):
                assert_equal(results, evaluate(jitted.trace(*inputs).jaxpr, *inputs))
        except Exception:
            # Un-jitted JAX has the last word. XLA's fusions have faults of their own.
            assert_equal(results, program(*map(jnp.asarray, inputs)))
    if "custom_call @cinnjax" not in lowered.as_text():
        return {"none"}
    return {"some" if left_to_xla(lowered) else "all"}.union(*map(_schedules, made))


def _schedules(compiled):
    """The kinds of loop in a group's kernels, and the decisions that led there."""
    body = compiled.program.body
    words = {loop.binding.name.lower() for loop in loops(body) if loop.binding is not Binding.NONE}
    words |= {"calls" for stmt in body if stmt.invokes}
    return (
        words | decisions(compiled.plan) | {"while" for stmt in statements(body) if isinstance(stmt, While)}
    )


def run(source):
    """Runs the source of a generated program, and returns what its `check` did."""
    namespace = {}
    exec(compile(source, "<generated>", "exec"), namespace)
    return namespace["outcome"]
