"""Tells a wrong result from one that was only rounded in another order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Verdict = Literal["not run", "identical", "close", "sensitive", "differs"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
"""From the best to the worst."""

# XLA keeps narrow floats wide between operations, where we round after each, and it sums in another order.
# The second of each pair is for a group that holds a `while`.
_TOLERANCES = {
    "float64": (1e-11, 1e-6),
    "float32": (1e-4, 1e-3),
    "float16": (1e-2, 1e-2),
    "bfloat16": (5e-2, 5e-2),
}

# A difference is put down to sensitivity if it is at most this many times what a nudge of the inputs causes.
_NOISE_FACTOR = 4
_NUDGES = 4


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


def allowed(dtype: Any, rtol: float | None, in_while: bool) -> float:
    """The tolerance. An adaptive loop magnifies rounding, and is not nudged, as it might then never end."""
    name = np.zeros((), dtype).real.dtype.name if dtype.name.startswith("complex") else dtype.name
    if name not in _TOLERANCES:
        return 0.0
    return rtol if rtol is not None else _TOLERANCES[name][in_while]


def compare(got: Array, expected: Array, tolerance: float) -> Difference:
    if got.tobytes() == expected.tobytes():
        return Difference("identical", size=got.size)
    errors = _errors(got, expected)
    wrong = int(np.count_nonzero(errors > tolerance))
    index = tuple(map(int, np.unravel_index(np.argmax(errors), got.shape)))
    verdict: Verdict = "differs" if wrong else "close"
    return Difference(verdict, float(errors.max()), wrong, got.size, index, got[index], expected[index])


def nudges(inputs: Sequence[Array]) -> Iterator[list[Array]]:
    """`inputs` with each fraction moved up or down by a few roundings. Whole numbers count as exact."""
    random = np.random.default_rng(0)

    def nudge(x: Array) -> Array:
        if np.iscomplexobj(x):
            return nudge(x.flatten().view(x.real.dtype)).view(x.dtype).reshape(x.shape)
        if x.dtype.name not in _TOLERANCES:
            return x
        wide = x.astype(np.float64)
        step = float(np.spacing(x.dtype.type(1))) * (4 if x.itemsize >= 4 else 1)
        with np.errstate(all="ignore"):
            moved = wide * (1 + random.choice([-step, step], x.shape))
            return np.where(wide == np.floor(wide), wide, moved).astype(x.dtype)

    return ([nudge(x) for x in inputs] for _ in range(_NUDGES))


def is_noise(got: Array, expected: Array, nudged: Sequence[Array], tolerance: float) -> bool:
    """Whether XLA's own results for `nudges` of the inputs stray about as far as `got`, and as often."""
    errors = _errors(got, expected)
    noises = [_errors(other, expected) for other in nudged]
    often = max((np.count_nonzero(noise > tolerance) for noise in noises), default=0)
    with np.errstate(all="ignore"):
        # An infinite noise would excuse anything.
        far = max((np.linalg.norm(noise[np.isfinite(noise)]) for noise in noises), default=0.0)
        is_near = np.linalg.norm(errors) <= _NOISE_FACTOR * far < np.inf
    return bool(is_near and np.count_nonzero(errors > tolerance) <= _NOISE_FACTOR * often)


def _errors(got: Array, expected: Array) -> NDArray[np.float64]:
    """A NaN or an infinity on one side alone is an infinite error."""
    with np.errstate(all="ignore"):
        got, expected = got.ravel(), expected.ravel()
        wide = np.dtype(np.complex128 if np.iscomplexobj(got) else np.float64)
        a, b = got.astype(wide), expected.astype(wide)
        magnitudes = np.abs(b[np.isfinite(b) & (b != 0)])
        typical = np.median(magnitudes) if magnitudes.size else 1.0
        errors = np.nan_to_num(np.abs(a - b) / (np.abs(b) + typical), nan=np.inf, posinf=np.inf)
        # Two 64-bit integers can differ, and yet be the same float.
        errors = np.maximum(errors, np.finfo(np.float64).tiny)
        return np.asarray(np.where((got == expected) | (np.isnan(a) & np.isnan(b)), 0.0, errors))
