"""Jitted functions."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from jax._src import util


def function_name(function: Callable[..., Any]) -> str:
    return str(util.fun_name(function))


def is_jitted(function: object) -> bool:
    return type(function).__name__ == "PjitFunction"


def keep_alive(value: object, jitted: Any) -> None:
    """Ties `value` to a jitted function and its copies, which share its closure but not its attributes."""
    jitted.__getstate__()["cache_miss"].kept = value


def profiled(run: Callable[[], object], options: Any) -> Iterator[Any]:
    """The events of JAX's profiler during `run`. Its public interface would also convert them into files."""
    session = importlib.import_module("jax._src.lib")._profiler.ProfilerSession(options)
    try:
        run()
    finally:
        data = session.stop_and_get_profile_data()
    return (event for plane in data.planes for line in plane.lines for event in line.events)
