"""Loads object code into this process, for good: XLA may call it for as long as the process lives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping

import llvmlite.binding as llvm

from cinnjax.errors import CompileError

# A library's name is spent even if its link fails or is interrupted.
_serial_numbers = itertools.count()


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> dict[str, int]:
    """The addresses of `exports`. Symbols that `imports` lacks come from the C library. Not thread-safe."""
    names = tuple(exports)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in names:
        builder.export_symbol(name)
    try:
        library = builder.link(_jit(), f"cinnjax{next(_serial_numbers)}")
    except RuntimeError as error:
        raise CompileError(f"could not link a kernel: {error}") from None
    library.detach()
    return {name: library[name] for name in names}


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink places an object's sections together. The older linker maps each apart, and among large arrays
    # the constants can land out of the code's reach.
    return llvm.create_lljit_compiler(use_jit_link=True)
