"""A report as a Graphviz graph: a box for each group, with XLA's operations dashed and grey between them.

A node holds the consecutive operations of one source line. Values that only change their shape get none.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
import os
import re
import textwrap
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend.group import Group, Partition, source_of
from cinnjax.jax_ir import catalogue, compat, jaxprs
from cinnjax.report import markup, sources, summary, words
from cinnjax.report.model import Report, operations

# Past the first number of nodes, groups are drawn closed. Past the second, the drawing stops.
_MOST_OPEN, _MOST_NODES = 10, 48
# Past this many edges, those that a longer path implies are left out.
_MOST_EDGES = 20
_MOST_BUNDLES, _MOST_NAMES = 8, 6
# In points. A graph is laid out from left to right if it then fits a notebook's width.
_WIDEST = 800

# style.css swaps these two for the colours of the reader's theme.
_INK, _PAPER = "#24292f", "#ffffff"
_UNDRAWN = catalogue.RESHAPES | {"broadcast_in_dim", "constant"}

_Origins = MutableMapping[Var, frozenset[str]]


class Heat(NamedTuple):
    """How a profile shows some equations."""

    fill: str
    time: str


Heater = Callable[[Iterable[JaxprEqn]], Heat]


def can_draw() -> bool:
    return importlib.util.find_spec("pygraphviz") is not None


def dot(report: Report, full: bool, direction: str = "TB", heat: Heater | None = None) -> str:
    drawing = _Drawing(report, heat, is_open=True, limit=math.inf if full else _MOST_OPEN)
    if drawing.skipped:
        drawing = _Drawing(report, heat, is_open=False, limit=_MOST_NODES)
    font = f'fontname="Arial,Helvetica,sans-serif" fontcolor="{_INK}"'
    header = [
        f'graph [rankdir={direction} bgcolor="{_PAPER}" {font} fontsize=10]',
        "graph [nodesep=0.2 ranksep=0.24 pad=0.05]",
        f'node [shape=box style="rounded,filled" {font} fontsize=9.5 margin="0.08,0.03" width=0 height=0]',
        f'edge [color="{markup.GREY}" {font} fontsize=8 arrowsize=0.55]',
    ]
    return "\n".join(["digraph cinnjax {", *header, *drawing.lines, *drawing.edge_lines(full), "}\n"])


def svg(report: Report, full: bool, heat: Heater | None = None) -> str:
    if not can_draw():
        raise ImportError("a picture needs pygraphviz, which comes with cinnjax's notebook extra")
    _load_fonts()
    for direction in "LR", "TB":
        text = _laid_out(dot(report, full, direction, heat))
        if int(re.findall(r'<svg width="(\d+)pt"', text)[0]) <= _WIDEST:
            break
    # Browsers would show a node's title, which is our serial number, as a tooltip.
    return re.sub(r"<title>.*?</title>\n|<!--.*?-->\n", "", text[text.index("<svg") :])


def _laid_out(text: str) -> str:
    import pygraphviz

    return str(pygraphviz.AGraph(string=text).draw(format="svg", prog="dot").decode())


@functools.cache
def _load_fonts() -> None:
    """The Fontconfig in pygraphviz's wheel complains of the system's settings, right into the notebook."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        _laid_out("graph { a }")
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def hue(report: Report, number: int) -> str:
    return markup.GREY if report.groups[number].declined else markup.colour(number)


class _Drawing:
    """`skipped` counts the operations that found no room."""

    def __init__(self, report: Report, heat: Heater | None, is_open: bool, limit: float) -> None:
        self.report, self.heat, self.is_open, self.limit = report, heat, is_open, limit
        self.numbers = {group.group: number for number, group in enumerate(report.groups)}
        self.lines: list[str] = []
        self.edges: dict[tuple[str, str], dict[Var, None]] = defaultdict(dict)
        self.boxes: dict[str, object] = {}  # What each node of an operation lies in.
        self.names = (f"n{number}" for number in itertools.count())
        self.skipped = 0

        origins: _Origins = {}
        for bundle in _few(summary.arguments(report), "arguments"):
            origins.update(dict.fromkeys(bundle.atoms, frozenset([self.terminal(bundle)])))
        self.partition(report.partition, origins)
        if self.skipped:
            last = next(reversed(self.boxes))
            rest = self.node(
                [_bold(f"{words.count(self.skipped, 'more operation')}")], "shape=none style=solid"
            )
            self.lines.append(f"{last} -> {rest} [style=dotted]")
            return
        for bundle in _few(summary.results(report), "results"):
            self.connect(bundle.atoms, origins, self.terminal(bundle))

    def node(self, rows: Iterable[str], style: str) -> str:
        name = next(self.names)
        cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
        label = f'<table border="0" cellpadding="0" cellspacing="1">{cells}</table>'
        self.lines.append(f"{name} [label=<{label}> {style}]")
        return name

    def terminal(self, bundle: summary.Bundle) -> str:
        return self.node(
            [_bold(bundle.name), _small(bundle.type)], 'shape=none style=solid margin="0.03,0.03"'
        )

    def connect(self, atoms: Iterable[Any], origins: _Origins, node: str) -> None:
        for var in jaxprs.variables(atoms):
            for origin in sorted(origins.get(var, frozenset()) - {node}):
                self.edges[origin, node][var] = None

    def has_room(self, eqns: Iterable[JaxprEqn]) -> bool:
        if len(self.boxes) >= self.limit:
            self.skipped += sum(1 for _ in operations(eqns))
        return len(self.boxes) < self.limit

    def partition(self, partition: Partition, origins: _Origins) -> None:
        def kind(step: Group | JaxprEqn) -> object:
            return step if isinstance(step, Group) or step in partition.bodies else None

        for key, same in itertools.groupby(partition.steps, kind):
            if isinstance(key, Group):
                self.group(key, origins)
                continue
            for run in _runs([step for step in same if not isinstance(step, Group)], by_line=self.is_open):
                refused = [eqn for eqn in run if eqn in partition.refused]
                node = self.run(run, refused, origins, None, markup.GREY)
                bodies = partition.bodies.get(run[0], ())
                inside = (self.report.groups[self.numbers[g]] for body in bodies for g in body.groups)
                if node and not all(group.declined for group in inside):
                    self.bodies(run[0], bodies, node)

    def bodies(self, eqn: JaxprEqn, bodies: Sequence[Partition], node: str) -> None:
        before = len(self.boxes)
        self.open_box(
            [_small(f"inside {eqn.primitive.name}")], f'style="rounded,dotted" color="{markup.GREY}"'
        )
        for body in bodies:
            self.partition(body, {})
        self.lines.append("}")
        entered = {target for _, target in self.edges}
        for inner in list(self.boxes)[before:]:
            if inner not in entered:
                self.lines.append(f"{node} -> {inner} [style=dotted]")

    def open_box(self, rows: Iterable[str], style: str) -> None:
        label = "".join(rows)
        self.lines += [
            f"subgraph cluster_{next(self.names)} {{",
            f"graph [label=<{label}> labeljust=l {style}]",
        ]

    def group(self, group: Group, origins: _Origins) -> None:
        number = self.numbers[group]
        report, colour = self.report.groups[number], hue(self.report, number)
        fate = words.count(len(report.kernels), "kernel") if report.backend == "native" else "XLA"
        title = f'<font color="{colour}">{_bold(group.name)}</font>'
        dashes = ",dashed" * (report.backend == "xla")
        style = f'style="rounded,filled{dashes}" color="{colour}" penwidth=1.3'
        if self.is_open and any(eqn.primitive.name not in _UNDRAWN for eqn in group.equations):
            self.open_box([title], f'{style} fillcolor="{colour}{"00" if self.heat else "14"}" margin=7')
            # A rematerialised copy belongs to this group alone.
            own = ChainMap({}, origins)
            for run in _runs(group.equations, by_line=True):
                self.run(run, [eqn for eqn in run if eqn.primitive.name not in _UNDRAWN], own, group, colour)
            self.lines.append("}")
            origins.update((var, own.get(var, frozenset())) for var in group.outputs)
        elif self.has_room(group.equations):
            named = [eqn for eqn in group.equations if eqn.primitive.name not in _UNDRAWN] or group.equations
            counts = f"{words.count(len(report.primitives), 'operation')}, {fate}"
            fill, time = self.filled(group.equations, f"{colour}14")
            node = self.node([title, *_names(named), _small(counts), *time], f"{style} {fill}")
            self.boxes[node] = group
            self.connect(group.inputs, origins, node)
            origins.update(dict.fromkeys(group.outputs, frozenset([node])))

    def run(
        self, run: Sequence[JaxprEqn], drawn: Sequence[JaxprEqn], origins: _Origins, box: object, colour: str
    ) -> str | None:
        """One node for the equations `drawn`. Values pass straight through the others of `run`."""
        node = None
        if drawn and self.has_room(run):
            lines = {source[:2]: source for eqn in drawn if (source := source_of(eqn))}
            where = ["XLA"] * (box is None) + [sources.spans(lines.values())] * bool(lines)
            rows = [*_names(drawn), *[_small(", ".join(where))] * bool(where)]
            dashes = ' style="rounded,filled,dashed"' * (box is None)
            fill, time = self.filled(run, f"{colour}22")
            node = self.node([*rows, *time], f'color="{colour}" {fill}{dashes}')
            self.boxes[node] = box
        own = set(drawn)
        for eqn in run:
            if node and eqn in own:
                self.connect(eqn.invars, origins, node)
                origin = frozenset([node])
            else:
                origin = frozenset().union(*(origins.get(var, ()) for var in jaxprs.variables(eqn.invars)))
            origins.update(dict.fromkeys(eqn.outvars, origin))
        return node

    def filled(self, eqns: Iterable[JaxprEqn], usual: str) -> tuple[str, list[str]]:
        """A node's fill, and a row for its time if it has one."""
        fill, time = self.heat(eqns) if self.heat else (usual, "")
        return f'fillcolor="{fill}"', [_bold(time)] * bool(time)

    def edge_lines(self, full: bool) -> Iterator[str]:
        """An edge between two boxes is a trip through memory, so it shows what is stored."""
        is_crowded = len(self.edges) > _MOST_EDGES and not full
        for origin, target in _shortest_hops(self.edges) if is_crowded else self.edges:
            values = self.edges[origin, target]
            between = origin in self.boxes and target in self.boxes
            if between and (self.boxes[origin] is None or self.boxes[origin] is not self.boxes[target]):
                stored = words.size(sum(map(jaxprs.size_in_bytes, values)))
                yield f"{origin} -> {target} [penwidth=1.6 label=<{_small(f' {stored} ')}>]"
            else:
                yield f"{origin} -> {target} [penwidth=0.8]"


def _runs(eqns: Sequence[JaxprEqn], by_line: bool) -> list[list[JaxprEqn]]:
    """Only neighbours in the program's order are joined, so the drawing has no cycle. A loop stands alone."""
    runs: list[list[JaxprEqn]] = []
    previous: object = None
    for eqn in eqns:
        key = eqn if jaxprs.bodies(eqn) else (source_of(eqn) or ())[:2] if by_line else ()
        if not runs or (key != previous and eqn.primitive.name not in _UNDRAWN):
            runs.append([])
            previous = key
        runs[-1].append(eqn)
    return runs


def _shortest_hops(edges: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """The transitive reduction. The edges into a node come before those out of it."""
    ancestors: dict[str, set[str]] = defaultdict(set)
    for target, same in itertools.groupby(edges, lambda edge: edge[1]):
        origins = [origin for origin, _ in same]
        implied = set[str]().union(*(ancestors[origin] for origin in origins))
        ancestors[target] = implied.union(origins)
        yield from ((origin, target) for origin in origins if origin not in implied)


def _few(bundles: list[summary.Bundle], name: str) -> list[summary.Bundle]:
    if len(bundles) <= _MOST_BUNDLES:
        return bundles
    return [summary.Bundle(name, [atom for bundle in bundles for atom in bundle.atoms])]


def _name(eqn: JaxprEqn) -> str:
    if not (bodies := jaxprs.bodies(eqn)):
        return str(eqn.primitive.name)
    inside = sum(1 for _, body in bodies for _ in operations(compat.opened(body)[0].eqns))
    trips = f", {words.count(eqn.params['length'], 'trip')}" if eqn.primitive.name == "scan" else ""
    return f"{eqn.primitive.name} of {words.count(inside, 'operation')}{trips}"


def _names(eqns: Sequence[JaxprEqn]) -> list[str]:
    """Rows of names. If there is no room for all, the least simple come first."""
    if len({eqn.primitive for eqn in eqns}) > _MOST_NAMES:
        eqns = sorted(eqns, key=lambda eqn: -catalogue.KINDS.index(catalogue.kind(eqn)))
    names = words.tally(map(_name, eqns), _MOST_NAMES)
    unbroken = ", ".join(re.sub(r" (?=\(|more|op|trip)", "\xa0", name) for name in names)
    rows = textwrap.wrap(unbroken, 24, break_long_words=False, break_on_hyphens=False)
    return [_text(row.replace("\xa0", " ")) for row in rows]


def _text(text: str) -> str:
    """Graphviz reads a backslash as an escape even in an HTML label, and it rejects an empty element."""
    return markup.join(text).replace("\\", "\\\\").replace("&#x27;", "&#39;") or " "


def _bold(text: str) -> str:
    return f"<b>{_text(text if len(text) <= 40 else f'{text[:28]}...{text[-9:]}')}</b>"


def _small(text: str) -> str:
    return f'<font point-size="8" color="{markup.GREY}">{_text(text)}</font>'
