"""`fuse`, which is `jax.jit` with a mark in its name, and `enable`. `frontend.hook` acts on both.

So a fused function is a real jitted function, with JAX's own dispatch and transformations. Only JAX's public
interface is needed to import this module: whatever a newer JAX may break is imported on use.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import jax

from cinnjax import switch
from cinnjax.errors import report_failure
from cinnjax.options import Options, checked, mark

if TYPE_CHECKING:
    from cinnjax.frontend.hook import Program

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
        backend: `"auto"` uses cinnjax's kernels where it expects a gain; if cinnjax fails, it gives a
            `FallbackWarning` and uses XLA. `"native"` uses them for every supported group, however small, and
            raises `CompileError` if cinnjax fails. `"xla"` runs each group as one jitted function.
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
    options = _checked(backend, allow, deny)
    if unknown := jit_options.keys() - _jit_keywords():
        valid = ", ".join(sorted(_jit_keywords() | {"allow", "deny"}))
        raise TypeError(f"fuse has no option {min(unknown)!r}. Its options are: {valid}")
    # The tools read these again, and an iterator can be read only once.
    jit_options = {k: tuple(v) if isinstance(v, Iterator) else v for k, v in jit_options.items()}

    def decorate(function: Function) -> Any:
        return build(Origin(function, options, jit_options))

    return decorate if fun is ... else decorate(fun)


def enable(backend: str = "auto", allow: Names = None, deny: Names = None) -> None:
    """Fuses every jit in the process from now on, libraries' own too, and those that are compiled already.

    A function made by `fuse` keeps its own options. Under `"auto"`, small eager operations and tiny programs
    are left alone. With `CINNJAX_DISABLE=1` in the environment, this does nothing.

    Args:
        backend: `"auto"`, `"native"` or `"xla"`, as for `fuse`.
        allow: Names of the only primitives that may be fused.
        deny: Names of primitives that stay with XLA, even if they are allowed.
    """
    switch.set_for_process(_installed(_checked(backend, allow, deny)))


def disable() -> None:
    """Undoes `enable`. Functions made by `fuse` stay fused, and so does a thread in an `enabled` block."""
    switch.set_for_process(None)


def enabled(
    backend: str = "auto", allow: Names = None, deny: Names = None
) -> contextlib.AbstractContextManager[None]:
    """`enable` for one block, on this thread alone, as JAX's own context managers are."""
    return switch.set_for_block(_installed(_checked(backend, allow, deny)))


def _checked(backend: object, allow: Names, deny: Names) -> Options:
    return checked(backend, allow, deny, _primitive_names() if allow or deny else ())


def _installed(options: Options) -> Options | None:
    """`options`, if the hook that acts on them is in place."""
    if disabled():
        return None
    try:
        from cinnjax.frontend import hook

        hook.install()
    except Exception as error:
        report_failure("any program", error, options.backend == "native")
        return None
    return options


def build(source: Origin) -> Any:
    """The fused function for checked options."""
    function = source.function
    if not callable(function):
        raise TypeError(f"Expected a callable value, got {function!r}")
    fused, failure = None, None
    if not disabled():
        weakref.ref(function)  # `jax.jit` needs one too, so this error is the user's.
        try:
            fused = _jit(source, _shared_marked(function, source.options))
        except Exception as error:
            failure = error
    if fused is None:
        # If the fault is in the user's options, it shows here, under its own type.
        fused = jax.jit(function, **source.jit_options)
    if failure is not None:
        name = getattr(function, "__name__", type(function).__name__)
        report_failure(name, failure, source.options.backend == "native")
    _origins[fused] = source.options, source.jit_options
    return fused


def origin(function: Function) -> Origin:
    """What `function` was fused from. Any other is its own origin, with `enable`'s options or the default."""
    from cinnjax.jax_ir import compat

    known = _origins.get(function) if compat.is_jitted(function) else None
    if known:
        return Origin(vars(function)["__wrapped__"], *known)
    return Origin(function, switch.current() or Options(), {})


def program(source: Origin, args: Iterable[Any], kwargs: Mapping[str, Any], platform: str) -> Program:
    """What the lowering hook is handed when the fused function is called like this. Nothing runs."""
    from cinnjax.frontend import hook

    return hook.capture(marked(source).trace(*args, **kwargs), platform)


def marked(source: Origin) -> Any:
    """A fused function that will reach the hook: JAX would answer for a known one from its cache."""
    return _jit(source, _Marked(source.function, source.options))


def _primitive_names() -> Collection[str]:
    """Empty on a JAX that hides them."""
    with contextlib.suppress(Exception):
        from cinnjax.jax_ir import compat

        return compat.primitive_names()
    return ()


@functools.cache
def _jit_keywords() -> frozenset[str]:
    parameters = inspect.signature(jax.jit).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def disabled() -> bool:
    """Whether `CINNJAX_DISABLE` makes `fuse` plain `jax.jit`."""
    return is_set("CINNJAX_DISABLE")


def is_set(variable: str) -> bool:
    setting = os.environ.get(variable, "").strip().lower()
    if setting not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{variable} must be 1, 0, true or false, not {setting!r}")
    return setting in ("1", "true")


class _Marked:
    """Stands for `function` in every way that JAX looks at it, but its name carries the mark.

    JAX keeps compiled code for as long as the function that it jitted lives, which is why `jax.jit(f)(x)` in
    a loop compiles once. So these live as long as the user's function, and must not keep it alive in turn.
    """

    __slots__ = ("__dict__", "__weakref__", "_function")  # JAX copies what is in the dictionary.

    def __init__(self, function: Function, options: Options) -> None:
        from cinnjax.frontend import hook
        from cinnjax.jax_ir import compat

        hook.install()
        self.__name__ = mark(name := compat.function_name(function), options)
        self.__qualname__ = getattr(function, "__qualname__", name)
        self._function: Callable[[], Any] = weakref.ref(function)

    @property
    def __wrapped__(self) -> Any:
        return self._function()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return str(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Marked, (self.__wrapped__, self.__name__.options)

    def __deepcopy__(self, memo: object) -> _Marked:
        return self


def _shared_marked(function: Function, options: Options) -> _Marked:
    if id(function) not in _marked:
        weakref.finalize(function, _marked.pop, id(function), None)
    return _marked.setdefault(id(function), {}).setdefault(options, _Marked(function, options))


def _jit(source: Origin, named: _Marked) -> Any:
    from cinnjax.jax_ir import compat

    # A call that JAX inlined while tracing would lose its name.
    fused: Any = jax.jit(named, **{k: v for k, v in source.jit_options.items() if k != "inline"})
    compat.keep_alive(source.function, fused)
    # Whatever wraps the fused function copies its name, and must not be fused for that.
    fused.__name__ = named.__name__.function
    functools.update_wrapper(fused, source.function, updated=())
    vars(fused).update(getattr(source.function, "__dict__", {}) | vars(fused))
    return fused


# Neither may hold a function strongly: it may hold its own fused form, and then both would live for ever.
_marked: dict[int, dict[Options, _Marked]] = {}
_origins: weakref.WeakKeyDictionary[Any, tuple[Options, Mapping[str, Any]]] = weakref.WeakKeyDictionary()
