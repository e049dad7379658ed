"""Wraps JAX's lowering of a module, to fuse what carries our mark: the whole module, or jits inside it.

By then the platform is known and `grad` and `vmap` have been applied, so backward passes are fused too, while
every transformation stays JAX's own. Under `enable`, a module without a mark is given one. Any other program
is passed on untouched.

The rest of cinnjax is imported on use, where a failure leads back to the user's own program.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cinnjax import switch
from cinnjax.errors import FallbackWarning, SettingError, report_failure
from cinnjax.jax_ir import compat
from cinnjax.options import Marked, Options, mark

if TYPE_CHECKING:
    import jax
    from jax.extend.core import JaxprEqn

    from cinnjax.frontend.group import Partition
    from cinnjax.frontend.site import Site, Survey


@dataclass(frozen=True, slots=True)
class Program:
    """A fused function as it reaches the hook: all that its partition depends on."""

    name: str
    jaxpr: compat.Jaxpr
    options: Options
    platform: str
    site: Site
    devices: int

    def partition(self) -> Partition:
        from cinnjax.frontend.partition import partition

        return partition(
            self.jaxpr, self.options, self.platform, name=self.name, site=self.site, devices=self.devices
        )


class _Captured(BaseException):
    """Carries a `Program` out of a lowering that nobody wants finished."""


Interceptor = Callable[[Program], compat.Jaxpr]
_interceptor: contextvars.ContextVar[Interceptor | None] = contextvars.ContextVar("interceptor", default=None)


_installing = threading.Lock()


def install() -> None:
    with _installing:  # Two wrappers would each take the other's work for a program.
        _install_once()


@functools.cache
def _install_once() -> None:
    compat.hide_frames("api.py", "frontend/hook.py")
    compat.wrap_lowering(_lower, _keeping_mark)


def _keeping_mark(text: str, parts: Sequence[object]) -> str:
    name = next((part for part in parts if isinstance(part, Marked)), None)
    return text if name is None else mark(name.function, name.options, text)


@contextlib.contextmanager
def intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """In this block, a fused function is lowered as the jaxpr that `interceptor` makes of it."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def capture(traced: jax.stages.Traced, platform: str) -> Program:
    """The program that the hook gets from `traced`, after JAX has dropped dead code and discharged refs."""

    def leave(program: Program) -> compat.Jaxpr:
        raise _Captured(program)

    try:
        with intercepted(leave):
            traced.lower(lowering_platforms=(platform,))
    except _Captured as captured:
        program: Program = captured.args[0]
        return program
    raise RuntimeError("cinnjax cannot extend the lowering of this version of JAX")


def _lower(jax_lower: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Every program passes here, so it assumes nothing about its arguments until it has found a mark."""
    marks = _marks([*args, *kwargs.values()])
    if own := _mark_from_switch(jax_lower, *args, **kwargs):
        marks.insert(0, own)
    if not marks:
        return jax_lower(*args, **kwargs)
    failures: list[str] = []
    try:
        module = compat.Lowering.of(jax_lower, *args, **kwargs)
        lowered = _lower_fused(dataclasses.replace(module, name=own or module.name), failures)
    except (FallbackWarning, SettingError):
        raise
    except Exception as error:
        failure = error
    else:
        if failures:
            others = f" and {len(failures) - 1} more that failed" if failures[1:] else ""
            warnings.warn(f"{failures[0]}, so XLA runs it{others}", FallbackWarning, stacklevel=2)
        return lowered
    # If the fault is in the user's program, it shows here, under its own type.
    lowered = jax_lower(*args, **kwargs)
    report_failure(marks[0].function, failure, any(name.options.backend == "native" for name in marks))
    return lowered


def _mark_from_switch(jax_lower: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Marked | None:
    """The name that `enable` gives a module. A fault in reading it shows again where it can be reported."""
    if (options := switch.current()) is None:
        return None
    try:
        from cinnjax.policy.triage import is_negligible

        module = compat.Lowering.of(jax_lower, *args, **kwargs)
        if isinstance(module.name, Marked) or module.platform is None:
            return None
        if options.backend == "auto" and is_negligible(module.jaxpr):
            return None
        return mark(module.function, options, module.name)
    except Exception:
        return mark("a program", options)


def _marks(values: list[Any]) -> list[Marked]:
    """The marks among `values` and in their jaxprs, outermost first. It never raises."""
    marks, seen = [], set()
    with contextlib.suppress(Exception):
        for value in values:
            if isinstance(value, tuple):
                values += value
            elif isinstance(value, Marked):
                marks.append(value)
            elif compat.is_jaxpr(value) and id(value) not in seen:
                seen.add(id(value))
                for eqn in value.eqns:
                    values += eqn.params.values()
    return marks


def _lower_fused(module: compat.Lowering, failures: list[str]) -> Any:
    if module.platform is None:
        return module.lower(module.jaxpr)
    from cinnjax.frontend import dispatch
    from cinnjax.frontend.site import Site
    from cinnjax.jax_ir import primitives

    fuser, site = (
        _Fuser(module.platform, failures),
        Site(_positions(module.donated), is_the_program=module.platform == "cpu"),
    )
    with switch.off():  # Compiling may run programs of its own.
        if isinstance(module.name, Marked):
            fused = fuser.whole(module.name, module.jaxpr, site, module.devices)
        else:
            fused = fuser.marked_calls(module.jaxpr, site, module.devices)
    if fused is module.jaxpr:
        return module.lower(fused)
    lowered = module.lower(primitives.in_place_of(module.jaxpr, fused) if module.hoists_constants else fused)
    if module.devices == 1 and module.platform == "cpu":  # Elsewhere, XLA never uses the caller's thread.
        dispatch.make_asynchronous_if_long(lowered.module, fused)
    return lowered


def _positions(flags: Iterable[bool]) -> tuple[int, ...]:
    return tuple(n for n, flag in enumerate(flags) if flag)


@dataclass(slots=True)
class _Fuser:
    """Rewrites a jaxpr once where it can: JAX shares a function between calls only if it is one object."""

    platform: str
    failures: list[str]
    done: dict[object, compat.Jaxpr] = field(default_factory=dict)
    holds_mark: dict[compat.Jaxpr, bool] = field(default_factory=dict)

    def whole(self, name: Marked, jaxpr: compat.Jaxpr, site: Site, devices: int) -> compat.Jaxpr:
        """The partition also covers the fused functions that this one calls."""
        from cinnjax.frontend.rewrite import rewrite
        from cinnjax.jax_ir.jaxprs import signature

        options = name.options.for_program(signature(jaxpr)) if name.options.tuned else name.options
        program = Program(name.function, jaxpr, options, self.platform, site, devices)
        if interceptor := _interceptor.get():
            with intercepted(None):
                return interceptor(program)
        if program not in self.done:
            # Neighbours change only which groups pay, so calls that agree on that share one function.
            partition = program.partition()
            pays = tuple(group.estimate(self.platform).pays for group in partition.groups)
            key = name.function, options, jaxpr, site.donated, site.fixed, devices, pays
            if key not in self.done:
                self.done[key] = rewrite(partition, self.platform, self.failures) or jaxpr
            self.done[program] = self.done[key]
        return self.done[program]

    def marked_calls(self, jaxpr: compat.Jaxpr, site: Site, devices: int) -> compat.Jaxpr:
        """A caller's `jaxpr` with its marked jits fused. Where nothing changes, it is the same object."""
        from cinnjax.frontend.site import Survey
        from cinnjax.frontend.widen import widen_calls

        if jaxpr not in self.holds_mark:
            self.holds_mark[jaxpr] = bool(_marks([jaxpr]))
        if not self.holds_mark[jaxpr]:
            return jaxpr
        if (key := (jaxpr, site, devices)) not in self.done:
            wide = widen_calls(jaxpr, self.platform) if devices == 1 else jaxpr
            survey = Survey(wide, site, self.platform, lambda _: True)
            eqns = [self.equation(eqn, survey, devices) for eqn in wide.eqns]
            self.done[key] = jaxpr if eqns == wide.eqns else compat.with_equations(jaxpr, eqns)
        return self.done[key]

    def equation(self, eqn: JaxprEqn, survey: Survey, devices: int) -> JaxprEqn:
        from cinnjax.jax_ir import jaxprs

        if isinstance(name := eqn.params.get("name"), Marked):
            site, own = survey.of_call(eqn, eqn.invars), eqn.params["jaxpr"]
            donated = tuple(sorted({*site.donated, *_positions(eqn.params.get("donated_invars", ()))}))
            fused = self.whole(name, own, dataclasses.replace(site, donated=donated), devices)
            return eqn if fused is own else eqn.replace(params=eqn.params | {"jaxpr": fused})
        if (called := compat.callee(eqn, self.platform)) is not None:
            fused = self.marked_calls(called[0], survey.of_call(eqn, called[1]), devices)
            return eqn if fused is called[0] else compat.with_callee(eqn, self.platform, fused)
        bodies, inside = jaxprs.bodies(eqn), compat.devices_in_body(eqn, devices)
        new = [self.marked_calls(body, survey.of_body(eqn, key), inside) for key, body in bodies]
        return eqn if new == [body for _, body in bodies] else jaxprs.with_bodies(eqn, new)
