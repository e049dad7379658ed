"""What a group is called: in the cache, and in profiles and XLA's dumps."""

from __future__ import annotations

import re

from jaxlib.mlir import ir

_NAME_LENGTH = 48
_MODULE_NAME = re.compile(r"^module @[\w.]+ ", re.MULTILINE)


def source(module: ir.Module) -> str:
    """The module's text without its name, so that equal groups of different functions share their code."""
    return _MODULE_NAME.sub("module ", str(module.operation.get_asm(enable_debug_info=False)), count=1)


def readable(name: str) -> str:
    """As much of a group's name as a symbol can hold."""
    return "_".join(re.findall("[A-Za-z0-9]+", name))[:_NAME_LENGTH] or "group"
