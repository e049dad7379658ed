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
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters import mlir

from cinnjax import api
from cinnjax.frontend import compat, jaxprs, rewrite
from cinnjax.frontend.group import Group, Source, source_of
from cinnjax.options import Options
from cinnjax.report import calls, words
from cinnjax.report.difference import Difference, Verdict, compare, nudge

# How many more times XLA runs a group, on nudged inputs, to learn how much rounding alone can change it.
_NUDGES = 2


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
    source = calls.origin(fn)
    probes = _run(source, calls.on_device("check", (args, kwargs)), rtol)
    first = next((probe for probe in probes if probe.worst.verdict == "differs"), None)
    groups = (probe.result(_bisect(probe) if probe is first else None) for probe in probes)
    return Check(compat.function_name(source.function), tuple(groups))


def _run(source: api.Origin, arguments: Any, rtol: float | None) -> list[_Probe]:
    args, kwargs = calls.copied(source, arguments)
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
    return probes


def _bisect(probe: _Probe) -> JaxprEqn | None:
    """The equation that ends the shortest start of the group that differs too, on the same inputs."""
    jaxpr, values = compat.opened(probe.group.local_jaxpr)
    constants = dict(zip(jaxpr.constvars, values, strict=True))

    def differs(length: int) -> bool:
        later = {*jaxprs.variables(jaxpr.outvars)}.union(
            *(jaxprs.variables(e.invars) for e in jaxpr.eqns[length:])
        )
        live = [var for eqn in jaxpr.eqns[:length] for var in eqn.outvars if var in later]
        start = jaxpr_as_fun(compat.new_jaxpr(jaxpr.invars, live, jaxpr.eqns[:length], constants))
        probes = _run(api.Origin(start, Options("native"), {}), (inputs, {}), probe.rtol)
        return any(other.worst.verdict == "differs" for other in probes)

    with compat.without_mesh():
        inputs = [
            jax.random.wrap_key_data(x, impl="threefry2x32")
            if compat.is_threefry_key(jaxprs.dtype(var))
            else x
            for var, x in zip(jaxpr.invars, probe.inputs, strict=True)
        ]
        # A fault that needs the group's donated inputs does not show here.
        if not differs(len(jaxpr.eqns)):
            return None
        return jaxpr.eqns[bisect.bisect_left(range(1, len(jaxpr.eqns)), True, key=differs)]


class _Probe:
    """Stands in for one group's call."""

    def __init__(self, group: Group, rule: compat.Rule, rtol: float | None) -> None:
        self.group, self.rule, self.rtol = group, rule, rtol
        self.calls, self.position, self.worst = 0, 0, Difference("not run")
        self.inputs: list[Any] = []  # of the first call that differs
        self.lock = threading.Lock()  # Each device calls back on a thread of its own.

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        on_xla = functools.partial(compat.lower_inline, ctx, jaxpr=self.group.local_jaxpr)
        expected = on_xla(*args)
        runs = [self.rule(ctx, *args), expected]
        # A `while` might never end on other inputs.
        for trial in range(0 if "while" in self.group.primitives or not args else _NUDGES):
            moved = mlir.lower_fun(lambda *xs, n=trial: [nudge(x, n * len(xs) + k) for k, x in enumerate(xs)])
            runs.append(on_xla(*moved(ctx.replace(avals_out=ctx.avals_in), *args)))
        operands = [*args, *(value for run in runs for value in run)]
        types: list[Any] = [*ctx.avals_in, *[*ctx.avals_out] * len(runs)]
        # The callback hands XLA's results on, so that nothing after it can finish before it has.
        results, _, _ = mlir.emit_python_callback(
            ctx.replace(avals_in=types),
            self.record,
            None,
            operands,
            types,
            ctx.avals_out,
            has_side_effect=False,
            returns_token=False,
        )
        return results

    def record(self, *values: Any) -> Sequence[Any]:
        inputs, outputs = len(self.group.inputs), len(self.group.outputs)
        arrays = [np.asarray(value) for value in values[inputs:]]
        with self.lock:
            self.calls += 1
            for position in range(outputs):
                got, expected, *nudged = arrays[position::outputs]
                found = compare(got, expected, nudged, self.rtol)
                # What follows the first wrong output may be wrong only because of it.
                if self.worst.verdict != "differs" and found.severity > self.worst.severity:
                    self.position, self.worst = position, found
                    self.inputs = [np.array(x) for x in values[:inputs] if found.verdict == "differs"]
        return tuple(arrays[outputs : 2 * outputs])

    def result(self, culprit: JaxprEqn | None) -> GroupCheck:
        group, output = self.group, self.group.outputs[self.position]
        maker = culprit or next(eqn for eqn in group.equations if output in eqn.outvars)
        where = words.type_of(output), maker.primitive.name, source_of(maker)
        return GroupCheck(group.name, group.sources, self.calls, self.worst, *where)
