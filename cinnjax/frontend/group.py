"""What partitioning a jaxpr gives: groups, and a reason for each equation that stays with XLA."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var
from jaxlib.mlir import ir

from cinnjax.frontend import layouts, sharding, stablehlo, support
from cinnjax.jax_ir import catalogue, compat, jaxprs
from cinnjax.jax_ir.primitives import constant_p
from cinnjax.options import Options
from cinnjax.policy.estimate import Estimate
from cinnjax.policy.offload.surroundings import Neighbours
from cinnjax.policy.plan import Plan


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} ({self.function})"


def source_of(eqn: JaxprEqn) -> Source | None:
    found = compat.source_line(eqn)
    return None if found is None else Source(*found)


@dataclass(frozen=True, eq=False)
class Refusal:
    """An equation that stays with XLA. For a loop, `cause` may be the refusal in its body that stopped us."""

    equation: JaxprEqn
    reason: str
    cause: Refusal | None = None

    @property
    def primitive(self) -> str:
        return self.equation.primitive.name

    @property
    def source(self) -> Source | None:
        return source_of(self.equation)


@dataclass(frozen=True, eq=False)
class Group:
    """Equations that become one call. `inputs` and `outputs` are variables of the partitioned jaxpr.

    `donated[i]` tells that input `i` is dead afterwards, so that a kernel may overwrite it. `piece` is
    (2, 5) for the second of five pieces that a long group was cut into. The call takes and returns the
    matrices in `by_columns` column-major.
    """

    name: str
    equations: tuple[JaxprEqn, ...]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    donated: tuple[bool, ...]
    options: Options
    piece: tuple[int, int]
    neighbours: Neighbours
    by_columns: frozenset[Var]
    platform: str

    @functools.cached_property
    def jaxpr(self) -> compat.Jaxpr:
        """The group as a closed jaxpr of its own."""
        constants = {
            eqn.outvars[0]: eqn.params["jaxpr"].consts[0]
            for eqn in self.equations
            if eqn.primitive is constant_p
        }
        eqns = [eqn for eqn in self.equations if eqn.primitive is not constant_p]
        return compat.new_jaxpr(self.inputs, self.outputs, eqns, constants)

    @functools.cached_property
    def local_jaxpr(self) -> compat.Jaxpr:
        """What each device computes: `jaxpr` on one shard, with no mesh in its types."""
        return sharding.local(self.jaxpr)

    @property
    def primitives(self) -> tuple[str, ...]:
        """The name of each operation, with those inside loops."""
        return tuple(e.primitive.name for e in jaxprs.walk(self.equations) if e.primitive is not constant_p)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for equal groups, such as the layers of a model, and in every process."""
        types = [str(var.aval) for var in (*self.inputs, *self.outputs)]
        return hashlib.sha256(repr((self.primitives, types)).encode()).hexdigest()[:16]

    @property
    def plan(self) -> Plan | None:
        own = (plan for fingerprint, plan in self.options.plans if fingerprint == self.fingerprint)
        return next(own, self.options.plan)

    @property
    def kind(self) -> catalogue.Kind:
        return max(map(catalogue.kind, self.equations), key=catalogue.KINDS.index)

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(sorted({source for eqn in jaxprs.walk(self.equations) if (source := source_of(eqn))}))

    def estimate(self, platform: str) -> Estimate:
        jaxpr, _ = compat.opened(self.local_jaxpr)
        return self.neighbours.estimate(jaxpr.eqns, jaxpr.invars, jaxpr.outvars, support.meter(platform))

    def module(self) -> ir.Module:
        """A new copy of the module that the back half gets."""
        return stablehlo.module(layouts.as_stored(self.jaxpr, self.by_columns), self.platform == "cpu")


@dataclass(frozen=True, eq=False)
class Partition:
    """A flat jaxpr as `steps`, in an order in which they can run.

    A step is a group, or an equation for XLA. Constants, broadcasts and reshapes that XLA needs are steps
    with no refusal, and may be in groups as well. `bodies` has the partitions inside steps that are loops,
    branches or calls, in the order of `jaxprs.bodies`.
    """

    jaxpr: compat.Jaxpr
    steps: tuple[Group | JaxprEqn, ...]
    refused: Mapping[JaxprEqn, Refusal]
    bodies: Mapping[JaxprEqn, tuple[Partition, ...]]

    @property
    def groups(self) -> tuple[Group, ...]:
        """Every group, at any depth."""
        return tuple(item for item in self._items() if isinstance(item, Group))

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        """Every refusal, at any depth."""
        return tuple(item for item in self._items() if isinstance(item, Refusal))

    def _items(self) -> Iterator[Group | Refusal]:
        for step in self.steps:
            if isinstance(step, Group):
                yield step
                continue
            if step in self.refused:
                yield self.refused[step]
            for body in self.bodies.get(step, ()):
                yield from body._items()
