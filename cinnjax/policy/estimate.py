"""The time that some work is expected to take in our kernels and in XLA's."""

from __future__ import annotations

from dataclasses import dataclass

# Both times are estimates, and a tie costs a compile. So XLA's must be this many times ours.
# What runs at the processor's peak leaves far less doubt.
_LEAST_GAIN, _LEAST_GAIN_AT_PEAK = 1.2, 1.03

LONG_SECONDS = 2e-3
"""A program that takes this long hides the cost of moving to another thread."""

Work = dict[str, float]
"""How much there is to do of each unit that `offload/rates.py` prices."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """In seconds. Work that `is_open_ended` has a loop that ends on its data, and may take any time.

    `at_peak` is the part of our time that goes to register tiles.
    """

    ours: float
    xla: float
    is_open_ended: bool = False
    at_peak: float = 0

    @property
    def pays(self) -> bool:
        return (self.ours - self.at_peak) * _LEAST_GAIN + self.at_peak * _LEAST_GAIN_AT_PEAK < self.xla

    def __str__(self) -> str:
        return f"an estimated {_duration(self.ours)}, against XLA's {_duration(self.xla)}"


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{float(f'{seconds * scale:.2g}'):g} {unit}"
