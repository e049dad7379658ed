"""Cuts the loop nests into kernels: the units that are scheduled, and that `explain` shows."""

from __future__ import annotations

from dataclasses import replace

from cinnjax.ir.loops import For, Program, Stmt, While, loops, statements
from cinnjax.policy.instructions import traffic
from cinnjax.policy.nests import TRIVIAL_BYTES, distributes
from cinnjax.policy.plan import Chooser
from cinnjax.transforms.distribute import can_distribute, distribute


def distribute_kernels(program: Program, chooser: Chooser) -> Program:
    """This comes before temporaries shrink to one iteration's."""
    body: list[Stmt] = []
    for stmt in program.body:
        if isinstance(stmt, For) and can_distribute(stmt) and distributes(chooser, stmt):
            body += distribute(stmt)
        else:
            body.append(stmt)
    return replace(program, kernels=(tuple(body),))


def outline(program: Program) -> Program:
    """Statements that only prepare count towards the next kernel, or the last."""
    body = program.body
    ends = [n + 1 for n, stmt in enumerate(body) if _is_kernel(stmt)]
    ends[-1:] = [len(body)] if body else []
    return replace(
        program, kernels=tuple(body[start:end] for start, end in zip([0, *ends], ends, strict=False))
    )


def _is_kernel(stmt: Stmt) -> bool:
    """A loop that fills an array from constants and scalars is not, nor a plain one over a few elements."""
    if stmt.invokes or not stmt.bodies:
        return bool(stmt.invokes)
    if not isinstance(stmt, For) or not all(loop.is_parallel for loop in loops([stmt])):
        return True
    repeats = any(isinstance(inner, While) for inner in statements(stmt.body))
    reads_arrays = any(buffer.size > 1 for buffer in stmt.reads)
    return repeats or (reads_arrays and traffic(stmt) > TRIVIAL_BYTES)
