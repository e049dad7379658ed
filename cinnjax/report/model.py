"""What `explain` returns. The views are imported when they are first asked for."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from jax.extend.core import JaxprEqn

from cinnjax.frontend.group import Group, Partition, Source
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.jax_ir.catalogue import Kind
from cinnjax.jax_ir.primitives import constant_p
from cinnjax.policy.estimate import Estimate
from cinnjax.policy.plan import Plan
from cinnjax.report import markup
from cinnjax.report.advice import advice
from cinnjax.report.listing import Listing


def operations(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """What a report counts: every equation but the constants, with those inside loops."""
    return (eqn for eqn in jaxprs.walk(eqns) if eqn.primitive is not constant_p)


class Launch(NamedTuple):
    """A GPU kernel's shape. `threads` and `shared_bytes` are for each block."""

    blocks: int
    threads: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Kernel:
    """One loop nest on a CPU, or one launch on a GPU. Each listing is made when it is read."""

    name: str
    schedule: str
    bytes_moved: int
    launch: Launch | None
    _listings: Mapping[str, Callable[[], Listing]] = field(repr=False)

    @property
    def unscheduled(self) -> Listing | None:
        """The loop IR after fusion, before any loop is split, vectorised or threaded. None on a GPU."""
        return None if self.launch else self._listings["unscheduled"]()

    @property
    def loops(self) -> Listing:
        """The scheduled loop IR."""
        return self._listings["loops"]()

    @property
    def llvm(self) -> Listing:
        return self._listings["llvm"]()

    @property
    def assembly(self) -> Listing:
        """The machine's assembly, or PTX."""
        return self._listings["assembly"]()


@dataclass(frozen=True, eq=False)
class GroupReport:
    """A group and its fate. `backend` is `"native"` if our kernels run it. `reason` tells why, or why not.

    A `declined` group is one that the back half passed up or failed on. Its operations count as refusals.
    `passes` has the IR after each pass, and `plan` the decisions that they took.
    """

    name: str
    kind: Kind
    backend: Literal["native", "xla"]
    reason: str
    declined: bool
    estimate: Estimate | None
    kernels: tuple[Kernel, ...] = field(repr=False)
    scratch_bytes: int
    passes: Mapping[str, Listing] = field(repr=False)
    plan: Plan | None = field(repr=False)
    group: Group = field(repr=False)
    _stablehlo: Callable[[], str] = field(repr=False)

    @functools.cached_property
    def primitives(self) -> tuple[str, ...]:
        return self.group.primitives

    @functools.cached_property
    def sources(self) -> tuple[Source, ...]:
        return self.group.sources

    @property
    def jaxpr(self) -> compat.Jaxpr:
        return self.group.jaxpr

    @functools.cached_property
    def stablehlo(self) -> Listing:
        return Listing(self._stablehlo(), "stablehlo")


@dataclass(frozen=True)
class Refusal:
    """An operation that stays with XLA. `group` is set if it could be fused, but its group was declined."""

    primitive: str
    reason: str
    source: Source | None
    group: str | None = None

    @property
    def advice(self) -> str:
        return advice(self.reason)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """How a function is compiled for some arguments. It prints as text, and a notebook shows it as HTML.

    `operations` counts the primitives, those in a loop's body once. `fused_operations` of them run in our
    kernels. `bytes_moved` estimates a call's memory traffic, and `least_bytes` is its arguments and results.
    """

    name: str
    platform: str
    hardware: str
    groups: tuple[GroupReport, ...]
    refusals: tuple[Refusal, ...]
    operations: int
    fused_operations: int
    bytes_moved: int
    least_bytes: int
    notes: tuple[str, ...]
    partition: Partition

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(kernel for group in self.groups for kernel in group.kernels)

    def to_text(self, full: bool = False) -> str:
        """With `full`, no list is cut short, and every stage's code follows."""
        from cinnjax.report import explain_text

        return explain_text.render(self, full)

    def to_html(self, full: bool = False) -> str:
        """A page that needs no other file. With `full`, no list or listing is cut short."""
        from cinnjax.report import explain_html

        return markup.page(f"cinnjax: {self.name}", explain_html.render(self, full))

    def to_dot(self, full: bool = False) -> str:
        """The graph for Graphviz. With `full`, no group is drawn closed, however large the program."""
        from cinnjax.report import graph

        return graph.dot(self, full)

    def to_svg(self, full: bool = False) -> str:
        """The picture of `to_dot`. It needs the `notebook` extra."""
        from cinnjax.report import graph

        return graph.svg(self, full)

    def save(self, path: str | os.PathLike[str], full: bool = False) -> None:
        """Writes the view that the suffix names: `.html`, `.svg`, `.dot` or `.txt`."""
        views = {".html": self.to_html, ".svg": self.to_svg, ".dot": self.to_dot, ".txt": self.to_text}
        markup.save(Path(path), views, full)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        from cinnjax.report import explain_html

        return explain_html.render(self, full=False)
