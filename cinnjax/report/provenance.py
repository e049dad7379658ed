"""Traces machine code back to equations.

Each equation gets a numbered scope, which JAX writes into the location of whatever it lowers to. XLA keeps
that through its fusions, and our importer notes it for each array.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend.group import Group, Partition
from cinnjax.ir import graph
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.loops import Alloc, Program
from cinnjax.ir.stages import Control, StagedProgram, as_copy
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.pipeline import Compiled

_SCOPE = re.compile(r"cinnjax(\d+)eqn")


class Scopes:
    """It changes the equations of `partition`, which are copies of the user's."""

    def __init__(self, partition: Partition) -> None:
        self._equations = list(dict.fromkeys(_equations(partition)))
        for number, eqn in enumerate(self._equations):
            compat.add_scope(eqn, f"cinnjax{number}eqn")

    def innermost(self, location: str) -> JaxprEqn | None:
        numbers = [int(number) for number in _SCOPE.findall(location)]
        return self._equations[max(numbers)] if numbers else None


def _equations(partition: Partition) -> Iterator[JaxprEqn]:
    """Each comes before those inside it."""
    for step in partition.steps:
        if isinstance(step, Group):
            yield from jaxprs.walk(step.equations)
        else:
            yield step
            for body in partition.bodies.get(step, ()):
                yield from _equations(body)


def kernel_equations(group: Group, compiled: Compiled, scopes: Scopes) -> list[list[JaxprEqn]]:
    """What each kernel computes. An equation whose result is not stored is computed wherever it is used."""
    homes: dict[JaxprEqn, set[int]] = defaultdict(set)
    makers = _makers(group, compiled, scopes)
    for kernel, array in _stored(compiled):
        if maker := makers.get(array):
            homes[maker].add(kernel)
    users: dict[Var, set[int]] = defaultdict(set)
    for eqn in reversed(group.equations):
        homes[eqn] = homes[eqn] or {kernel for var in eqn.outvars for kernel in users[var]}
        for var in jaxprs.variables(eqn.invars):
            users[var] |= homes[eqn]
    return [[eqn for eqn in homes if n in homes[eqn]] for n in range(len(compiled.program.kernels))]


def _makers(group: Group, compiled: Compiled, scopes: Scopes) -> dict[Buffer, JaxprEqn | None]:
    """The equation behind each array. One that a pass has added belongs to its reader's."""
    *_, last = (ir for ir in compiled.passes.values() if isinstance(ir, graph.Graph))
    makers = {array: scopes.innermost(str(location)) for array, location in last.origins.items()}
    results = {var: eqn for eqn in group.equations for var in eqn.outvars}
    for outputs in last.outputs, _staged(compiled, "inline").outputs:
        makers |= {
            array: makers.get(array) or results[v] for array, v in zip(outputs, group.outputs, strict=True)
        }
    for node in reversed(last.nodes):
        reader = next(filter(None, map(makers.get, node.results)), None)
        makers |= {array: reader for array in graph.operands(node) if not makers.get(array)}
    return makers


def _stored(compiled: Compiled) -> Iterator[tuple[int, Buffer]]:
    """Each stored array, and its kernel. Arrays come to share buffers, so the reads must tell them apart."""
    kernels = list(_buffers(compiled))
    before, after = (
        [s for s in _staged(compiled, p).steps if not as_copy(s)] for p in ("inline", "remove copies")
    )
    for step, renamed in zip(before, after, strict=True):
        writers = [n for n, (_, writes) in enumerate(kernels) if not writes.isdisjoint(renamed.writes)]
        if writers:
            kernel = max(writers, key=lambda n: len(kernels[n][0] & renamed.reads.keys()))
            yield from ((kernel, x) for x in (step.results if isinstance(step, Control) else step.writes))


def _buffers(compiled: Compiled) -> Iterator[tuple[set[Buffer], set[Buffer]]]:
    """What each kernel reads and writes, from before its temporaries shrank and so became other buffers."""
    whole, outlined = compiled.passes["distribute"], compiled.passes["allocate"]
    assert isinstance(whole, Program) and isinstance(outlined, Program)
    statements = iter(whole.body)
    for kernel in outlined.kernels:
        own = list(itertools.islice(statements, sum(not isinstance(s, Alloc) for s in kernel)))
        yield {x for stmt in own for x in stmt.reads}, {x for stmt in own for x in stmt.writes}


def _staged(compiled: Compiled, name: str) -> StagedProgram:
    staged = compiled.passes[name]
    assert isinstance(staged, StagedProgram)
    return staged
