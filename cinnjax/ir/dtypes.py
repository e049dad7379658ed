"""The element types that kernels compute with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type. There is one instance of each, so `is` compares them."""

    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    bits: int
    numpy: np.dtype[np.generic]

    @property
    def bytes(self) -> int:
        """The size in memory, where a boolean takes a byte."""
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_narrow(self) -> bool:
        """Narrow floats are only moved and converted: their arithmetic is float32's, rounded."""
        return self.kind == "float" and self.bits < 32

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or boolean type."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", "bool", 1, np.dtype(np.bool_))
SIGNED = {n: DType(f"i{n}", "signed", n, np.dtype(f"int{n}")) for n in (8, 16, 32, 64)}
UNSIGNED = {n: DType(f"u{n}", "unsigned", n, np.dtype(f"uint{n}")) for n in (8, 16, 32, 64)}
I8, I16, I32, I64 = SIGNED.values()
U8, U16, U32, U64 = UNSIGNED.values()
F16 = DType("f16", "float", 16, np.dtype(np.float16))
BF16 = DType("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16))
F32 = DType("f32", "float", 32, np.dtype(np.float32))
F64 = DType("f64", "float", 64, np.dtype(np.float64))

INDEX = DType("index", "signed", 64, np.dtype(np.int64))
"""Positions in arrays: exact integers with known bounds, which never wrap."""

ELEMENT_TYPES = (BOOL, *SIGNED.values(), *UNSIGNED.values(), F16, BF16, F32, F64)
