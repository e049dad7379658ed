"""Meshes, and the devices that a value is spread over."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import core as private_core
from jax.extend import core
from jax.interpreters import mlir

from cinnjax.jax_ir.compat.avals import Aval
from cinnjax.jax_ir.compat.primitives import own_name

_NO_MESH = jax.sharding.AbstractMesh((), ())


def without_mesh() -> Any:
    """A context that traces as on one device, even inside `jax.set_mesh` or `shard_map`."""
    return jax.sharding.use_abstract_mesh(_NO_MESH)


@functools.lru_cache(maxsize=256)
def context_without_mesh(context: Any) -> Any:
    with context.manager, without_mesh():
        return private_core.JaxprEqnContext()


def array_type(shape: Sequence[int], dtype: Any, weak_type: bool = False) -> Aval:
    """The type of an array on one device."""
    with without_mesh():
        return private_core.ShapedArray(tuple(shape), dtype, weak_type=weak_type)


def manual_type(aval: Aval) -> Aval:
    """`aval` as the type of a shard in the `shard_map` that is being traced."""
    return private_core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


def partitions(aval: Aval) -> Sequence[Any]:
    """The mesh axes, or None, for each axis of an array."""
    return tuple(aval.sharding.spec.partitions)


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Across how many devices XLA may spread each value. Inside a `shard_map` over all axes, that is one."""
    return devices_of(ctx.module_context.axis_context)


def devices_of(axes: Any) -> int:
    if isinstance(axes, mlir.SPMDAxisContext):
        return _unmapped_devices(axes.mesh, axes.manual_axes)
    return int(axes.num_devices)


def devices_in_body(eqn: core.JaxprEqn, outside: int) -> int:
    """`partitioned_devices` inside `eqn`."""
    if own_name(eqn) != "shard_map":
        return outside
    params = eqn.params
    manual = params["manual_axes"] if "manual_axes" in params else params["newly_manual_axes"]
    return _unmapped_devices(params["mesh"], {*manual, *params["mesh"].manual_axes})


def _unmapped_devices(mesh: Any, manual: Any) -> int:
    return int(math.prod(size for axis, size in mesh.shape.items() if axis not in manual))
