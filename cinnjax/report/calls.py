"""Lets the tools call a user's function without disturbing it or its arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cinnjax import api
from cinnjax.jax_ir import compat
from cinnjax.trial.runner import is_concrete, with_new_refs


def origin(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[api.Origin, tuple[Any, ...]]:
    """What `fn` was fused from, and the arguments for that: a fused method takes its object first."""
    if not callable(fn):
        raise TypeError(f"the first argument must be a function, not a {type(fn).__name__}")
    if inspect.ismethod(fn) and (own := api.origin(fn.__func__)).function is not fn.__func__:
        return own, (fn.__self__, *args)
    return api.origin(fn), args


def anew(source: api.Origin) -> api.Origin:
    """`source` around a function that JAX has never seen, so that it is traced and lowered again."""
    function = source.function
    wrapper = functools.wraps(function, updated=())(lambda *args, **kwargs: function(*args, **kwargs))
    wrapper.__name__ = compat.function_name(function)
    return dataclasses.replace(source, function=wrapper)


def platform(source: api.Origin, *arguments: Any) -> str:
    """Where a call would run: on the device that its arguments are committed to, or on JAX's default one."""
    arrays = [x for x in jax.tree.leaves(arguments) if is_concrete(x) and x.committed]
    default = source.jit_options.get("device") or source.jit_options.get("backend")
    default = default or (next(iter(arrays[0].devices())) if arrays else jax.config.jax_default_device)
    device = default if isinstance(default, jax.Device) else jax.devices(default)[0]
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version else "cuda"


def on_device(tool: str, arguments: Any) -> Any:
    """`arguments` with NumPy's arrays moved, and with refs copied, as each call would change them."""

    def place(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(f"{tool} runs the function, so it needs real arrays, not a {type(x).__name__}")
        return jax.device_put(x) if isinstance(x, np.ndarray) else x

    return jax.block_until_ready(with_new_refs(jax.tree.map(place, arguments)))


def donates(source: api.Origin) -> bool:
    return any(option.startswith("donate_") for option in source.jit_options)


def check_seconds(seconds: object) -> None:
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ValueError(f"seconds must be a positive number, not {seconds!r}")
