"""Calls a jitted function over and over, without consuming its arguments."""

from __future__ import annotations

import time
from typing import Any

import jax


class Runner:
    """It makes the first call at once, and keeps that `result`. `arguments` are positional ones and keywords.

    If the function `donates`, each call gets copies of what it consumes, and making them is not timed.
    """

    def __init__(self, function: Any, arguments: Any, donates: bool) -> None:
        self.function, self.arguments = function, arguments
        self.leaves, self.tree = jax.tree.flatten(arguments)
        args, kwargs = copies = copied(arguments) if donates else arguments
        start = time.perf_counter()
        self.result = jax.block_until_ready(function(*args, **kwargs))
        self.first_call = time.perf_counter() - start
        self.consumed = [is_concrete(x) and x.is_deleted() for x in jax.tree.leaves(copies)]

    def call(self) -> float:
        """The seconds that one more call takes."""
        return self.timed(self.prepared())

    def prepared(self) -> Any:
        """The arguments for one call."""
        if not any(self.consumed):
            return self.arguments
        leaves = [x.copy() if gone else x for x, gone in zip(self.leaves, self.consumed, strict=True)]
        return jax.tree.unflatten(self.tree, jax.block_until_ready(leaves))

    def timed(self, arguments: Any) -> float:
        args, kwargs = arguments
        start = time.perf_counter()
        jax.block_until_ready(self.function(*args, **kwargs))
        return time.perf_counter() - start


def copied(arguments: Any) -> Any:
    return jax.block_until_ready(jax.tree.map(lambda x: x.copy() if is_concrete(x) else x, arguments))


def with_new_refs(arguments: Any) -> Any:
    """Each call would change a ref."""
    return jax.tree.map(lambda x: jax.new_ref(x[...].copy()) if isinstance(x, jax.Ref) else x, arguments)


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer | jax.Ref)
