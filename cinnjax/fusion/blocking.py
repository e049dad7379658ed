"""Cuts matrix products into blocks. Other stages may share the loops over blocks, but none inside one.

A block uses its operands' elements many times, which only a schedule of the whole block can exploit. The
cut spreads to the neighbours when axes are aligned, so a layer or an attention head runs block by block.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from cinnjax.fusion.peeling import peel, shared_buffers
from cinnjax.ir.contractions import Contraction
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.loops import Binding, Dependence, Fold, For, nest, rewritten
from cinnjax.ir.rewrite import substitute
from cinnjax.ir.stages import Control, Stage, StagedProgram, Step, Steps
from cinnjax.policy import contractions as policy
from cinnjax.policy.plan import Chooser


def block_products(program: StagedProgram, cache_bytes: int, chooser: Chooser) -> StagedProgram:
    shared = functools.cache(lambda: shared_buffers(program))

    def in_blocks(given: Steps) -> list[Step]:
        steps = [step.mapped(in_blocks) if isinstance(step, Control) else step for step in given]
        written = {buffer for step in steps for buffer in step.writes}
        for n, stage in enumerate(steps):  # It goes on to the tails that it adds.
            if not isinstance(stage, Stage) or stage.blocks is not None or not (product := _product(stage)):
                continue
            if not policy.pays_to_tile(product, written.__contains__, cache_bytes):
                continue
            shares = {}
            for along, size in policy.blocks(chooser, product, written, cache_bytes).items():
                if rest := along.extent % size:
                    halves, along = peel(steps, stage, along, along.extent - rest, shared())
                    steps[:] = [new for step in steps for new in halves.get(step, [step])]
                    stage = halves[stage][0]
                    written.update(buffer for pair in halves.values() for x in pair for buffer in x.writes)
                shares[along] = size
            steps[steps.index(stage, n)] = _cut(stage, product.batch, shares)
        return steps

    return replace(program, steps=tuple(in_blocks(program.steps)))


def _product(stage: Stage) -> Contraction | None:
    fold = stage.body[0] if len(stage.body) == 1 else None
    is_sum = Dependence.REDUCTION in stage.axes.values() and (stage.setup or stage.partial)
    return Contraction.of(fold, stage.axes) if isinstance(fold, Fold) and is_sum else None


def _cut(stage: Stage, batch: Sequence[Expr], shares: dict[Expr, int]) -> Stage:
    """A block has so many values of each axis in `shares`, one of the `batch`, and all of the others."""
    blocks = list(batch)
    for along, size in shares.items():
        if size > 1:
            block, within = axis(along.extent // size), axis(size)
            stage, along = stage.reindexed(along, block * size + within, [block, within]), block
        blocks.append(along)
    return replace(stage, blocks=tuple(blocks))


def closed(stage: Stage) -> Stage:
    """Moves the axes of one block into the body. This comes after the axes have been aligned."""
    if stage.blocks is None:
        return stage
    (fold,) = stage.body
    product = Contraction.of(fold, stage.axes) if isinstance(fold, Fold) else None
    assert product
    inner = (*product.rows, *product.contracted, *product.columns)
    own = {a: axis(a.extent) for a in inner if a not in stage.blocks}
    body = rewritten(stage.body, substitute(own))
    for old in reversed(own):
        body = (For(own[old], body, stage.axes[old], binding=Binding.PRODUCT),)
    fresh = {a: axis(a.extent) for a in (*product.rows, *product.columns) if a in own}
    setup = nest(fresh.values(), rewritten(stage.setup, substitute(fresh))) if stage.setup else ()
    axes = {a: dependence for a, dependence in stage.axes.items() if a not in own}
    return replace(stage, axes=axes, body=body, setup=setup, blocks=None)
