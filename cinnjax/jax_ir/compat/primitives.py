"""Which primitives are JAX's own."""

from __future__ import annotations

import functools
import sys

from jax._src.interpreters import mlir as private_mlir
from jax.extend import core


class OurPrimitive(core.Primitive):
    """It has the same right to its name as one of JAX's."""


@functools.cache
def is_jaxs_own(primitive: core.Primitive) -> bool:
    """Another library may give its primitive the name of one of JAX's, or of ours."""
    return primitive_named(primitive.name) is primitive


def own_name(eqn: core.JaxprEqn) -> str:
    """The primitive's name, or "" for another library's, whose name tells nothing about it."""
    return eqn.primitive.name if is_jaxs_own(eqn.primitive) else ""


def barrier_primitive() -> core.Primitive:
    from jax._src.lax import lax

    return lax.optimization_barrier_p


def primitive_names() -> frozenset[str]:
    """Every primitive that can be lowered, with those of the libraries imported so far."""
    tables = private_mlir._lowerings, *private_mlir._platform_specific_lowerings.values()
    return frozenset(primitive.name for table in tables for primitive in table)


def primitive_named(name: str) -> core.Primitive | None:
    """JAX's primitive of that name, or ours. Another library may have been first to register the name."""
    tables = private_mlir._lowerings, private_mlir._platform_specific_lowerings["cpu"]
    named = (primitive for table in tables for primitive in table if primitive.name == name)
    return next((p for p in named if isinstance(p, OurPrimitive) or p in _jaxs_primitives()), None)


@functools.cache
def _jaxs_primitives() -> frozenset[core.Primitive]:
    """`import jax` has loaded all that we know by name."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax._src.")]
    values = (value for module in modules for value in list(vars(module).values()))
    return frozenset(value for value in values if issubclass(type(value), core.Primitive))
