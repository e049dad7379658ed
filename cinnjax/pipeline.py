"""The back half: a StableHLO module in, LLVM IR out. `compile` is the one list of passes, for any target."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from jaxlib.mlir import ir

from cinnjax.codegen.calls import Call, emit
from cinnjax.errors import CompileError
from cinnjax.fusion.blocking import block_products
from cinnjax.fusion.broadcasts import sink_broadcasts
from cinnjax.fusion.copies import remove_copies
from cinnjax.fusion.kernels import distribute_kernels, outline
from cinnjax.fusion.lower import to_stages
from cinnjax.fusion.masks import follow_masks
from cinnjax.fusion.nest import nest_stages
from cinnjax.fusion.operands import lay_out_operands
from cinnjax.fusion.simplify import simplify
from cinnjax.fusion.sparse import add_in_place
from cinnjax.importer import import_module
from cinnjax.ir.loops import Program
from cinnjax.ir.verify import IR, verify
from cinnjax.policy.cpu.loops import LoopPolicy
from cinnjax.policy.estimate import Estimate
from cinnjax.policy.gpu import baseline
from cinnjax.policy.gpu.launches import LaunchPolicy
from cinnjax.policy.plan import Choices, Chooser, Plan
from cinnjax.schedule.cpu import bind_loops, reshape_loops, unroll_loops
from cinnjax.schedule.gpu.blocks import bind_launches
from cinnjax.schedule.gpu.launches import reshape_nests
from cinnjax.target import Cpu, Target
from cinnjax.transforms.allocate import allocate

_IR = TypeVar("_IR", bound=IR)
_log = logging.getLogger("cinnjax")

# A compile that has taken so long logs each further pass.
_QUIET_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Compiled:
    """`passes` has the IR after each pass, `program` the last of them, and `plan` every decision taken.

    A GPU's `estimate` rests on its schedule. A CPU's is made before lowering, in `policy.offload`. `choices`
    has the answers that were legal for each of the plan's.
    """

    passes: dict[str, IR]
    program: Program
    plan: Plan
    calls: tuple[Call, ...]
    estimate: Estimate | None
    choices: Choices = field(default_factory=dict)


def compile(
    module: ir.Module, target: Target, plan: Plan | None = None, donated: Sequence[bool] = ()
) -> Compiled:
    """`donated` tells which inputs may be overwritten. Raises `Declined` on what no kernel can do."""
    chooser, after, cache_bytes = Chooser(plan), _Record(), target.cache_bytes
    is_cpu = isinstance(target, Cpu)

    graph = after("import", import_module(module, chooser, is_cpu))
    graph = after("add in place", add_in_place(graph, chooser))
    graph = after("follow masks", follow_masks(graph))
    graph = after("sink broadcasts", sink_broadcasts(graph))
    graph = after("simplify", simplify(graph, chooser))
    if isinstance(target, Cpu):
        graph = after("lay out operands", lay_out_operands(graph, target, chooser))

    stages = after("inline", to_stages(graph, donated, cache_bytes, chooser))
    stages = after("remove copies", remove_copies(stages), same_values_as=stages)
    if is_cpu:
        stages = after("block products", block_products(stages, cache_bytes, chooser))

    program = after("nest", nest_stages(stages, cache_bytes, chooser))
    if is_cpu:
        program = after("distribute", distribute_kernels(program, chooser))
    program = nests = after("allocate", outline(allocate(program)))

    if isinstance(target, Cpu):
        loops = LoopPolicy(target, chooser)
        program = after("reshape loops", reshape_loops(program, loops))
        program = after("bind loops", bind_loops(program, loops))
        program = after("unroll", unroll_loops(program, loops))
    else:
        launches = LaunchPolicy(target, chooser)
        program = after("reshape nests", reshape_nests(program, launches))
        program = after("bind launches", bind_launches(program, launches))
    estimate = None if isinstance(target, Cpu) else baseline.compare(graph, nests, program, target)
    return Compiled(after.passes, program, chooser.plan, emit(program, target), estimate, chooser.choices)


@dataclass(slots=True)
class _Record:
    """Keeps what each pass gave. Verifying it too costs a third more time, so tests ask for that."""

    passes: dict[str, IR] = field(default_factory=dict)
    start: float = field(default_factory=time.perf_counter)

    def __call__(self, name: str, result: _IR, same_values_as: IR | None = None) -> _IR:
        self.passes[name] = result
        if (seconds := time.perf_counter() - self.start) > _QUIET_SECONDS:
            _log.info('still compiling: the pass "%s" is done after %.0f s', name, seconds)
        if os.environ.get("CINNJAX_VERIFY") == "1":
            try:
                verify(result, same_values_as)
            except CompileError as error:
                raise CompileError(f'after the pass "{name}", {error}') from None
        return result
