"""Timing and comparison that hold up on a noisy machine."""

import statistics
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import cinnjax
from benchmarks import programs

TOLERANCE = {"float64": 1e-6, "float32": 5e-4, "float16": 1e-2, "bfloat16": 1e-2}

# A rounding can flip an argmin or a comparison, so this share of an integer result may differ.
_FLIPS = 1e-3
_PEER_TOLERANCE = 1e-2

# A smaller copy times the call, and not the memory.
_LEAST_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Side:
    """One compiler on one program. Times are in seconds."""

    call: float
    first_call: float
    temporary_bytes: int


@dataclass(frozen=True)
class Result:
    """`copy` is the time of a plain copy that moves as many bytes as the arguments and results hold."""

    name: str
    jit: Side
    fused: Side
    torch: float | None
    copy: float | None
    agrees: bool

    @property
    def speedup(self):
        return self.jit.call / self.fused.call


def run(name, size=1.0, seed=0, peers=None):
    """Measures one program. `peers` is the `torch_peer` module, where PyTorch is wanted."""
    with programs.built(name, size, seed) as (fn, host_args):
        args = jax.block_until_ready(jax.device_put(host_args))
        jax.eval_shape(fn, *args)  # Fills libraries' own caches, so that neither side pays for them.
        compiled = jax.jit(fn), cinnjax.fuse(fn)
        (expected, *jit_costs), (actual, *fused_costs) = (_first_call(f, args) for f in compiled)
        calls = [lambda f=f: jax.block_until_ready(f(*args)) for f in compiled]
        jit, fused = seconds_per_call(calls)
        if jit < 1.2 * fused:  # A near tie needs more samples to rise above the noise.
            jit, fused = seconds_per_call(calls, rounds=40, burst=0.01)
        torch = _peer_seconds(peers, name, host_args, expected) if peers and name in peers.PEERS else None
        copy = _copy_seconds(sum(leaf.nbytes for leaf in jax.tree.leaves((args, expected))))
        return Result(
            name, Side(jit, *jit_costs), Side(fused, *fused_costs), torch, copy, agree(actual, expected)
        )


def seconds_per_call(calls, rounds=5, burst=0.03):
    """The median time of each call. They take turns, so that drift in the machine hits all alike."""
    medians = [[] for _ in calls]
    for _ in range(rounds):
        for call, results in zip(calls, medians, strict=True):
            call()
            samples = []
            deadline = time.perf_counter() + burst
            while not samples or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
            results.append(statistics.median(samples))
    return [statistics.median(results) for results in medians]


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


def _first_call(fn, args):
    jax.clear_caches()
    start = time.perf_counter()
    results = jax.block_until_ready(fn(*args))
    seconds = time.perf_counter() - start
    return results, seconds, fn.lower(*args).compile().memory_analysis().temp_size_in_bytes


def _peer_seconds(peers, name, args, expected):
    call = peers.compiled_call(name, args)
    if (error := relative_error(peers.to_numpy(call()), expected)) > _PEER_TOLERANCE:
        raise RuntimeError(f"{name}: PyTorch's result differs from jax.jit's by {error:.0e}")
    (seconds,) = seconds_per_call([call])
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

    return seconds_per_call([call], rounds=3, burst=0.01)[0]
