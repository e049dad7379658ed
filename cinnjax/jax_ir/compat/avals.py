"""The types of a jaxpr's variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax._src import core as private_core

Aval: TypeAlias = Any


def physical(aval: Aval) -> Aval:
    """An array's type in memory: that of a key has its words as a last axis."""
    return private_core.physical_aval(aval)


def is_array(aval: Aval) -> bool:
    return type(aval) is private_core.ShapedArray and aval.memory_space is jax.memory.Space.Device


def is_unsharded(aval: Aval) -> bool:
    """Whether this is an array of a known shape that no mesh axis cuts, as far as its type shows."""
    if not is_array(aval) or not all(isinstance(extent, int) for extent in aval.shape):
        return False
    spec = aval.sharding.spec
    return not (any(spec.partitions) or spec.unreduced or spec.reduced)


def resized(aval: Aval, shape: Sequence[int], weak_type: bool | None = None) -> Aval:
    """An unsharded type with another shape."""
    sharding = aval.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * len(shape)))
    return aval.update(shape=tuple(shape), weak_type=weak_type, sharding=sharding)


def is_threefry_key(dtype: Any) -> bool:
    return jax.numpy.issubdtype(dtype, jax.dtypes.prng_key) and dtype._impl.name == "threefry2x32"
