"""Loads object code into this process, and links it to the C library."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from cinnjax.errors import CompileError

Library: TypeAlias = Any
"""Maps a name to its address. It is unloaded when it is closed or collected, unless it was detached."""

# A library's name is spent even if its link fails or is interrupted.
_serial_numbers = itertools.count()

# A JIT keeps a record of each library that it ever had, and searches them all. It ends with its last library.
_LIBRARIES_PER_JIT = 256


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Library:
    """Symbols that `imports` lacks come from the C library. Not thread-safe."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    try:
        number = next(_serial_numbers)
        return builder.link(_jit(number // _LIBRARIES_PER_JIT), f"cinnjax{number}")
    except RuntimeError as error:
        raise CompileError(f"could not link a kernel: {error}") from None


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink places an object's sections together. The older linker maps each apart, and among large arrays
    # the constants can land out of the code's reach.
    return llvm.create_lljit_compiler(use_jit_link=True)
