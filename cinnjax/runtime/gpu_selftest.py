"""Runs each kind of schedule against XLA before a device is trusted with a user's program.

A pass is remembered on disk, for this compiler, JAX, driver and model of card.
"""

from __future__ import annotations

import concurrent.futures
import contextvars
import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cinnjax.errors import Declined, FallbackWarning
from cinnjax.runtime import cache

Fuse = Callable[[Callable[..., Any]], Any]


def _loops(x: jax.Array) -> Any:
    def halve(n: jax.Array) -> Any:
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, jnp.sin(s[1] + 1)), (n, n))[1]

    return jax.vmap(halve)(jnp.abs(x)) + jnp.asarray(np.arange(19, dtype=np.float32) ** 2)[x.astype(np.int32)]


def _rows_and_columns(x: jax.Array) -> Any:
    centred = x - x.max(1, keepdims=True)
    return centred, centred.sum(0), centred.argmin(1)


def _running_totals(x: jax.Array) -> Any:
    return lax.cummax(jnp.cumsum(x, 1), 1)


def _exchanges(x: jax.Array) -> Any:
    def relax(row: jax.Array) -> Any:
        return lax.fori_loop(0, 20, lambda _, y: jnp.maximum(jnp.roll(y, 37) - 1, y[::-1]), row)

    return jax.vmap(relax)(x)


def _in_place(x: jax.Array) -> Any:
    return (x * x.astype(jnp.bfloat16).sum(0, dtype=x.dtype)).at[3:5].add(x[7:9] + x.max())


PROGRAMS: dict[str, tuple[Callable[[jax.Array], Any], tuple[int, ...], type]] = {
    "loops in a thread": (_loops, (1000,), np.float32),
    "rows in part of a warp": (lambda x: (x - x.sum(1, keepdims=True), x.argmax(1)), (1027, 24), np.float32),
    "rows in a block, with column sums": (_rows_and_columns, (301, 516), np.float32),
    "a full reduction": (lambda x: (x.sum(), x.argmax()), (200_001,), np.float64),
    "running totals in a warp": (_running_totals, (515, 100), np.float32),
    "running totals in a block": (_running_totals, (9, 1500), np.float32),
    "shared memory in a warp": (_exchanges, (11, 16), np.float32),
    "shared memory in a block": (_exchanges, (5, 300), np.float32),
    "updates in place": (_in_place, (100, 512), np.float32),
}

_testing = contextvars.ContextVar("testing", default=False)
_lock = threading.Lock()
_failures: dict[str, str | None] = {}


def require(device: Any, fuse: Fuse) -> None:
    """Raises `Declined` if this model of device fails, and warns the first time. `fuse` must be native."""
    if _testing.get():
        return
    key = cache.key("self-test", device.device_kind, device.client.platform_version)
    with _lock:
        if key not in _failures and cache.load(key) is None:
            # The caller is lowering. A new thread knows nothing of its traces, meshes and settings.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                _failures[key] = thread.submit(contextvars.Context().run, _run, device, fuse).result()
            if _failures[key] is None:
                cache.store(key, b"passed")
            else:
                message = f"cinnjax leaves every group to XLA on this GPU: {_failures[key]}"
                warnings.warn(message, FallbackWarning, stacklevel=2)
        if reason := _failures.setdefault(key, None):
            raise Declined(reason)


def _run(device: Any, fuse: Fuse) -> str | None:
    _testing.set(True)
    for name, (function, shape, dtype) in PROGRAMS.items():
        try:
            with (
                jax.enable_x64(True),
                jax.disable_jit(False),
                jax.transfer_guard("allow"),
                jax.numpy_rank_promotion("allow"),
                jax.numpy_dtype_promotion("standard"),
            ):
                # Sums of whole numbers are exact in any order.
                x = jax.device_put(np.random.default_rng(0).integers(-9, 10, shape).astype(dtype), device)
                _compare(function, x, fuse)
        except Exception as error:
            detail = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            return f'the self-test of "{name}" failed on the {device.device_kind} ({detail})'
    return None


def _compare(function: Callable[[jax.Array], Any], x: jax.Array, fuse: Fuse) -> None:
    lowered = fuse(lambda x: function(x)).lower(x)
    if "custom_call" not in lowered.as_text():
        raise RuntimeError("no kernel would run")
    results = jax.tree.leaves(lowered.compile()(x)), jax.tree.leaves(jax.jit(function)(x))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=0, atol=1e-4)
