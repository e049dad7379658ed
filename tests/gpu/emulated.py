"""The CPU as a stand-in for a GPU: groups take the CUDA path, and XLA calls the emulator for each launch."""

import contextlib
import ctypes
import dataclasses
import functools
import uuid
from unittest import mock

import jax

from benchmarks.gpu_launches import as_if_tested
from cinnjax import pipeline_gpu
from cinnjax.frontend import platforms
from cinnjax.runtime import cache, cpu, gpu, handler, linker
from cinnjax.target import Gpu
from tests.gpu.arbitrary import arbitrary_schedules, few_teams
from tests.gpu.device import OnDevice
from tests.gpu.emulator import Fault, Kernel, host_object

H100 = Gpu()

# Small arrays fill this one, so they get the schedules that only large arrays get on a real card.
TINY = Gpu(cores=1, l2_bytes=1 << 18, bytes_per_cycle=16, launch_cycles=200)

_Hook = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))

# XLA may call a target for as long as the process lives.
_hooks = []


@dataclasses.dataclass
class Record:
    """What was compiled in an `emulated` block, and how many launches ran."""

    kernels: list = dataclasses.field(default_factory=list)
    launches: int = 0
    faults: list = dataclasses.field(default_factory=list)

    @property
    def schedules(self):
        return " | ".join(kernel.schedule for kernel in self.kernels)


def _run(record, launch, kernel, partly_written, buffers):
    count = len(launch.operands)
    operands = [ctypes.string_at(buffers[n], kernel.sizes[n]) for n in range(count)]
    updated = [launch.operands.index(n) if n in launch.operands else None for n in launch.results]
    try:
        forward, backward = kernel.launch(launch.blocks, operands, updated)
        for n, content in enumerate(forward):
            ctypes.memmove(buffers[count + n], content, len(content))
        record.launches += 1
        for n, (one, other) in enumerate(zip(forward, backward, strict=True)):
            if one != other and not (partly_written[n] and _differ_only_in_poison(one, other)):
                raise Fault("a result depends on the order of threads, or on memory that was never written")
    except Exception as fault:  # It cannot pass through XLA's frames.
        fault.add_note(f"in {launch.name}")
        record.faults.append(fault)


def _differ_only_in_poison(one, other):
    return all(a == b or (a, b) == (0xFF, 0x5A) for a, b in zip(one, other, strict=True))


def _register(run):
    """A custom-call target for the CPU that calls `run` with the addresses of its operands and results."""
    host, name = cpu.host(), f"cinnjax_emulated_{uuid.uuid4().hex}"
    _hooks.append(_Hook(run))
    text = f"""define void @run(ptr %buffers, ptr %pool) {{
  %hook = inttoptr i64 {ctypes.cast(_hooks[-1], ctypes.c_void_p).value} to ptr
  call void %hook(ptr %buffers)
  ret void
}}"""
    with cpu._lock:
        code = host_object(text + handler.entry_source(host))
        address = linker.link(code, [handler.ENTRY], cpu._shared_code(host))[handler.ENTRY]
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    return name


@contextlib.contextmanager
def emulated(target=H100, edit=None):
    """Functions first lowered in this block run in the emulator, after `edit` has had each kernel's LLVM IR.

    They must be called, and waited for, in it too. The first fault is raised at its end. If JAX has a GPU,
    as under JAX_PLATFORMS=cpu,cuda, each kernel that is not edited runs there instead.
    """
    record, compile_gpu, by_ptx = Record(), pipeline_gpu.compile_gpu, {}
    cards = [] if edit else gpu.devices()

    def compile_and_keep(*arguments):
        compiled = compile_gpu(*arguments)
        record.kernels += compiled.kernels
        last = {buffer: kernel for kernel in compiled.kernels for buffer in kernel.results}
        marked = []
        for kernel in compiled.kernels:
            # Only an output must be whole, and only after its last launch.
            partly = [b not in compiled.outputs or last[b] is not kernel for b in kernel.results]
            by_ptx[mark := f"// {uuid.uuid4().hex}"] = kernel, partly
            marked.append(dataclasses.replace(kernel, ptx=mark))
        return dataclasses.replace(compiled, kernels=tuple(marked))

    def custom_call(launch):
        kernel, partly = by_ptx[launch.ptx]
        runner = OnDevice(kernel, cards[0]) if cards else Kernel(edit(kernel.llvm) if edit else kernel.llvm)
        return _register(functools.partial(_run, record, launch, runner, partly)), {}

    try:
        with (
            mock.patch.dict(platforms.PLATFORMS, cpu=platforms.PLATFORMS["cuda"]),
            as_if_tested(),
            mock.patch.object(gpu, "TARGET", target),
            mock.patch.object(gpu, "custom_call", custom_call),
            mock.patch.object(gpu, "cache", mock.Mock(cache, load=lambda key: None)),
            mock.patch.object(pipeline_gpu, "compile_gpu", compile_and_keep),
        ):
            yield record
    finally:
        if record.faults:
            raise record.faults[0]


@contextlib.contextmanager
def variously_emulated(turn):
    """Schedules for an H100, for a tiny GPU and by chance take turns."""
    chance = arbitrary_schedules(turn) if turn % 4 >= 2 else few_teams(2048)
    with chance, emulated(TINY if turn % 4 else H100) as record:
        yield record
