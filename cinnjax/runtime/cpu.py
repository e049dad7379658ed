"""A group's object code as the attributes of a call, and in this process while a program needs it."""

from __future__ import annotations

import base64
import ctypes
import functools
import hashlib
import threading
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cinnjax import libraries
from cinnjax.errors import Declined
from cinnjax.runtime import blas, cache, ffi, handler, linker, machine, sorting
from cinnjax.runtime.artifact import Code
from cinnjax.target import Cpu

# Just under the largest block that glibc's allocator learns from.
_LESSON_BYTES = (32 << 20) - (64 << 10)

# The newest libraries stay though no program holds them, as XLA is about to compile one that will.
SPARE_LIBRARIES = 64


@dataclass(slots=True)
class _Linked:
    """`holders` counts the calls that XLA has instantiated. Their state counts those it has destroyed."""

    library: linker.Library
    holders: int = 0

    @property
    def is_held(self) -> bool:
        return self.holders != ctypes.c_int64.from_address(self.library[handler.STATE]).value


_lock = threading.RLock()
_linked: dict[bytes, _Linked] = {}
_sweep_at = 0


def custom_call(code: Code, name: str, cpu: Cpu) -> tuple[str, dict[str, Any]]:
    """The target and attributes that make XLA call the code. A fault in linking it shows here."""
    if reason := _lacking(code.imports):
        raise Declined(reason)
    _link(code.image, code.imports)
    return ffi.TARGET, {
        "name": name,
        "code": base64.b64encode(zlib.compress(code.image, 1)).decode(),
        "imports": " ".join(code.imports),
        "compiler": cache.compiler(),
        "processor": " ".join([cpu.triple, cpu.model, *_instruction_sets(cpu)]),
    }


def instantiate(attributes: Mapping[str, str]) -> tuple[int, int]:
    """The addresses of the type of a call's state, and of the state, which XLA must hand to our deleter."""
    if attributes.get("compiler") != cache.compiler():
        raise ValueError(
            "it was compiled with another version of cinnjax, llvmlite or jaxlib. Compile it again with these"
        )
    (triple, model, *needed), host = attributes["processor"].split(" "), machine.detect()
    if triple != host.triple:
        raise ValueError(f"it was compiled for {triple}, and this is {host.triple}. Compile it again here")
    if missing := sorted({*needed} - {*_instruction_sets(host)}):
        raise ValueError(
            f"it was compiled for another processor ({model}), and this one ({host.model}) lacks"
            f" {', '.join(missing)}. Compile it again here"
        )
    if reason := _lacking(imports := attributes["imports"].split()):
        raise ValueError(f"{reason}. Compile it again here")
    try:
        image = zlib.decompress(base64.b64decode(attributes["code"]))
    except (ValueError, zlib.error):
        raise ValueError("its code is damaged. Compile it again") from None
    with _lock:
        linked = _link(image, imports)
        linked.holders += 1
        return _shared_code()["cinnjax_state_type"], linked.library[handler.STATE]


def _instruction_sets(cpu: Cpu) -> list[str]:
    return [feature[1:] for feature in cpu.features.split(",") if feature.startswith("+")]


def _address(symbol: str) -> int | None:
    if symbol in handler.EXPORTS:
        return _shared_code()[symbol]
    if symbol in sorting.EXPORTS:
        return _routines(sorting.source(), sorting.EXPORTS)[symbol]
    if symbol in blas.EXPORTS:
        return _routines(blas.source(), blas.EXPORTS, **blas.imports())[symbol]
    return libraries.address(symbol)


def _lacking(imports: Sequence[str]) -> str | None:
    with _lock:
        missing = [symbol for symbol in imports if not _address(symbol)]
    return f"it calls {', '.join(missing)}, which this NumPy or SciPy lacks" if missing else None


def _link(image: bytes, imports: Sequence[str]) -> _Linked:
    key = hashlib.sha256(image).digest()
    with _lock:
        if key not in _linked:
            _sweep()
            addresses = {symbol: found for symbol in imports if (found := _address(symbol))}
            _linked[key] = _Linked(linker.link(image, [handler.STATE], _shared_code() | addresses))
        _linked[key] = _linked.pop(key)
        return _linked[key]


def _sweep() -> None:
    """Unloads what no program holds: a library takes three mappings, and Linux allows a process 65,530."""
    global _sweep_at
    if len(_linked) >= _sweep_at:
        for key in list(_linked)[:-SPARE_LIBRARIES]:
            if not _linked[key].is_held:
                _linked.pop(key).library.close()
        _sweep_at = len(_linked) + max(SPARE_LIBRARIES, len(_linked) // 8)


@functools.cache
def _shared_code() -> dict[str, int]:
    _keep_freed_results_mapped()
    names = *handler.EXPORTS, "cinnjax_state_type"
    library = linker.link(
        _object(handler.shared_source(machine.detect())), names, {"cinnjax_in_python": ffi.in_python()}
    )
    library.detach()  # for good
    handlers = {"instantiate": library["cinnjax_instantiate"], "execute": library["cinnjax_execute"]}
    ffi.hand_over(handlers, library["cinnjax_state_type"], library["cinnjax_release"])
    return {name: library[name] for name in names}


@functools.cache
def _routines(source: str, exports: tuple[str, ...], **imports: int) -> dict[str, int]:
    """Routines of our own, which are linked only once a kernel calls them."""
    library = linker.link(_object(source), exports, _shared_code() | imports)
    library.detach()
    return {name: library[name] for name in exports}


def _object(source: str) -> bytes:
    key = cache.key(source, cpu := machine.detect())
    if (code := cache.load(key)) is None:
        from cinnjax.codegen import llvm

        code = llvm.emit_object(source, cpu)
        cache.store(key, code)
    return code


def _keep_freed_results_mapped() -> None:
    """Spares a program's results their page faults on every call, which cost ten times a simple kernel.

    glibc gives free memory back once it exceeds twice the largest block that it has seen freed, as two equal
    results do. One untouched block raises that bound to 64 MiB, exactly as any array of this size would, and
    unlike `mallopt` it leaves a user's own settings in force.
    """
    bytes(_LESSON_BYTES)
