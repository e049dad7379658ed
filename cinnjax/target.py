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
