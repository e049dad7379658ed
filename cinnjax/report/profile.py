"""`profile`: measures our kernels and XLA's instructions, and shares their time among lines."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jax
from jax.extend.core import JaxprEqn

from cinnjax import api, switch
from cinnjax.frontend import hook, rewrite, support
from cinnjax.frontend.group import Group, Source
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.policy.offload.decision import price
from cinnjax.report import calls, markup, meters, provenance, roofline
from cinnjax.report.explain import describe
from cinnjax.report.model import Report
from cinnjax.report.progress import progress
from cinnjax.runtime import load
from cinnjax.trial import timing
from cinnjax.trial.runner import Runner

# A trace takes this long or has this many calls, whichever is less. A longer one is only slower to read.
_TRACE_SECONDS, _TRACED_CALLS = 0.02, 20


@dataclass(frozen=True, eq=False)
class Part:
    """One of our kernels, or one of XLA's instructions. All is for one call of the function.

    `flops` and `bytes_moved` are estimates, and None where a loop that ends on its data makes them unknown.
    """

    name: str
    runner: Literal["cinnjax", "xla"]
    seconds: float
    runs: float
    flops: float | None
    bytes_moved: float | None
    peak: roofline.Peak = field(repr=False)
    shares: Mapping[JaxprEqn, float] = field(repr=False)

    @property
    def primitives(self) -> tuple[str, ...]:
        """The costliest come first."""
        return tuple(eqn.primitive.name for eqn in sorted(self.shares, key=lambda eqn: -self.shares[eqn]))

    @property
    def sources(self) -> tuple[Source, ...]:
        """The costliest come first."""
        return tuple(line.source for line in _lines(self.shares, compat.source_line))

    @property
    def peak_share(self) -> float | None:
        return None if self.flops is None else self.flops / self.seconds / self.peak.flops

    @property
    def bandwidth_share(self) -> float | None:
        """Over 1 if the arrays were in a cache."""
        return None if self.bytes_moved is None else self.bytes_moved / self.seconds / self.peak.bandwidth


@dataclass(frozen=True, slots=True)
class Line:
    """A source line, and its estimated share of the measured time of the parts that it is in."""

    source: Source
    seconds: float


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """`seconds` is the time of a call with nothing measured inside it. `parts` has the slowest first."""

    name: str
    seconds: float
    parts: tuple[Part, ...]
    peak: roofline.Peak
    report: Report

    @property
    def lines(self) -> tuple[Line, ...]:
        """The user's own, slowest first. Work inside a library counts for the line that calls it."""
        return _lines(self.seconds_by_equation(), compat.source_line)

    @property
    def library_lines(self) -> tuple[Line, ...]:
        """The same time again, for the work that an installed library's own lines made."""
        return _lines(self.seconds_by_equation(), compat.library_line)

    def seconds_by_equation(self) -> dict[JaxprEqn, float]:
        found: dict[JaxprEqn, float] = defaultdict(float)
        for part in self.parts:
            for eqn, share in part.shares.items():
                found[eqn] += share * part.seconds
        return found

    def to_text(self, full: bool = False) -> str:
        """With `full`, no list is cut short."""
        from cinnjax.report import profile_views

        return profile_views.text(self, full)

    def to_html(self, full: bool = False) -> str:
        """A page that needs no other file."""
        from cinnjax.report import profile_views

        return markup.page(f"cinnjax: {self.name}", profile_views.html(self, full))

    def save(self, path: str | os.PathLike[str], full: bool = False) -> None:
        """Writes the view that the suffix names: `.html` or `.txt`."""
        markup.save(Path(path), {".html": self.to_html, ".txt": self.to_text}, full)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        from cinnjax.report import profile_views

        return profile_views.html(self, full=False)


def profile(fn: Callable[..., Any], /, *args: Any, seconds: float = 0.5, **kwargs: Any) -> Profile:
    """Measures where the time of `fn(*args, **kwargs)` goes: by kernel, by instruction of XLA's, and by line.

    It runs on a CPU. Donated arguments and refs are copied.

    Args:
        fn: A fused function, whose options then apply, or a plain one.
        *args: Its arguments.
        seconds: How long the function is called for. There is at least one round, however long a call takes.
        **kwargs: Its keyword arguments.
    """
    calls.check_seconds(seconds)
    source, args = calls.origin(fn, args)
    if (platform := calls.platform(source, args, kwargs)) != "cpu":
        raise ValueError(
            f"profile measures on a CPU, and this call would run on {platform}."
            " There, jax.profiler shows each kernel by its group's name."
        )
    with switch.off(), jax.disable_jit(False), progress() as update:
        update("compiling", 0)
        arguments = calls.on_device("profile", (args, kwargs))
        plain = Runner(api.build(calls.anew(source)), arguments, calls.donates(source))
        probe = _Probe(source, arguments)
        whole, rounds, start = list[float](), list[_Round](), time.perf_counter()
        while not rounds or time.perf_counter() < start + seconds:
            update("measuring", (time.perf_counter() - start) / seconds)
            whole.append(timing.burst(plain.call))
            rounds.append(probe.measure(min(math.ceil(_TRACE_SECONDS / whole[-1]), _TRACED_CALLS)))
        peak = roofline.peak()
    parts = sorted(probe.parts(rounds, peak), key=lambda part: -part.seconds)
    return Profile(probe.report.name, statistics.median(whole), tuple(parts), peak, probe.report)


_Work = tuple[float | None, float | None]
_Round = dict[object, tuple[float, float]]
"""How often something ran in a call, and its seconds: an instruction by name, or a kernel by its number."""


class _Probe:
    """The function compiled with a scope for each equation, and a clock for each kernel."""

    def __init__(self, source: api.Origin, arguments: Any) -> None:
        self.clocks: dict[Group, meters.Clocks] = {}
        function = api.marked(calls.anew(source))
        traced = function.trace(*arguments[0], **arguments[1])  # first, as it may run other fused functions
        with hook.intercepted(self.rewritten):
            self.instructions = meters.instructions(traced.lower().compile().as_text())
            self.runner = Runner(function, arguments, calls.donates(source))
        for clocks in self.clocks.values():
            clocks.take()

    def rewritten(self, program: hook.Program) -> compat.Jaxpr:
        partition = program.partition()
        self.scopes = provenance.Scopes(partition)
        self.report, self.codes = describe(program, partition)

        def clocked(group: Group, rule: compat.Rule) -> compat.Rule:
            self.clocks[group] = meters.Clocks(group, self.codes[group])
            return self.clocks[group].rule

        with rewrite.observed(clocked):
            fused = None if api.disabled() else rewrite.rewrite(partition, program.platform, [])
        return fused or partition.jaxpr

    def measure(self, count: int) -> _Round:
        runner = self.runner
        batch = [runner.prepared() for _ in range(1 if any(runner.consumed) else count)]
        found: _Round = {}
        found.update(meters.traced(lambda: [*map(runner.timed, batch)], self.instructions).items())
        runs: dict[str | None, float] = defaultdict(float)
        for name, instruction in self.instructions.items():
            runs[instruction.group] += found.get(name, (0, 0))[0]
        for group, clocks in self.clocks.items():
            found |= {(group, n): (runs[load.label(group.name)], t) for n, t in enumerate(clocks.take()) if t}
        return {key: (times / len(batch), seconds / len(batch)) for key, (times, seconds) in found.items()}

    def parts(self, rounds: Sequence[_Round], peak: roofline.Peak) -> Iterator[Part]:
        keys = {key for found in rounds for key in found}
        columns = {key: zip(*(found.get(key, (0, 0)) for found in rounds), strict=True) for key in keys}
        medians = {key: [*map(statistics.median, pair)] for key, pair in columns.items()}
        measured = {key: (runs, seconds) for key, (runs, seconds) in medians.items() if seconds > 0}
        yield from self.kernels(measured, peak)
        for name, instruction in self.instructions.items():
            if instruction.is_ballast:
                continue
            # A loop that XLA runs step by step has no time of its own.
            if (
                name in measured
                and not instruction.group
                and not any(n in keys for n, _ in instruction.walk())
            ):
                yield self.instruction(name, *measured[name], peak)

    def kernels(self, measured: _Round, peak: roofline.Peak) -> Iterator[Part]:
        meter = support.meter("cpu")
        for described in (group for group in self.report.groups if group.group in self.clocks):
            group, counted = described.group, set[JaxprEqn]()
            equations = provenance.kernel_equations(group, self.codes[group], self.scopes)
            ran = [n for n in range(len(equations)) if (group, n) in measured]
            # A kernel that only prepares an operation, such as a product, does not do its arithmetic.
            for n in sorted(ran, key=lambda n: -measured[group, n][1]):
                (runs, seconds), kernel = measured[group, n], described.kernels[n]
                costs = {eqn: times * price(meter.one(eqn)).ours for eqn, times in meter.runs(equations[n])}
                flops = runs * sum(roofline.flops(eqn) for eqn in equations[n] if eqn not in counted)
                work: _Work = (flops, runs * kernel.bytes_moved)
                work = (None, None) if _is_open_ended(equations[n]) else work
                counted.update(equations[n])
                yield Part(
                    f"{group.name}.{kernel.name}", "cinnjax", seconds, runs, *work, peak, _shares(costs)
                )

    def instruction(self, name: str, runs: float, seconds: float, peak: roofline.Peak) -> Part:
        own = self.instructions[name]
        locations = [inner.location for _, inner in own.walk()] + [own.location]
        eqns = [*dict.fromkeys(filter(None, map(self.scopes.innermost, locations)))]
        # What a loop does for itself, such as counting, has the loop's own scope.
        plain = [eqn for eqn in eqns if not jaxprs.bodies(eqn)]
        is_known = plain and "while" not in (inner.opcode for _, inner in [(name, own), *own.walk()])
        work: _Work = (runs * sum(map(roofline.flops, plain)), runs * roofline.bytes_moved(plain))
        work = work if is_known else (None, None)
        costs = {eqn: roofline.flops(eqn) + sum(map(jaxprs.elements, eqn.outvars)) for eqn in plain or eqns}
        return Part(name, "xla", seconds, runs, *work, peak, _shares(costs))


def _lines(
    times: Mapping[JaxprEqn, float], line_of: Callable[[JaxprEqn], tuple[str, int, str] | None]
) -> tuple[Line, ...]:
    found: dict[tuple[str, int], Line] = {}
    for eqn, seconds in times.items():
        if line := line_of(eqn):
            known = found.get(line[:2], Line(Source(*line), 0))
            found[line[:2]] = Line(known.source, known.seconds + seconds)
    return tuple(sorted(found.values(), key=lambda line: -line.seconds))


def _is_open_ended(eqns: Sequence[JaxprEqn]) -> bool:
    return any(eqn.primitive.name == "while" for eqn in jaxprs.walk(eqns))


def _shares(costs: Mapping[JaxprEqn, float]) -> dict[JaxprEqn, float]:
    if not (total := sum(costs.values())):
        return dict.fromkeys(costs, 1 / max(len(costs), 1))
    return {eqn: cost / total for eqn, cost in costs.items() if cost}
