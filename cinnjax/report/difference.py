"""Tells a wrong result from one that was only rounded in another order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Verdict = Literal["not run", "identical", "close", "sensitive", "differs"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
"""From the best to the worst."""

# XLA keeps narrow floats wide between operations, where we round after each, and it sums in another order.
_TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}

# A difference is put down to sensitivity if it is at most this many times what a nudge of the inputs causes.
_NOISE_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Difference:
    """How an array compares with XLA's.

    An element's error is `|got - expected| / (|expected| + typical)`, where `typical` is the median magnitude
    of XLA's nonzero elements. `error` is the largest, at `index`. `wrong` elements are past the tolerance.
    """

    verdict: Verdict
    error: float = 0.0
    wrong: int = 0
    size: int = 0
    index: tuple[int, ...] = ()
    got: Any = None
    expected: Any = None

    @property
    def severity(self) -> tuple[int, float]:
        return VERDICTS.index(self.verdict), self.error


def compare(
    got: NDArray[Any], expected: NDArray[Any], nudged: Sequence[NDArray[Any]], rtol: float | None
) -> Difference:
    """`nudged` are XLA's results for inputs that `nudge` has moved."""
    if got.tobytes() == expected.tobytes():
        return Difference("identical", size=got.size)
    tolerance = _TOLERANCES.get(expected.dtype.name, 0.0)
    tolerance = rtol if rtol is not None and tolerance else tolerance
    errors = _errors(got, expected)
    wrong = int(np.count_nonzero(errors > tolerance))
    verdict: Verdict = "differs" if wrong else "close"
    if wrong and nudged:
        noises = [_errors(other, expected) for other in nudged]
        moved = max(np.count_nonzero(noise > tolerance) for noise in noises)
        # An infinite noise would excuse anything.
        loudest = max(np.linalg.norm(noise[np.isfinite(noise)]) for noise in noises)
        if wrong <= _NOISE_FACTOR * moved and np.linalg.norm(errors) <= _NOISE_FACTOR * loudest:
            verdict = "sensitive"
    index = tuple(map(int, np.unravel_index(np.argmax(errors), got.shape)))
    return Difference(verdict, float(errors.max()), wrong, got.size, index, got[index], expected[index])


def _errors(got: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """A NaN or an infinity on one side alone is an infinite error."""
    with np.errstate(all="ignore"):
        got, expected = got.ravel(), expected.ravel()
        a, b = got.astype(np.float64), expected.astype(np.float64)
        magnitudes = np.abs(b[np.isfinite(b) & (b != 0)])
        typical = np.median(magnitudes) if magnitudes.size else 1.0
        errors = np.nan_to_num(np.abs(a - b) / (np.abs(b) + typical), nan=np.inf, posinf=np.inf)
        # Two 64-bit integers can differ, and yet be the same float.
        errors = np.maximum(errors, np.finfo(np.float64).tiny)
        return np.where((got == expected) | (np.isnan(a) & np.isnan(b)), 0.0, errors)


def nudge(x: jax.Array, trial: int) -> jax.Array:
    """`x` with each fraction moved up or down by a few roundings. Whole numbers are taken to be exact."""
    if x.dtype.name not in _TOLERANCES:
        return x
    info = ml_dtypes.finfo(x.dtype)
    step = float(info.eps) * (4 if info.bits >= 32 else 1)
    up = jax.random.bernoulli(jax.random.key(trial), shape=x.shape)
    return jnp.where(x == jnp.floor(x), x, x + jnp.where(up, x, -x) * step)
