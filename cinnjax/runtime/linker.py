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


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Library:
    """Symbols that `imports` lacks come from the C library. Not thread-safe."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    try:
        return builder.link(_jit(), f"cinnjax{next(_serial_numbers)}")
    except RuntimeError as error:
        raise CompileError(f"could not link a kernel: {error}") from None


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink places an object's sections together. The older linker maps each apart, and among large arrays
    # the constants can land out of the code's reach.
    return llvm.create_lljit_compiler(use_jit_link=True)
