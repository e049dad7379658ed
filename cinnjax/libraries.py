"""Finds NumPy's and SciPy's C functions in this process. Kernels and their cache know only the names.

numpy_sort_int32    int (void *start, npy_intp count, void *unused), and the same for other types
scipy_dpotrf        a routine of LAPACK or BLAS: every argument is a pointer, and integers have 32 bits
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any

import numpy as np

SORTS = ("numpy_sort_int32", "numpy_sort_int64", "numpy_sort_float64")

# `_PyDataType_GetArrFuncs` in NumPy's table of functions (`__multiarray_api.h`), and `sort[NPY_QUICKSORT]` in
# what it returns (`ndarraytypes.h`). Both are part of the ABI whose major version the table's first function
# gives.
_NUMPY_ABI, _ARRAY_FUNCTIONS, _QUICKSORT = 2, 365, 33

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def address(symbol: str) -> int | None:
    """None if the library lacks the function, or has it with another interface."""
    library, _, name = symbol.partition("_")
    if symbol in SORTS:
        return _numpy_sort(name.removeprefix("sort_"))
    return _scipy_routine(name) if library == "scipy" else None


def has(*symbols: str) -> bool:
    return all(address(symbol) for symbol in symbols)


@functools.cache
def openblas_threads() -> tuple[int, ...]:
    """The functions that get and set how many threads SciPy's BLAS uses, if that is OpenBLAS."""
    library = ctypes.CDLL(importlib.import_module("scipy.linalg.cython_blas").__file__)
    for prefix in ("scipy_openblas", "openblas"):
        found = [getattr(library, f"{prefix}_{verb}_num_threads", None) for verb in ("get", "set")]
        if all(found):
            return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found if function)
    return ()


def _numpy_sort(dtype: str) -> int | None:
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    table = _pointers(_capsule_pointer(capsule, None))
    if ctypes.CFUNCTYPE(ctypes.c_uint)(table[0])() >> 24 != _NUMPY_ABI:
        return None
    functions = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(table[_ARRAY_FUNCTIONS])
    found: int | None = _pointers(functions(np.dtype(dtype)))[_QUICKSORT]
    return found


def _pointers(start: int) -> Any:
    return ctypes.cast(start, ctypes.POINTER(ctypes.c_void_p))


def _scipy_routine(name: str) -> int | None:
    """A capsule is named after its C signature, in which a build with wider integers has no `int`."""
    for module in ("cython_lapack", "cython_blas"):
        capsule = importlib.import_module(f"scipy.linalg.{module}").__pyx_capi__.get(name)
        if capsule is not None and b" int *" in (signature := _capsule_name(capsule)).replace(b"(", b" "):
            return int(_capsule_pointer(capsule, signature))
    return None
