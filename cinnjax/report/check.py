"""`check`: runs each compiled group beside the same group under XLA, and compares their results.

Both sit in the function's own lowering, with a callback that compares them. So the kernels are the very ones
that a call runs, and a group in a loop, a branch or a `shard_map` is checked each time that it runs.
"""

from __future__ import annotations

import bisect
import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters import mlir

from cinnjax import api, switch
from cinnjax.frontend import rewrite
from cinnjax.frontend.decompose import signs
from cinnjax.frontend.group import Group, Source, source_of
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.options import Options
from cinnjax.report import calls, words
from cinnjax.trial.difference import Array, Difference, Verdict, allowed, compare, is_noise, nudges
from cinnjax.trial.runner import copied, with_new_refs


@dataclass(frozen=True, slots=True)
class GroupCheck:
    """A group's worst output over its `calls`, whose type is `output`.

    `primitive` at `source` makes that output. In the first group that differs, it is instead the operation at
    which the results start to differ, where a bisection can find one.
    """

    name: str
    sources: tuple[Source, ...]
    calls: int
    difference: Difference
    output: str
    primitive: str
    source: Source | None

    @property
    def verdict(self) -> Verdict:
        return self.difference.verdict

    @property
    def error(self) -> float:
        return self.difference.error


@dataclass(frozen=True, repr=False)
class Check:
    """The groups that run on our kernels, in the program's order. It is true if none of them differs."""

    name: str
    groups: tuple[GroupCheck, ...]

    @property
    def first(self) -> GroupCheck | None:
        """The first group that differs."""
        return next((group for group in self.groups if group.verdict == "differs"), None)

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        from cinnjax.report import check_views

        return check_views.text(self)

    def _repr_html_(self) -> str:
        from cinnjax.report import check_views

        return check_views.html(self)


def check(fn: Callable[..., Any], /, *args: Any, rtol: float | None = None, **kwargs: Any) -> Check:
    """Calls `fn(*args, **kwargs)` once, and compares each of its compiled groups with XLA on the same inputs.

    XLA's results flow on, so one wrong group does not spoil the next. Donated arguments and refs are copied.

    Args:
        fn: A fused function, whose options then apply, or a plain one.
        *args: Its arguments.
        rtol: The relative error that floats may have. By default it depends on their type: 1e-4 for float32.
        **kwargs: Its keyword arguments.
    """
    if rtol is not None and not (isinstance(rtol, int | float) and 0 <= rtol < math.inf):
        raise ValueError(f"rtol must be a number that is not negative, not {rtol!r}")
    source, args = calls.origin(fn, args)
    with switch.off():
        return check_origin(source, calls.on_device("check", (args, kwargs)), rtol)


def check_origin(source: api.Origin, arguments: Any, rtol: float | None) -> Check:
    groups, bisected = [], False
    for probe in _run(source, arguments, rtol):
        group, (position, worst) = probe.group, probe.worst()
        maker = next(eqn for eqn in group.equations if group.outputs[position] in eqn.outvars)
        if worst.verdict == "differs" and not bisected:
            maker, bisected = _bisect(group, probe.suspects[position].inputs, rtol) or maker, True
        where = words.type_of(group.outputs[position]), maker.primitive.name, source_of(maker)
        groups.append(GroupCheck(group.name, group.sources, probe.calls, worst, *where))
    return Check(compat.function_name(source.function), tuple(groups))


def _run(source: api.Origin, arguments: Any, rtol: float | None) -> list[_Probe]:
    args, kwargs = with_new_refs(copied(arguments) if calls.donates(source) else arguments)
    probes: list[_Probe] = []

    def observe(group: Group, rule: compat.Rule) -> compat.Rule:
        probes.append(_Probe(group, rule, rtol))
        return probes[-1].lower

    with jax.disable_jit(False):
        fused = api.build(calls.anew(source))
        # Traced first, as a fused function that runs during the trace would keep its probes for good.
        fused.trace(*args, **kwargs)
        with rewrite.observed(observe):
            jax.block_until_ready(fused(*args, **kwargs))
    jax.effects_barrier()
    return probes


def _bisect(group: Group, inputs: Sequence[Array], rtol: float | None) -> JaxprEqn | None:
    """The equation that ends the shortest start of the group that differs too."""
    jaxpr, values = compat.opened(group.local_jaxpr)
    constants = dict(zip(jaxpr.constvars, values, strict=True))

    def differs(length: int) -> bool:
        read = (atom for eqn in jaxpr.eqns[length:] for atom in eqn.invars)
        later = set(jaxprs.variables([*jaxpr.outvars, *read]))
        live = [var for eqn in jaxpr.eqns[:length] for var in eqn.outvars if var in later]
        start = _on_words(compat.new_jaxpr(jaxpr.invars, live, jaxpr.eqns[:length], constants))
        with jax.set_mesh(None):
            probes = _run(api.Origin(start, Options("native"), {}), (inputs, {}), rtol)
        return any(probe.worst()[1].verdict == "differs" for probe in probes)

    # A fault that needs the group's donated inputs does not show here.
    if not differs(len(jaxpr.eqns)):
        return None
    return jaxpr.eqns[bisect.bisect_left(range(1, len(jaxpr.eqns)), True, key=differs)]


def _on_words(jaxpr: compat.Jaxpr) -> Callable[..., list[Any]]:
    """`jaxpr` as a function of arrays as a callback sees them, where a key is its words."""

    def function(*inputs: Any) -> list[Any]:
        typed = (
            jax.random.wrap_key_data(x, impl="threefry2x32") if compat.is_threefry_key(aval.dtype) else x
            for aval, x in zip(jaxpr.in_avals, inputs, strict=True)
        )
        outputs = jaxpr_as_fun(jaxpr)(*typed)
        return [jax.random.key_data(x) if compat.is_threefry_key(x.dtype) else x for x in outputs]

    return function


@dataclass(frozen=True, slots=True)
class _Suspect:
    """The call in which an output was furthest past the tolerance."""

    inputs: list[Array]
    got: Array
    expected: Array


class _Probe:
    """Stands in for one group's call."""

    def __init__(self, group: Group, rule: compat.Rule, rtol: float | None) -> None:
        self.group, self.rule, self.has_while = group, rule, "while" in group.primitives
        self.tolerances = [allowed(jaxprs.dtype(var), rtol, self.has_while) for var in group.outputs]
        self.reference = signs.followed(group.local_jaxpr)
        self.calls = 0
        self.differences = [Difference("not run")] * len(group.outputs)
        self.suspects: dict[int, _Suspect] = {}
        self.lock = threading.Lock()  # Each device calls back on a thread of its own.

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        expected = compat.lower_inline(ctx, *args, jaxpr=self.reference)
        operands = [*args, *self.rule(ctx, *args), *expected]
        types: list[Any] = [*ctx.avals_in, *ctx.avals_out, *ctx.avals_out]
        mlir.emit_python_callback(
            ctx.replace(avals_in=types, avals_out=[]),
            self.record,
            None,
            operands,
            types,
            [],
            has_side_effect=True,
            returns_token=False,
        )
        return expected

    def record(self, *values: Any) -> tuple[()]:
        """The arrays are XLA's buffers, which live only until this returns."""
        inputs, results = values[: len(self.group.inputs)], values[len(self.group.inputs) :]
        kept = functools.cache(lambda: [np.array(x) for x in inputs])
        with self.lock:
            self.calls += 1
            for position, known in enumerate(self.differences):
                got, expected = map(np.asarray, results[position :: len(self.differences)])
                if (found := compare(got, expected, self.tolerances[position])).severity > known.severity:
                    self.differences[position] = found
                    if found.verdict == "differs":
                        self.suspects[position] = _Suspect(kept(), got.copy(), expected.copy())
        return ()

    def worst(self) -> tuple[int, Difference]:
        """The first output that differs, as later ones may follow from it, or else the furthest off."""
        on_xla = jax.jit(_on_words(self.reference))
        differences = list(self.differences)
        for position, suspect in sorted(self.suspects.items()):
            trials = () if self.has_while else nudges(suspect.inputs)
            with jax.set_mesh(None):
                nudged = [np.asarray(on_xla(*inputs)[position]) for inputs in trials]
            if not is_noise(suspect.got, suspect.expected, nudged, self.tolerances[position]):
                return position, differences[position]
            differences[position] = replace(differences[position], verdict="sensitive")
        return max(enumerate(differences), key=lambda pair: pair[1].severity)
