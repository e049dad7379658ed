"""The options that every jit in the process is fused with, if any.

They live in a context of JAX's, which is part of the key of each of its caches. So a function that was
compiled under one setting is compiled again under another, and finds its old code when the setting returns.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from cinnjax.options import Options

# Made on import, as JAX cannot add a context while other threads use it.
_context = jax.make_user_context(None)


@dataclass(frozen=True, slots=True, eq=False)
class _Setting:
    """JAX hashes this on every call of every function, so it goes by identity."""

    options: Options


@functools.cache
def _setting(options: Options | None) -> _Setting | None:
    return None if options is None else _Setting(options)


def current() -> Options | None:
    setting: _Setting | None = _context.value
    return setting.options if setting else None


def set_for_process(options: Options | None) -> None:
    _context.set_global(_setting(options))


@contextlib.contextmanager
def set_for_block(options: Options | None) -> Iterator[None]:
    """On this thread alone, where it overrules the setting of the process."""
    with _context(_setting(options)):
        yield


def off() -> contextlib.AbstractContextManager[None]:
    """For our own jits, which must mean what they say."""
    return set_for_block(None)
