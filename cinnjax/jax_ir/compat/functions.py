"""Jitted functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax._src import util


def function_name(function: Callable[..., Any]) -> str:
    return str(util.fun_name(function))


def is_jitted(function: object) -> bool:
    return type(function).__name__ == "PjitFunction"


def keep_alive(value: object, jitted: Any) -> None:
    """Ties `value` to a jitted function and its copies, which share its closure but not its attributes."""
    jitted.__getstate__()["cache_miss"].kept = value
