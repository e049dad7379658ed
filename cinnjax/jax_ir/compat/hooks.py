"""The place where JAX lowers a whole program, and what it knows there."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax._src import util, xla_bridge
from jax._src.interpreters import mlir as private_mlir

from cinnjax.jax_ir.compat.equations import Jaxpr
from cinnjax.jax_ir.compat.lowering import Rule
from cinnjax.jax_ir.compat.meshes import devices_of


def wrap_lowering(wrapper: Rule, renamed: Callable[[str, Sequence[object]], str]) -> None:
    """Has `wrapper(jaxs_own, *args, **kwargs)` lower each module, which is `renamed(name, its parts)`."""
    lower, wrap_name = private_mlir.lower_jaxpr_to_module, util.wrap_name
    vars(private_mlir)["lower_jaxpr_to_module"] = functools.wraps(lower)(functools.partial(wrapper, lower))
    vars(util)["wrap_name"] = lambda *parts, **named: renamed(wrap_name(*parts, **named), parts)


def register_cpu_target(name: str, handlers: Mapping[str, object]) -> None:
    """At once. JAX's own function waits for the back end to start, and a fault then would stop that."""
    importlib.import_module("jaxlib._jax").register_custom_call_target(name, handlers, "cpu", 1, 0)


@dataclass(frozen=True, slots=True)
class Lowering:
    """A module that JAX is about to lower. `platform` is None if it must be portable."""

    name: str
    jaxpr: Jaxpr
    platform: str | None
    donated: Sequence[bool]
    devices: int
    hoists_constants: bool
    lower: Callable[[Jaxpr], Any]

    @property
    def function(self) -> str:
        """The name of the function that was jitted."""
        return re.sub(r"^\w+\((.*)\)$", r"\1", self.name)

    @staticmethod
    def of(lower: Rule, name: str, jaxpr: Jaxpr, /, **options: Any) -> Lowering:
        platforms, hoisted = options["platforms"], options["num_const_args"]
        is_portable = options["lowering_parameters"].for_export or len(platforms) != 1
        return Lowering(
            name,
            jaxpr,
            None if is_portable else xla_bridge.canonicalize_platform(platforms[0]),
            options["donated_args"][hoisted:],
            devices_of(options["axis_context"]),
            hoisted > 0,
            functools.partial(lower, str(name), **options),
        )
