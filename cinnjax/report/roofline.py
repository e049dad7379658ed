"""What some equations must compute and move, and the most that this machine has been seen to do."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from cinnjax.jax_ir import catalogue, jaxprs
from cinnjax.jax_ir.jaxprs import elements, shape, size_in_bytes
from cinnjax.trial import timing

# A product of this side runs near the peak, and an array of this size is in no cache.
_SIDE, _STREAM_BYTES = 1024, 256 << 20
_TRIES = 5


@dataclass(frozen=True, slots=True)
class Peak:
    """Operations on float32 a second, and bytes a second to and from memory."""

    flops: float
    bandwidth: float


@functools.cache
def peak() -> Peak:
    """XLA's large product, and its pass over a large array. A stored figure might be a busy machine's."""
    return Peak(product_rate(jnp.float32), _bandwidth())


def product_rate(dtype: DTypeLike) -> float:
    """The operations a second of XLA's large product of this type."""
    with _on_cpu():
        square, product = jnp.ones((_SIDE, _SIDE), dtype), jax.jit(lambda x: x @ x)
        return 2 * _SIDE**3 / _least_seconds(lambda: product(square).block_until_ready())


def _bandwidth() -> float:
    with _on_cpu():
        stream, add = [jnp.ones(_STREAM_BYTES // 4, jnp.float32)], jax.jit(lambda x: x + 1, donate_argnums=0)
        seconds = _least_seconds(lambda: stream.append(add(stream.pop()).block_until_ready()))
    return 2 * _STREAM_BYTES / seconds


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    with jax.default_device(jax.devices("cpu")[0]), jax.set_mesh(None):
        yield


def _least_seconds(call: Callable[[], object]) -> float:
    return min(timing.timed(call)() for _ in range(_TRIES))


def flops(eqn: JaxprEqn) -> float:
    """In operations on float32, of which one on float64 is two. An elementary function counts as one."""
    name, kind = eqn.primitive.name, catalogue.SUPPORTED.get(eqn.primitive.name)
    if name == "scan":
        return float(eqn.params["length"] * sum(map(flops, eqn.params["jaxpr"].eqns)))
    if name == "dot_general":
        count = 2.0 * math.prod(shape(eqn.invars[0])[d] for d in eqn.params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        filters = shape(eqn.invars[1])[eqn.params["dimension_numbers"].rhs_spec[0]]
        count = 2.0 * elements(eqn.invars[1]) / max(filters, 1)
    elif kind == "reduction" and name not in catalogue.ROUTINES:
        count = max(1, elements(eqn.invars[0]) / max(elements(eqn.outvars[0]), 1))
    elif kind == "element-wise":
        count = 1
    else:
        return 0
    return count * max(4 * elements(eqn.outvars[0]), size_in_bytes(eqn.outvars[0])) / 4


def bytes_moved(eqns: Collection[JaxprEqn]) -> int:
    """By one loop over all of `eqns`. A slice reads only what it yields, and an update is done in place."""
    made = {var for eqn in eqns for var in eqn.outvars}
    sizes = {var: size_in_bytes(var) for var in made - {v for e in eqns for v in jaxprs.variables(e.invars)}}
    for eqn in eqns:
        written, is_view = jaxprs.update(eqn), catalogue.SUPPORTED.get(eqn.primitive.name) == "injective"
        reach = size_in_bytes(written or eqn.outvars[0]) if written is not None or is_view else math.inf
        reached = [
            *(v for v in jaxprs.variables(eqn.invars) if v not in made),
            *sizes.keys() & {*eqn.outvars},
        ]
        sizes |= {var: int(min(size_in_bytes(var), reach)) for var in reached}
    return sum(sizes.values())
