"""Finds the inputs that a group may overwrite.

XLA keeps any alias correct, by copying the input first unless data dependences show that all its other
readers are done. So a wrong answer here costs a copy, and an input counts as dying only on the same proof.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import catalogue
from cinnjax.frontend.jaxprs import variables

# XLA gives these the buffer of their operand.
_SAME_BUFFER = catalogue.RESHAPES | {"optimization_barrier", "sharding_constraint"}
# XLA reads the operand of these from wherever their result is used.
_READ_LATE = _SAME_BUFFER | {"broadcast_in_dim", "convert_element_type", "transpose"}


@dataclass(frozen=True, slots=True, eq=False)
class Draft:
    """A group before it has a name and its flags."""

    equations: tuple[JaxprEqn, ...]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]


def dying_inputs(
    steps: Sequence[Draft | JaxprEqn], results: Sequence[Var], given_up: set[Var]
) -> dict[Draft, set[Var]]:
    """For each group, the inputs that the program owns and that nothing reads afterwards.

    Times are positions in `steps`. Each group depends on the one before, so groups run in that order.
    """
    first_group: dict[Var, float] = defaultdict(lambda: math.inf)  # the first that waits for the value
    last_read: dict[Var, float] = defaultdict(float, dict.fromkeys(results, math.inf))
    readers: dict[Var, int] = defaultdict(int)
    for time, step in reversed(list(enumerate(steps))):
        if isinstance(step, Draft):
            operands, waits, done = list(step.inputs), float(time), float(time)
        else:
            operands = variables(step.invars)
            waits = min((first_group[v] for v in step.outvars), default=math.inf)
            done = waits - 0.5
            if step.primitive.name in _READ_LATE:
                done = max((last_read[v] for v in step.outvars), default=0) + 0.25
        for var in operands:
            first_group[var] = min(first_group[var], waits)
            last_read[var] = max(last_read[var], done)
            readers[var] += 1

    owned = set(given_up)
    dying = {}
    for time, step in enumerate(steps):
        if isinstance(step, Draft):
            dying[step] = {var for var in step.inputs if var in owned and last_read[var] == time}
            owned.update(step.outputs)
        elif step.primitive.name in _SAME_BUFFER:
            pairs = zip(step.invars, step.outvars, strict=True)
            owned.update(
                new for old, new in pairs if isinstance(old, Var) and old in owned and readers[old] == 1
            )
        elif step.primitive.name != "constant":
            owned.update(step.outvars)
    return dying
