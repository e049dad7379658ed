"""LLVM text to PTX, which the driver compiles for the card when XLA first launches it."""

from __future__ import annotations

import llvmlite.binding as llvm

from cinnjax.codegen.llvm import optimised
from cinnjax.target import Gpu


def emit_ptx(text: str, gpu: Gpu) -> str:
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    with (
        target.create_target_machine(cpu=gpu.architecture, opt=2) as machine,
        optimised(text, machine) as module,
    ):
        return str(machine.emit_assembly(module))
