"""What the compiler knows of the machine that a kernel is for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Cpu:
    """Every field can change the generated code, so all of them go into the cache key."""

    triple: str
    model: str
    features: str
    vector_bits: int
    l1_bytes: int
    l2_bytes: int
    threads: int

    @property
    def cache_bytes(self) -> int:
        """What one core can keep at hand."""
        return self.l2_bytes

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@dataclass(frozen=True, slots=True)
class Gpu:
    """The defaults are an H100's, but for `architecture`: the driver compiles sm_80 PTX for any later card.

    Only the choice of schedule depends on the other fields. `cores` counts streaming multiprocessors.
    """

    architecture: str = "sm_80"
    cores: int = 132
    l2_bytes: int = 50 << 20
    bytes_per_cycle: int = 1500
    launch_cycles: int = 3000
    hertz: float = 1.7e9

    @property
    def cache_bytes(self) -> int:
        return self.l2_bytes // self.cores


Target = Cpu | Gpu
