"""The one FFI target that runs every group. `import cinnjax` registers it, so that an executable can travel.

A call carries its object code in its attributes. XLA *instantiates* each call when it compiles or loads a
program, which is when the code is checked and linked, and then *executes* it with no Python in between.

XLA takes a handler's address once and for good, and the handlers need LLVM, which an import should not load.
So it gets stubs that jump through a slot: to Python at first, and to `handler.py` once that is linked.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_void_p
from typing import Any

import jax

TARGET = "cinnjax_group"
UNREACHED = "unreached_cinnjax"
"""For a call that XLA must be able to compile, and that never runs."""

VERSION = 0, 3
"""Of `xla/ffi/api/c_api.h` in jaxlib, whose layouts these are. Every JAX that we support accepts it."""

# Positions in XLA_FFI_Api, in pointers.
ERROR_CREATE, ERROR_DESTROY, STATE_SET, STATE_GET, SCHEDULE, NUM_THREADS = 6, 8, 13, 14, 17, 18
_FAILED_PRECONDITION = 9

# Each is padded to 16 bytes, and followed by the address of its slot.
JUMPS = {
    # mov rax, [rip + 9]; jmp [rax]
    "x86_64": bytes.fromhex("488b0509000000 ff20"),
    # ldr x16, #16; ldr x16, [x16]; br x16
    "aarch64": bytes.fromhex("90000058 100240f9 00021fd6"),
}
_STAGES = "instantiate", "execute"


def _structure(**fields: Any) -> Any:
    """Each of XLA's structures opens with its size and a list of extensions."""
    members = [("struct_size", c_size_t), ("extension", c_void_p), *fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": members})


class _Text(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


_List = _structure(length=c_size_t, kinds=c_void_p, items=c_void_p)
_Strings = _structure(
    length=c_size_t, kinds=c_void_p, names=POINTER(POINTER(_Text)), values=POINTER(POINTER(_Text))
)
_Frame = _structure(
    api=POINTER(c_void_p), context=c_void_p, stage=c_int32, operands=_List, results=_List, attributes=_Strings
)
_Version = _structure(major=c_int32, minor=c_int32)
_NewError = _structure(message=c_char_p, code=c_int32)
_NewState = _structure(context=c_void_p, stage=c_int32, type=c_void_p, state=c_void_p)
_TypeInfo = _structure(deleter=c_void_p)
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)


@functools.cache
def register() -> Any:
    """Registers the targets, and returns the slots of `_STAGES`."""
    from cinnjax.jax_ir import compat

    jump = JUMPS[platform.machine().replace("arm64", "aarch64")].ljust(16, b"\0")
    # Python would unmap its own memory as it shuts down, when a program may still be running.
    libc, size = ctypes.CDLL(None, use_errno=True), c_size_t(mmap.PAGESIZE)
    libc.mmap.restype, access = c_void_p, mmap.PROT_READ | mmap.PROT_WRITE
    page = libc.mmap(None, c_size_t(2 * size.value), access, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, c_size_t())
    slots = (c_void_p * len(_STAGES)).from_address(page + size.value)
    stubs = {}
    for n, stage in enumerate(_STAGES):
        slots[n] = in_python()
        stub = jump + bytes(c_void_p(ctypes.addressof(slots) + 8 * n))
        stubs[stage] = jax.ffi.pycapsule(c_void_p(ctypes.memmove(page + n * len(stub), stub, len(stub))))
    if libc.mprotect(c_void_p(page), size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "this process may not make memory executable")
    compat.register_cpu_target(TARGET, stubs)
    compat.register_cpu_target(UNREACHED, {"execute": stubs["execute"]})
    return slots


def in_python() -> int:
    """The address of the handler that answers XLA's question about the version, and instantiates calls."""
    return ctypes.cast(_HANDLER, c_void_p).value or 0


def hand_over(handlers: Mapping[str, int], state_type: int, deleter: int) -> None:
    """Sends each stage to its handler. XLA writes the number of our states' type to `state_type`."""
    info = _TypeInfo(ctypes.sizeof(_TypeInfo), None, deleter)
    _kept.append(info)
    addresses = {"type_id": state_type, "type_info": ctypes.addressof(info)}
    registration: Any = {part: jax.ffi.pycapsule(c_void_p(at)) for part, at in addresses.items()}
    jax.ffi.register_ffi_type(f"cinnjax_state_{state_type:x}", registration, platform="cpu")
    register()[:] = [handlers[stage] for stage in _STAGES]


_kept: list[object] = []


def _handle(address: int) -> int | None:
    frame = _Frame.from_address(address)
    if frame.extension:  # The only one asks for metadata, which its fourth word points to.
        version = _Version.from_address((c_size_t * 4).from_address(frame.extension)[3] + 8)
        version.major, version.minor = VERSION
        return None
    try:
        from cinnjax.runtime import cpu

        strings = frame.attributes
        pairs = ((strings.names[n][0], strings.values[n][0]) for n in range(strings.length))
        state_type, state = cpu.instantiate({_read(name): _read(value) for name, value in pairs})
        return _call(frame, STATE_SET, _NewState, frame.context, frame.stage, state_type, state)
    except BaseException as error:  # Nothing may pass through XLA's frames.
        message = f"cinnjax cannot load this program: {str(error) or type(error).__name__}"
        return _call(frame, ERROR_CREATE, _NewError, message.encode(errors="replace"), _FAILED_PRECONDITION)


_HANDLER = _Function(_handle)


def _read(text: _Text) -> str:
    return ctypes.string_at(text.start, text.length).decode()


def _call(frame: Any, position: int, structure: Any, *fields: object) -> int | None:
    arguments = structure(ctypes.sizeof(structure), None, *fields)
    error: int | None = _Function(frame.api[position])(ctypes.addressof(arguments))
    return error
