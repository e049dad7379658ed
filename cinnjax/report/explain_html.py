"""A report as static HTML. It has no script, and follows the colours of the page around it."""

from __future__ import annotations

import base64
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from cinnjax.frontend.group import Source
from cinnjax.report import graph, listing, markup, sources, summary, words
from cinnjax.report.markup import Content, Html, tag
from cinnjax.report.model import GroupReport, Report
from cinnjax.report.words import count

# Inline, as Jupyter aligns tables to the right, and drops our style sheet if a notebook is not trusted.
_PLAIN = "text-align: left; background-color: transparent"


@dataclass(slots=True)
class _Room:
    """How much a view shows, which keeps a large program's report quick to make and small to store."""

    rows: int | None = 12  # of groups, of each group's kernels, and of reasons
    source_lines: int | None = 200
    listing_lines: int | None = 250  # in each listing
    total_lines: float = 3000  # in all listings; it counts down
    assembled_operations: float = 1500  # LLVM is run only on groups up to this size


@dataclass(slots=True)
class _Line:
    """What became of the operations of a source line."""

    groups: list[int] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Marks:
    """What stands beside a source line, and the colours behind it and on its edge."""

    content: Content = None
    fill: str | None = None
    edge: str | None = None


def render(report: Report, full: bool) -> Html:
    room = _Room(None, None, None, math.inf, math.inf) if full else _Room()
    return markup.fragment(
        tag("div.title", tag("strong", report.name), tag("code", summary.signature(report))),
        tag("div.faint", f"on {summary.place(report)}"),
        [tag("p.note", note) for note in report.notes],
        _headline(report),
        tag(
            "div.panels",
            picture(report, full),
            tag("div.beside", _source(report, room), _refusals(report, room)),
        ),
        _groups(report, room),
    )


def _headline(report: Report) -> Html:
    def figure(value: str, label: str, detail: str) -> Html:
        return tag("div.figure", tag("strong", value), f" {label} ", tag("small.faint", detail))

    def counted(number: int, noun: str, detail: str) -> Html:
        return figure(f"{number:,}", noun + "s" * (number != 1), detail)

    left = report.operations - report.fused_operations
    theirs = sum(group.backend == "xla" for group in report.groups)
    scratch = max((group.scratch_bytes for group in report.groups), default=0)
    return tag(
        "div.figures",
        counted(report.operations, "operation", f"{report.fused_operations:,} fused, {left:,} left to XLA"),
        counted(len(report.groups), "group", f"{len(report.groups) - theirs:,} ours, {theirs:,} run by XLA"),
        counted(len(report.kernels), "kernel", f"{words.size(scratch) if scratch else 'no'} scratch memory"),
        figure(
            words.size(report.bytes_moved), "moved", f"estimated; {words.size(report.least_bytes)} in and out"
        ),
    )


def picture(report: Report, full: bool, heat: graph.Heater | None = None) -> Html:
    if not graph.can_draw():
        return tag("p.faint.wide", "Install cinnjax's notebook extra to see a picture of the graph here.")
    svg = graph.svg(report, full, heat)
    # Jupyter strips <svg> and <style> from a notebook that is not trusted. Only then does the image show.
    image = tag(
        "img", src=f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}", alt="graph"
    )
    drawn = tag("div.drawing", Html(svg), style="display: none")
    return tag("div.graph", tag("h4", "Graph"), drawn, image)


def _badge(report: Report, number: int) -> Html:
    style = f"background-color: {graph.hue(report, number)}; color: #fff"
    return tag("span.badge", str(number), style=style, title=report.groups[number].name)


def _source(report: Report, room: _Room) -> Content:
    files: dict[str, dict[int, _Line]] = defaultdict(lambda: defaultdict(_Line))
    for number, group in enumerate(report.groups):
        for file, line in dict.fromkeys(source[:2] for source in group.sources):
            files[file][line].groups.append(number)
    for refusal in report.refusals:
        if refusal.source and refusal.group is None:
            files[refusal.source.file][refusal.source.line].refused.append(refusal.primitive)

    rows = (row for file, lines in files.items() for row in _source_rows(report, file, lines))
    shown = list(itertools.islice(rows, room.source_lines))
    if not shown:
        return None
    more = _more("The source goes on") if next(rows, None) else None
    return tag("h4", "Source"), tag("div.frame.source", tag("table.code", shown)), more


def _source_rows(report: Report, file: str, lines: dict[int, _Line]) -> Iterator[Html]:
    def marks(number: int) -> Marks:
        line = lines.get(number, _Line())
        line.groups.sort(key=lambda n: report.groups[n].declined)
        hues = [graph.hue(report, n) for n in line.groups] + [markup.GREY] * bool(line.refused)
        badges: list[Content] = [_badge(report, n) for n in line.groups[:3]]
        badges += [f"+{len(line.groups) - 3} "] * (len(line.groups) > 3)
        if line.refused:
            badges.append(tag("span.badge.xla", "XLA", title=", ".join(words.tally(line.refused, 8))))
        return Marks(badges, markup.tint(hues[0]), hues[0]) if hues else Marks()

    return source_rows(file, lines, marks)


def source_rows(file: str, numbers: Collection[int], marks_of: Callable[[int], Marks]) -> Iterator[Html]:
    for position, excerpt in enumerate(sources.excerpts(file, numbers)):
        label = "\N{MIDLINE HORIZONTAL ELLIPSIS}" if position else sources.file_name(file)
        yield tag("tr", tag("td.gap" if position else "td.file", label, colspan=3, style="text-align: left"))
        for number, code in enumerate(listing.highlighted(excerpt.text, "python"), excerpt.start):
            marks = marks_of(number)
            cells = (
                tag("td.line", str(number), style=marks.edge and f"border-left: 3px solid {marks.edge}"),
                tag("td.marks", marks.content),
                tag("td", tag("pre", code, style=_PLAIN), style=_PLAIN),
            )
            yield tag("tr", cells, style=marks.fill and f"background-color: {marks.fill}")


def _refusals(report: Report, room: _Room) -> Content:
    if not (reasons := summary.reasons(report)):
        return None

    def place(source: Source) -> Html:
        code = listing.highlighted(sources.code(source), "python")
        return tag("div.place", tag("code", tag("span.faint", sources.where(source)), " ", code))

    rows = []
    for reason in reasons[: room.rows]:
        others = (
            tag("div.faint", f"and {count(n, 'more line')}") if (n := len(reason.sources) - 2) > 0 else None
        )
        why = tag("strong", reason.operations), " ", tag("span.why", f"{summary.sentence(reason.text)}.")
        places = map(place, reason.sources[:2])
        rows.append(tag("div.reason", why, places, others, tag("div.faint", reason.advice)))
    return tag("h4", "Left to XLA"), tag("div.frame", rows), _rest(len(reasons), room, "more reason")


def _groups(report: Report, room: _Room) -> Content:
    if not report.groups:
        return None
    shown = [_group(report, number, room) for number in summary.foremost_groups(report, room.rows)]
    return tag("h4", "Groups"), tag("div.frame", shown), _rest(len(report.groups), room, "more group")


def _group(report: Report, number: int, room: _Room) -> Html:
    group = report.groups[number]
    fate = count(len(group.kernels), "kernel") if group.backend == "native" else "run by XLA"
    facts = f"{group.kind}, {count(len(group.primitives), 'operation')} \N{RIGHTWARDS ARROW} {fate}"
    heading = _badge(report, number), " ", tag("strong", group.name), " ", facts, " "
    body: list[Content] = [
        tag("p.faint", ", ".join(words.tally(group.primitives, 24))),
        tag("p", f"{summary.fate(group)}."),
        [_stage(stage, f"groups[{number}]", group, room) for stage in summary.group_stages(group)],
    ]
    for position in summary.foremost_kernels(group, room.rows):
        kernel, owner = group.kernels[position], f"groups[{number}].kernels[{position}]"
        about = f" {kernel.schedule}; ", tag("span.faint.why", summary.costs(kernel))
        stages = [_stage(stage, owner, group, room) for stage in summary.kernel_stages(kernel)]
        body.append(tag("div.kernel", tag("p", tag("strong", kernel.name), about), stages))
    body.append(_rest(len(group.kernels), room, "more kernel"))
    where = tag("span.faint.aside", sources.spans(group.sources))
    return tag("details.group", tag("summary", heading, where), tag("div.body", body))


def _stage(stage: summary.Stage, owner: str, group: GroupReport, room: _Room) -> Html:
    path = tag("code", f"report.{owner}.{stage.path}")
    if room.total_lines <= 0 or (
        stage.path == "assembly" and len(group.primitives) > room.assembled_operations
    ):
        return tag("p.absent", stage.title, " ", tag("span.faint", "is in ", path))
    code = stage.listing()
    total = code.rstrip().count("\n") + 1
    shown = min(total, room.listing_lines or total)
    room.total_lines -= shown
    rest = tag("p.faint", f"The first {shown} lines. All are in ", path) if shown < total else None
    heading = tag("summary", stage.title, " ", tag("span.faint", count(total, "line")))
    return tag("details.stage", heading, listing.block(code, shown), rest)


def _rest(total: int, room: _Room, noun: str) -> Html | None:
    return _more(f"And {count(total - room.rows, noun)}") if room.rows and total > room.rows else None


def _more(text: str) -> Html:
    return tag("p.faint", f"{text}. To see all: ", tag("code", 'report.save("report.html", full=True)'))
