"""Measures a program as `cinnjax.benchmark` does, compares the results, and times its peers."""

import statistics
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import programs
from cinnjax.report.benchmark import Race, Timing
from cinnjax.trial import timing

TOLERANCE = {"float64": 1e-6, "float32": 5e-4, "float16": 1e-2, "bfloat16": 1e-2}

# A rounding can flip an argmin or a comparison, so this share of an integer result may differ.
_FLIPS = 1e-3
_PEER_TOLERANCE = 1e-2

# A peer that takes longer, as on bfloat16 that the host lacks, is timed by one call.
_LONG_CALL_SECONDS = 1

# A smaller copy times the call, and not the memory.
_LEAST_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Result:
    """`copy` is the time of a plain copy that moves as many bytes as the arguments and results hold."""

    name: str
    jit: Timing
    fused: Timing
    torch: float | None
    copy: float | None
    agrees: bool

    @property
    def speedup(self):
        return self.jit.median / self.fused.median


def run(name, size=1.0, seed=0, peers=None):
    """Measures one program. `peers` is the `torch_peer` module, where PyTorch is wanted."""
    with programs.built(name, size, seed) as (fn, host_args):
        race, timed = raced(fn, host_args)
        expected, torch = race.jit.result, None
        if peers and name in peers.PEERS:
            call = peers.compiled_call(name, host_args)
            torch = peer_seconds(f"PyTorch's {name}", call, peers.to_numpy, expected, _PEER_TOLERANCE)
        copy = _copy_seconds(bytes_held(host_args, expected))
        return Result(name, timed.jit, timed.fused, torch, copy, agree(race.fused.result, expected))


def raced(fn, args):
    """Both sides, which keep their results, and their times."""
    jax.clear_caches()  # Or earlier programs' code and arrays would pile up.
    race = Race(fn, args, {})
    timed = race.run(seconds=0.3)
    # A near tie needs more rounds to rise above the noise.
    return race, race.run(seconds=1.5) if timed.speedup < 1.2 else timed


def bytes_held(*trees):
    return sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(lambda *x: x, *trees))
    )


def agree(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return False
        if got.dtype.name in TOLERANCE:
            if relative_error(got, want) > TOLERANCE[got.dtype.name]:
                return False
        elif np.mean(np.asarray(got) != np.asarray(want)) > _FLIPS:
            return False
    return True


def relative_error(actual, expected):
    """The largest norm-wise error over the leaves; infinite if a shape, a NaN or an infinity differs."""
    worst = 0.0
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = (np.asarray(leaf).astype(np.float64) for leaf in pair)
        finite = np.isfinite(want)
        if got.shape != want.shape or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return np.inf
        error = np.linalg.norm(got[finite] - want[finite]) / max(np.linalg.norm(want[finite]), 1e-30)
        worst = max(worst, float(np.nan_to_num(error, nan=np.inf)))
    return worst


def _seconds(call, budget):
    (rounds,) = timing.interleaved([timing.timed(call)], budget)
    return statistics.median(rounds)


def peer_seconds(label, call, to_numpy, expected, tolerance, budget=0.15):
    """The time of another framework's `call`. If its results differ, it is not the same program."""
    if (error := relative_error(to_numpy(call()), expected)) > tolerance:
        raise RuntimeError(f"the result of {label} is off by {error:.0e}")
    once = timing.timed(call)()
    seconds = once if once > _LONG_CALL_SECONDS else _seconds(call, budget)
    time.sleep(0.05)  # Its threads spin for a while, and would slow whatever is timed next.
    return seconds


def _copy_seconds(bytes_moved):
    if bytes_moved < _LEAST_COPY_BYTES:
        return None
    # The negation makes XLA use all its threads, and the donation keeps page faults out of the time.
    copy = jax.jit(lambda target, source: -source, donate_argnums=0, keep_unused=True)
    target, source = (jnp.ones(bytes_moved // 8, jnp.float32) for _ in range(2))

    def call():
        nonlocal target
        target = copy(target, source).block_until_ready()

    return _seconds(call, 0.05)
