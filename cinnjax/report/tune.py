"""`tune`: searches for the fastest options and plans on the user's own arguments.

First it tries other ways to share the work with XLA. Then it changes the winner's plans, one question at a
time.
"""

from __future__ import annotations

import functools
import time
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

from cinnjax import api, switch
from cinnjax.errors import FallbackWarning
from cinnjax.frontend import rewrite
from cinnjax.frontend.group import Group
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.options import Options
from cinnjax.policy import tuning
from cinnjax.policy.plan import Plan
from cinnjax.report import back_ends, calls
from cinnjax.report.check import check_origin
from cinnjax.report.progress import Update, progress
from cinnjax.trial import contest
from cinnjax.trial.contest import Attempt, Contest

_JIT = Options(allow=frozenset())


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found. `attempts` are in the order of the search, and each winner builds on the last.

    The search `is_complete` if it ran out of things to try, and `is_recalled` if an earlier call made it.
    """

    name: str
    attempts: tuple[Attempt, ...]
    jit_seconds: float | None
    is_complete: bool
    is_recalled: bool = False

    @property
    def winners(self) -> tuple[Attempt, ...]:
        return tuple(attempt for attempt in self.attempts if attempt.outcome == "faster")

    @property
    def speedup(self) -> float:
        """Over `jax.jit`."""
        return (self.winners[-1].speedup or 1.0) if self.winners else 1.0

    @property
    def gain(self) -> float:
        """Over plain `fuse`."""
        return self.speedup / next((a.speedup for a in self.attempts if a.name == "fuse" and a.speedup), 1.0)

    def __repr__(self) -> str:
        from cinnjax.report import tune_views

        return tune_views.text(self)

    def _repr_html_(self) -> str:
        from cinnjax.report import tune_views

        return tune_views.html(self)


def tune(fn: Callable[..., Any], /, *args: Any, seconds: float = 10.0, **kwargs: Any) -> Any:
    """Times `jax.jit`, `fuse` and other plans on `fn(*args, **kwargs)`, and returns the fastest.

    A version wins only if its results are right. Donated arguments and refs are copied. The winner is stored,
    so the same call is quick in a later process. Ctrl-C ends the search, and keeps the best so far.

    Args:
        fn: A fused function, whose options then apply, or a plain one.
        *args: Its arguments.
        seconds: How long the search goes on. `jax.jit` and `fuse` are tried however long they take.
        **kwargs: Its keyword arguments.

    Returns:
        A jitted function, whose `tuning` tells what was tried. For other shapes it is plain `fuse`.
    """
    calls.check_seconds(seconds)
    source, own_args = calls.origin(fn, args)
    source = replace(source, options=replace(source.options, tuned=None))
    with switch.off():
        search = _Search(source, calls.on_device("tune", (own_args, kwargs)))
        found = search.run(0 if api.disabled() else seconds)
    tuned = api.build(replace(source, options=replace(source.options, tuned=(search.signature, search.best))))
    tuned.tuning = found
    return types.MethodType(tuned, own_args[0]) if len(own_args) > len(args) else tuned


class _Search:
    def __init__(self, source: api.Origin, arguments: Any) -> None:
        self.source, self.arguments, self.best = source, arguments, source.options
        self.name = compat.function_name(source.function)
        self.platform = calls.platform(source, arguments)
        self.program = api.program(source, arguments[0], arguments[1], self.platform)
        self.signature = jaxprs.signature(self.program.jaxpr)
        self.attempts: list[Attempt] = []
        self.jit_seconds: float | None = None

    def run(self, seconds: float) -> Tuning:
        if not seconds:
            return Tuning(self.name, (), None, is_complete=False)
        baseline, (args, kwargs) = self.build(_JIT), self.arguments
        text = baseline.lower(*args, **kwargs).as_text()
        key = contest.key(self.platform, text, self.source.options.to_json())
        earlier = contest.recall(key)
        if earlier and (earlier["is_complete"] or earlier["seconds"] >= seconds):
            self.best, attempts = Options.from_json(earlier["best"]), earlier["attempts"]
            found = tuple(Attempt(*attempt) for attempt in attempts)
            return Tuning(self.name, found, earlier["jit_seconds"], earlier["is_complete"], is_recalled=True)

        start, is_complete = time.perf_counter(), False
        try:
            with progress() as update:
                is_complete = self.search(baseline, earlier, start, seconds, update)
        except KeyboardInterrupt:
            seconds = min(seconds, time.perf_counter() - start)
        if self.attempts:
            verdict = {"best": self.best.to_json(), "seconds": seconds, "is_complete": is_complete}
            attempts = [astuple(attempt) for attempt in self.attempts]
            contest.store(key, {**verdict, "attempts": attempts, "jit_seconds": self.jit_seconds})
        return Tuning(self.name, tuple(self.attempts), self.jit_seconds, is_complete)

    def search(self, baseline: Any, earlier: Any, start: float, seconds: float, update: Update) -> bool:
        """Whether there was time for every candidate."""
        update("jax.jit", 0)
        entrants = Contest(baseline, self.arguments, calls.donates(self.source))
        self.jit_seconds = entrants.baseline_seconds
        if not self.enter(entrants, "fuse", self.source.options, wins_ties=True):
            self.best = _JIT
        if earlier:
            self.enter(entrants, "the winner of an earlier search", Options.from_json(earlier["best"]))
        for name, options in self.candidates():
            if (share := (time.perf_counter() - start) / seconds) >= 1:
                return False
            update(name, share)
            self.enter(entrants, name, options)
        return True

    def enter(self, entrants: Contest, name: str, options: Options, wins_ties: bool = False) -> bool:
        is_sound = functools.partial(self.is_sound, options)
        with warnings.catch_warnings(action="error", category=FallbackWarning):
            attempt = entrants.enter(name, self.build(options), is_sound, wins_ties)
        if attempt.outcome == "faster":
            self.best = options
        self.attempts.append(attempt)
        return attempt.outcome == "faster"

    def build(self, options: Options) -> Any:
        """Around a function of its own, so that its code goes when it has lost."""
        return api.build(calls.anew(replace(self.source, options=options)))

    def is_sound(self, options: Options) -> bool:
        """Whether each group agrees with XLA on the same inputs, so that the rest is magnified rounding."""
        return check_origin(replace(self.source, options=options), self.arguments, None).ok

    def candidates(self) -> Iterator[tuple[str, Options]]:
        """Each is made when its turn comes, from the best so far."""
        own = self.source.options
        if own.backend == "xla":
            return
        yield 'backend="native"', replace(own, backend="native")
        for kind, names in tuning.HANDED_BACK.items():
            base = replace(own, backend="native") if self.best == _JIT else self.best
            if any(names.intersection(group.primitives) for group in self.groups(base)):
                yield f"{kind} left to XLA", replace(base, deny=base.deny | names)
        base = own if self.best == _JIT else self.best
        for name, move in self.moves(base):
            base = base if self.best == _JIT else self.best
            plans = dict(base.plans)
            plans[move.group] = move.applied_to(plans.get(move.group, Plan()))
            yield f"{name}: {move.description}", replace(base, plans=tuple(plans.items()))

    def groups(self, options: Options) -> tuple[Group, ...]:
        return replace(self.program, options=options).partition().groups

    def moves(self, options: Options) -> list[tuple[str, tuning.Move]]:
        """Equal groups, such as the layers of a model, change together."""
        if (back_end := back_ends.describer(self.platform)) is None:
            return []
        groups, seconds = dict[str, Group](), defaultdict[str, float](float)
        for group in self.groups(options):
            if (estimate := group.estimate(self.platform)).pays or group.options.backend == "native":
                groups.setdefault(group.fingerprint, group)
                seconds[group.fingerprint] += estimate.ours
        shares = {key: time / sum(seconds.values()) for key, time in seconds.items()}
        weighty = (key for key in groups if shares[key] >= tuning.LEAST_SHARE)
        codes = {key: rewrite.decide(groups[key], self.platform, back_end).code for key in weighty}
        plans = {key: (code.plan, code.choices) for key, code in codes.items() if code}
        return [(groups[move.group].name, move) for move in tuning.moves(plans, shares)]
