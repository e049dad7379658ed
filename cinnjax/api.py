"""`fuse`, which is `jit(jit(f))` with a mark in the inner name.

A top-level jit never passes through jit's lowering rule, where `frontend.hook` waits; hence the outer one.
It also makes a fused function a real jitted function, with JAX's own dispatch and transformations.
"""

from __future__ import annotations

import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, overload

import jax

from cinnjax.errors import FallbackWarning
from cinnjax.frontend import compat, hook
from cinnjax.options import Options, checked, mark

Function = Callable[..., Any]
Names = Iterable[str] | None

# `jax.jit` has a `backend` keyword too, and its values keep their meaning.
_JIT_BACKENDS = ("cpu", "gpu", "cuda", "rocm", "tpu")


@dataclass(frozen=True, slots=True)
class Origin:
    """What `fuse` was given."""

    function: Function
    options: Options
    jit_options: Mapping[str, Any]


@overload
def fuse(
    fun: Function, /, *, backend: str | None = ..., allow: Names = ..., deny: Names = ..., **jit_options: Any
) -> jax.stages.Wrapped: ...


@overload
def fuse(
    *, backend: str | None = ..., allow: Names = ..., deny: Names = ..., **jit_options: Any
) -> Callable[[Function], jax.stages.Wrapped]: ...


def fuse(
    fun: Any = ...,
    /,
    *,
    backend: str | None = "auto",
    allow: Names = None,
    deny: Names = None,
    **jit_options: Any,
) -> Any:
    """Like `jax.jit`, but compiles the memory-bound parts of `fun` and its loops into fused kernels.

    Args:
        fun: The function. Without it, `fuse` returns a decorator.
        backend: `"auto"` uses cinnjax's kernels where it expects a gain; if a compile fails, it gives a
            `FallbackWarning` and uses XLA. `"native"` uses them for every supported group, however small, and
            raises `CompileError` if a compile fails. `"xla"` runs each group as one jitted function.
            A platform's name, such as `"cpu"`, means what it does to `jax.jit`.
        allow: Names of the only primitives that may be fused.
        deny: Names of primitives that stay with XLA, even if they are allowed.
        **jit_options: Any keyword of `jax.jit`.

    Returns:
        A jitted function, with `lower`, `trace`, `eval_shape` and `clear_cache`.

    With `CINNJAX_DISABLE=1` in the environment, this is plain `jax.jit`.
    """
    if backend is None or (isinstance(backend, str) and backend in _JIT_BACKENDS):
        backend, jit_options = "auto", jit_options | {"backend": backend}
    options = checked(backend, allow, deny, compat.primitive_names() if allow or deny else ())
    if unknown := jit_options.keys() - _jit_keywords():
        valid = ", ".join(sorted(_jit_keywords() | {"allow", "deny"}))
        raise TypeError(f"fuse has no option {min(unknown)!r}. Its options are: {valid}")
    # Both jits read these, and an iterator can be read only once.
    jit_options = {k: tuple(v) if isinstance(v, Iterator) else v for k, v in jit_options.items()}

    def decorate(function: Function) -> Any:
        return build(Origin(function, options, jit_options))

    return decorate if fun is ... else decorate(fun)


def build(source: Origin) -> Any:
    """The fused function for checked options."""
    function = source.function
    if not callable(function):
        raise TypeError(f"Expected a callable value, got {function!r}")
    if disabled():
        fused = jax.jit(function, **source.jit_options)
    elif not hook.install():
        message = f"cinnjax cannot extend the lowering of JAX {jax.__version__}, so fuse is plain jax.jit"
        warnings.warn(message, FallbackWarning, stacklevel=4)
        fused = jax.jit(function, **source.jit_options)
    else:
        fused = jax.jit(_shared_outer(source), **source.jit_options)
        functools.update_wrapper(fused, function, updated=())
        vars(fused).update(getattr(function, "__dict__", {}) | vars(fused))
    _origins[fused] = source
    return fused


def origin(function: Function) -> Origin:
    """What `function` was fused from. Any other function is its own origin, with the default options."""
    known = _origins.get(function) if compat.is_jitted(function) else None
    return known or Origin(function, Options(), {})


def program(source: Origin, args: Iterable[Any], kwargs: Mapping[str, Any], platform: str) -> hook.Program:
    """What the lowering hook is handed when the fused function is called like this. Nothing runs."""
    # A new outer function, as JAX would answer for a known one from its cache of lowerings.
    traced = jax.jit(_outer(source), **source.jit_options).trace(*args, **kwargs)
    return hook.capture(traced, compat.function_name(source.function), source.options, platform)


@functools.cache
def _jit_keywords() -> frozenset[str]:
    parameters = inspect.signature(jax.jit).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def disabled() -> bool:
    """Whether `CINNJAX_DISABLE` makes `fuse` plain `jax.jit`."""
    setting = os.environ.get("CINNJAX_DISABLE", "").strip().lower()
    if setting not in ("", "0", "false", "1", "true"):
        raise ValueError(f"CINNJAX_DISABLE must be 1, 0, true or false, not {setting!r}")
    return setting in ("1", "true")


class _Renamed:
    """Calls `target`, or else `function`, and shows JAX the signature and source of `function`.

    JAX keeps compiled code for as long as the function that it jitted lives, which is why `jax.jit(f)(x)` in
    a loop compiles once. So these live as long as the user's function, and must not keep it alive in turn.
    """

    def __init__(self, function: Function, name: str, target: Function | None = None) -> None:
        self.__name__ = self.__qualname__ = name
        self._cinnjax: tuple[Callable[[], Any], Function | None] = (weakref.ref(function), target)

    @property
    def __wrapped__(self) -> Any:
        return self._cinnjax[0]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, target = self._cinnjax
        return (function() if target is None else target)(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy owns its function, as nothing else would."""
        function = self.__wrapped__
        return vars(self) | {"_cinnjax": (lambda: function, self._cinnjax[1])}


def _inner_options(source: Origin) -> dict[str, Any]:
    return {k: v for k, v in source.jit_options.items() if k.startswith(("static_", "donate_"))}


def _outer(source: Origin) -> _Renamed:
    name = compat.function_name(source.function)
    inner = jax.jit(_Renamed(source.function, mark(name, source.options)), **_inner_options(source))
    return _Renamed(source.function, name, inner)


def _shared_outer(source: Origin) -> _Renamed:
    identity = id(source.function)
    if identity not in _outers:
        weakref.finalize(source.function, _outers.pop, identity, None)
    key = source.options, repr(_inner_options(source))
    return _outers.setdefault(identity, {}).setdefault(key, _outer(source))


_outers: dict[int, dict[tuple[Options, str], _Renamed]] = {}
_origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
