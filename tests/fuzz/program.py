"""A generated program is Python source, so that a failing one can be printed, shortened and run again."""

import dataclasses
import math
import re
import textwrap
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

IMPORTS = "import jax\nimport jax.numpy as jnp\nimport numpy as np\nfrom jax import lax\n"
IMPORTS += "from jax.experimental import sparse\n"


@dataclass(frozen=True)
class Value:
    """An array. The finite elements of a float array are whole numbers no larger in size than `bound`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bound: int

    def __str__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def rank(self):
        return len(self.shape)

    @property
    def kind(self):
        return kind_of(self.dtype)


@dataclass(frozen=True)
class Input:
    """`wild` mixes in the ends of an integer's range, or NaN and the infinities."""

    value: Value
    wild: bool = False

    def source(self):
        value, wild = self.value, ", wild=True" * self.wild
        return f"data({value.shape}, {value.dtype!r}, {value.bound}, seed={value.name[1:]}{wild})"


@dataclass(frozen=True)
class Statement:
    text: str
    results: tuple[Value, ...]


@dataclass(frozen=True)
class Program:
    """`options` are keywords of `check`."""

    inputs: tuple[Input, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Value, ...]
    donated: frozenset[Value]
    options: dict

    def source(self):
        returned = listed(self.outputs)
        used = names_in(function("f", (), self.statements, returned))
        inputs = [entry for entry in self.inputs if entry.value.name in used]
        donate = tuple(position for position, entry in enumerate(inputs) if entry.value in self.donated)
        options = self.options | ({"donate": donate} if donate else {})
        return (
            f"{IMPORTS}from tests.fuzz.check import check, data\n\n"
            + function("program", [entry.value for entry in inputs], self.statements, returned)
            + "\n\ninputs = [\n"
            + "".join(f"    {entry.source()},\n" for entry in inputs)
            + f"]\noutcome = check(program, inputs, {', '.join(f'{k}={v!r}' for k, v in options.items())})\n"
        )

    def simpler(self):
        """Shorter programs: one that stops earlier, or takes as an input what this one computes."""
        live = needed(self.statements, listed(self.outputs))
        for statement in live if len(self.outputs) > 1 else live[:-1]:
            for result in statement.results:
                yield dataclasses.replace(self, outputs=(result,))
        for output in self.outputs if len(self.outputs) > 2 else ():
            yield dataclasses.replace(self, outputs=tuple(v for v in self.outputs if v != output))
        for statement in reversed(live):
            given = (Input(dataclasses.replace(v, bound=min(v.bound, 9))) for v in statement.results)
            rest = tuple(other for other in live if other is not statement)
            yield dataclasses.replace(self, inputs=(*self.inputs, *given), statements=rest)
        for question in (plan := self.options.get("plan")) or ():
            rest = {other: answers for other, answers in plan.items() if other != question}
            yield dataclasses.replace(self, options=self.options | {"plan": rest})
        if self.donated:
            yield dataclasses.replace(self, donated=frozenset())


def shrink(program, fails, most_tries=60):
    """A short program for which `fails` still holds."""
    candidates = program.simpler()
    for _ in range(most_tries):
        if (candidate := next(candidates, None)) is None:
            break
        if fails(candidate):
            program, candidates = candidate, candidate.simpler()
    return program


def kind_of(dtype):
    """One of "b", "i", "u" and "f"."""
    return "f" if jnp.issubdtype(dtype, jnp.floating) else np.dtype(dtype).kind


def listed(values):
    return f"({', '.join(map(str, values))}{',' * (len(values) == 1)})"


def names_in(text):
    return set(re.findall(r"\bv\d+\b", text))


def needed(statements, returned):
    live, kept = names_in(returned), []
    for statement in reversed(statements):
        if any(result.name in live for result in statement.results):
            live |= names_in(statement.text)
            kept.append(statement)
    return kept[::-1]


def function(name, parameters, statements, returned):
    lines = [*(statement.text for statement in needed(statements, returned)), f"return {returned}"]
    return f"def {name}({', '.join(map(str, parameters))}):\n" + textwrap.indent("\n".join(lines), "    ")
