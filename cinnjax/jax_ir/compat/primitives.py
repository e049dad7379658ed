"""Which primitives are JAX's own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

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


def traced_by_rule(primitive: core.Primitive, platform: str) -> Callable[..., Any] | None:
    """The function that JAX traces to lower `primitive`, if its rule is a plain `mlir.lower_fun`."""
    entry = private_mlir._platform_specific_lowerings[platform].get(primitive) or private_mlir._lowerings.get(
        primitive
    )
    if entry is None or getattr(entry.rule, "__code__", None) is not private_mlir.lower_fun(id).__code__:
        return None
    function: Callable[..., Any] | None = inspect.getclosurevars(entry.rule).nonlocals.get("fun")
    return function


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
    sparse = getattr(sys.modules.get("jax.experimental.sparse.bcsr"), "bcsr_dot_general_p", None)
    named = (primitive for table in tables for primitive in table if primitive.name == name)
    return next(
        (p for p in named if isinstance(p, OurPrimitive) or p in _jaxs_primitives() or p is sparse), None
    )


@functools.cache
def _jaxs_primitives() -> frozenset[core.Primitive]:
    """`import jax` has loaded all that we know by name, but for the sparse product."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax._src.")]
    values = (value for module in modules for value in list(vars(module).values()))
    return frozenset(value for value in values if issubclass(type(value), core.Primitive))
