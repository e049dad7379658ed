"""`benchmark`: times a function under `fuse` and under `jax.jit`."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax

from cinnjax import api, switch
from cinnjax.frontend import rewrite
from cinnjax.frontend.group import Group
from cinnjax.jax_ir import compat
from cinnjax.report import calls
from cinnjax.report.progress import progress
from cinnjax.trial import timing
from cinnjax.trial.runner import Runner


@dataclass(frozen=True, slots=True)
class Timing:
    """One compiler on one function, in seconds. `rounds` has the median time of a call in each round."""

    rounds: tuple[float, ...]
    first_call: float
    temporary_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> tuple[float, float]:
        """Half of the rounds lie between these."""
        return timing.spread(self.rounds)


@dataclass(frozen=True, repr=False)
class Benchmark:
    """`groups` is the number of groups that ran on our kernels."""

    name: str
    jit: Timing
    fused: Timing
    groups: int

    @property
    def speedup(self) -> float:
        """Below 1, cinnjax is the slower."""
        return self.jit.median / self.fused.median

    @property
    def verdict(self) -> Literal["faster", "slower", "tie"]:
        """One side wins only if its spread is clear of the other's."""
        if timing.is_clearly_faster(self.fused.rounds, self.jit.rounds):
            return "faster"
        return "slower" if timing.is_clearly_faster(self.jit.rounds, self.fused.rounds) else "tie"

    def __repr__(self) -> str:
        from cinnjax.report import benchmark_views

        return benchmark_views.text(self)

    def _repr_html_(self) -> str:
        from cinnjax.report import benchmark_views

        return benchmark_views.html(self)


def benchmark(fn: Callable[..., Any], /, *args: Any, seconds: float = 1.0, **kwargs: Any) -> Benchmark:
    """Times `fn(*args, **kwargs)` under `cinnjax.fuse` and under `jax.jit`, with the same jit options.

    Both are compiled anew, and then take turns. Donated arguments and refs are copied, and that is not timed.

    Args:
        fn: A fused function, whose options then apply, or a plain one.
        *args: Its arguments.
        seconds: How long the turns go on. There are at least five, however long a call takes.
        **kwargs: Its keyword arguments.
    """
    calls.check_seconds(seconds)
    with progress() as update:
        update("compiling", 0)
        race = Race(fn, args, kwargs)
        update("timing", 0)
        return race.run(seconds, lambda share: update("timing", share))


class Race:
    """A function compiled by both sides. Each has been called once, and keeps that `result`."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        source, args = calls.origin(fn, args)
        arguments = calls.on_device("benchmark", (args, kwargs))
        self.name, self.groups = compat.function_name(source.function), 0

        def jitted() -> Any:
            return jax.jit(calls.anew(source).function, **source.jit_options)

        def count(group: Group, rule: compat.Rule) -> compat.Rule:
            self.groups += 1
            return rule

        with switch.off():
            # This fills JAX's and libraries' caches of traces, so that the first side does not pay for them.
            jitted().trace(*arguments[0], **arguments[1])
            with rewrite.suspended():  # The function may call fused ones.
                self.jit = _Side(jitted(), arguments, calls.donates(source))
            with rewrite.observed(count):
                self.fused = _Side(api.build(calls.anew(source)), arguments, calls.donates(source))

    def run(self, seconds: float, progress: Callable[[float], None] = lambda share: None) -> Benchmark:
        sides = self.jit, self.fused
        with switch.off():
            rounds = timing.interleaved([side.call for side in sides], seconds, progress)
        jit, fused = (
            Timing(tuple(r), s.first_call, s.temporary_bytes) for s, r in zip(sides, rounds, strict=True)
        )
        return Benchmark(self.name, jit, fused, self.groups)


class _Side(Runner):
    def __init__(self, function: Any, arguments: Any, donates: bool) -> None:
        super().__init__(function, arguments, donates)
        compiled = function.lower(*arguments[0], **arguments[1]).compile()
        self.temporary_bytes = int(compiled.memory_analysis().temp_size_in_bytes)
