"""Timing that holds up on a noisy machine: the calls take turns in short bursts, so drift hits all alike."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

Timed = Callable[[], float]
"""Makes one call, and returns the seconds that it took."""

# Long enough for caches and threads to warm up after the other side's turn, short enough for many turns.
_BURST_SECONDS = 0.02
_LEAST_ROUNDS = 5

# A smaller difference than this comes and goes with the addresses of the arrays, however steady one run is.
_LEAST_RATIO = 1.03


def timed(call: Callable[[], object]) -> Timed:
    def measure() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return measure


def interleaved(
    calls: Sequence[Timed], seconds: float, progress: Callable[[float], None] = lambda share: None
) -> list[list[float]]:
    """For each call, its median time in each round. Rounds go on for about `seconds`."""
    rounds: list[list[float]] = [[] for _ in calls]
    start = time.perf_counter()
    for number in itertools.count(1):
        for call, medians in list(zip(calls, rounds, strict=True))[:: 1 if number % 2 else -1]:
            medians.append(burst(call))
        share = min((time.perf_counter() - start) / seconds, number / _LEAST_ROUNDS)
        if share >= 1:
            break
        progress(share)
    return rounds


def spread(rounds: Sequence[float]) -> tuple[float, float]:
    """Half of the rounds lie between these."""
    low, _, high = statistics.quantiles(rounds, method="inclusive")
    return low, high


def is_clearly_faster(rounds: Sequence[float], others: Sequence[float]) -> bool:
    """One side wins only if its spread is clear of the other's."""
    ratio = statistics.median(others) / statistics.median(rounds)
    return ratio > _LEAST_RATIO and spread(rounds)[1] < spread(others)[0]


def burst(call: Timed) -> float:
    """The first call only warms up, unless it is so slow that warmth cannot matter."""
    samples = [call()]
    if samples[0] > 10 * _BURST_SECONDS:
        return samples[0]
    deadline = time.perf_counter() + _BURST_SECONDS
    while len(samples) == 1 or time.perf_counter() < deadline:
        samples.append(call())
    return statistics.median(samples[1:])
