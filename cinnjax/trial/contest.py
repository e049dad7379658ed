"""Finds the fastest of some versions of a program that gives the right results, and remembers the verdict.

It knows nothing of where the versions or the arguments come from, or of the device that runs them.
"""

from __future__ import annotations

import hashlib
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from cinnjax.policy import tuning
from cinnjax.runtime import cache, machine
from cinnjax.trial import difference, timing
from cinnjax.trial.runner import Runner, with_new_refs

Outcome = Literal["faster", "no faster", "same code", "differs", "failed"]


@dataclass(frozen=True, slots=True)
class Attempt:
    """A version against the best one before it. `speedup` is over the baseline, if it was timed."""

    name: str
    outcome: Outcome
    speedup: float | None = None
    detail: str = ""


@dataclass(frozen=True, slots=True)
class _Entrant:
    runner: Runner
    arrays: list[difference.Array]
    seconds: float
    speedup: float


class Contest:
    """Each version is a jitted function of `arguments`. The baseline's results are right by definition."""

    def __init__(self, baseline: Any, arguments: Any, donates: bool) -> None:
        self._arguments, self._donates = arguments, donates
        self._programs = {self._compiled(baseline)}
        self._baseline = self._best = self._entrant(baseline)

    @property
    def baseline_seconds(self) -> float:
        return self._baseline.seconds

    def enter(
        self, name: str, function: Any, is_sound: Callable[[], bool] = lambda: False, wins_ties: bool = False
    ) -> Attempt:
        """If the outcome is "faster", `function` is the best from now on.

        A program may magnify rounding. So `is_sound` has the last word on a winner whose results differ.
        """
        try:
            if (program := self._compiled(function)) in self._programs:
                return Attempt(name, "same code")
            self._programs.add(program)
            entrant = self._entrant(function)
        except Exception as error:
            return Attempt(name, "failed", detail=f"{type(error).__name__}: {error}")
        ratio, wins = self._race(entrant, wins_ties)
        speedup = self._best.speedup * ratio
        if not wins:
            return Attempt(name, "no faster", speedup)
        mismatch = _mismatch(entrant, self._best) and _mismatch(entrant, self._baseline)
        if mismatch and not is_sound():
            return Attempt(name, "differs", speedup, mismatch)
        self._best = _Entrant(entrant.runner, entrant.arrays, self._baseline.seconds / speedup, speedup)
        return Attempt(name, "faster", speedup)

    def _compiled(self, function: Any) -> bytes:
        """What tells its program from others."""
        args, kwargs = self._arguments
        lowered = function.lower(*args, **kwargs)
        lowered.compile()
        return hashlib.sha256(lowered.as_text().encode()).digest()

    def _entrant(self, function: Any) -> _Entrant:
        runner = Runner(function, with_new_refs(self._arguments), self._donates)
        written = [x[...] for x in runner.leaves if isinstance(x, jax.Ref)]
        arrays = [_on_host(x) for x in jax.tree.leaves((runner.result, written))]
        runner.result = None
        return _Entrant(runner, arrays, timing.burst(runner.call), 1.0)

    def _race(self, entrant: _Entrant, wins_ties: bool) -> tuple[float, bool]:
        """The best one's time over the entrant's. Some of many would win by luck, so each must win again."""
        ratio = timing.burst(self._best.runner.call) / entrant.seconds
        if ratio < tuning.HOPELESS_RATIO:
            return ratio, False
        for _ in range(tuning.RACES):
            best, new = timing.interleaved([self._best.runner.call, entrant.runner.call], tuning.RACE_SECONDS)
            ratio = statistics.median(best) / statistics.median(new)
            if wins_ties:
                return ratio, ratio > 1
            if not timing.is_clearly_faster(new, best):
                return ratio, False
        return ratio, True


def _on_host(x: Any) -> difference.Array:
    return np.array(jax.random.key_data(x) if jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


def _mismatch(entrant: _Entrant, reference: _Entrant) -> str:
    for number, (got, expected) in enumerate(zip(entrant.arrays, reference.arrays, strict=True)):
        found = difference.compare(got, expected, difference.allowed(got.dtype, None, in_while=False))
        if found.verdict == "differs":
            return f"result {number} has {found.got} for {found.expected} at {found.index}"
    return ""


def key(platform: str, *parts: object) -> str:
    """Names a contest on this machine, with its cards and driver. The `repr` of `parts` must be complete."""
    devices = [(device.device_kind, device.client.platform_version) for device in jax.devices(platform)]
    return cache.key("verdict", machine.host(), devices, parts)


def recall(key: str) -> Any:
    """What was stored as JSON under `key`, or None."""
    entry = cache.load(key)
    return None if entry is None else json.loads(entry)


def store(key: str, verdict: object) -> None:
    cache.store(key, json.dumps(verdict).encode())
