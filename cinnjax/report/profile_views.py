"""The result of `profile` as text, and as HTML in which the source and the graph are coloured by time."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import jaxprs
from cinnjax.report import explain_html, graph, markup, sources, summary, words
from cinnjax.report.markup import Content, Html, tag
from cinnjax.report.profile import Line, Part, Profile
from cinnjax.report.words import duration

_HEADINGS = "part", "time", "share", "runs", "reaches", "operations", "lines"
_NUMBERS = _HEADINGS[1:4]
_ROWS, _SOURCE_LINES = 10, 200
_HOT = "#e5484d"
# A short view leaves out the lines of a library that take less than this share.
_LEAST_SHARE = 0.02
_ESTIMATE = "Each part is measured. Its time is shared among its lines by their estimated cost."


def text(profile: Profile, full: bool) -> str:
    limit, total = None if full else _ROWS, _total(profile)
    rows = [_cells(part, total, 21) for part in profile.parts[:limit]]
    blocks = [f"{profile.name}: {_headline(profile)}", words.table(_HEADINGS, rows, _NUMBERS)]
    blocks += _rest(profile, limit)
    for title, lines in ("your line", profile.lines), ("library's line", profile.library_lines):
        cells = [
            (sources.where(line.source), *_time(line.seconds, total), sources.code(line.source)[:60])
            for line in lines[:limit]
        ]
        blocks += ["\n" + words.table((title, *_NUMBERS[:2], "code"), cells, _NUMBERS)] * bool(cells)
    return words.printable("\n".join([*blocks, "", words.wrapped(_note(profile))]))


def html(profile: Profile, full: bool) -> Html:
    limit, total = None if full else _ROWS, _total(profile)
    seconds = profile.seconds_by_equation()

    def heat(eqns: Iterable[JaxprEqn]) -> graph.Heat:
        spent = sum(seconds.get(eqn, 0) for eqn in jaxprs.walk(eqns))
        return graph.Heat(_fill(spent / total), ", ".join(_time(spent, total)) if spent else "")

    rows = []
    for part in profile.parts[:limit]:
        name, time, share, runs, *rest = _cells(part, total, 40)
        bar = f"background: linear-gradient(to left, {_HOT}55 {part.seconds / total:.0%}, transparent 0)"
        numbers = tag("td.number", time), tag("td.number", share, style=bar), tag("td.number", runs)
        rows.append(tag("tr", tag("td", tag("strong", name)), numbers, [tag("td", cell) for cell in rest]))
    library = [line for line in profile.library_lines if full or line.seconds >= _LEAST_SHARE * total]
    panels = _source("Source", profile.lines, total, full), _source("Inside libraries", library, total, full)
    return markup.fragment(
        tag("div.title", tag("strong", profile.name), ": ", _headline(profile)),
        tag("div.faint", f"on {summary.place(profile.report)}"),
        markup.table(_HEADINGS, rows, _NUMBERS),
        [tag("p.faint", rest) for rest in _rest(profile, limit)],
        tag("div.panels", explain_html.picture(profile.report, full, heat), tag("div.beside", panels)),
        tag("p.faint", _note(profile)),
    )


def _total(profile: Profile) -> float:
    return sum(part.seconds for part in profile.parts) or 1


def _time(seconds: float, total: float) -> tuple[str, str]:
    return duration(seconds), f"{seconds / total:.0%}"


def _fill(share: float) -> str:
    return f"{_HOT}{round(150 * share**0.7):02x}"


def _headline(profile: Profile) -> str:
    ours = sum(part.seconds for part in profile.parts if part.runner == "cinnjax") / _total(profile)
    split = f", {ours:.0%} in cinnjax's kernels and {1 - ours:.0%} in XLA's" * bool(profile.parts)
    return f"{duration(profile.seconds)} a call{split}"


def _cells(part: Part, total: float, width: int) -> tuple[str, ...]:
    """Each list shows its costliest items, in about `width` characters."""
    name = part.name if part.runner == "cinnjax" else f"XLA {part.name}"
    name = name if len(name) <= width else f"{name[: width - 12]}..{name[-10:]}"
    lists = (_first(items, width) for items in (part.primitives, map(sources.where, part.sources)))
    return name, *_time(part.seconds, total), f"{part.runs:,.0f}", _reach(part), *lists


def _first(items: Iterable[str], width: int) -> str:
    distinct = list(dict.fromkeys(items))
    ends = itertools.accumulate(len(item) + 2 for item in distinct)
    shown = max(1, sum(end <= width - 2 for end in ends))
    return ", ".join(distinct[:shown]) + f" +{len(distinct) - shown}" * (len(distinct) > shown)


def _reach(part: Part) -> str:
    """Whichever limit is the nearer."""
    if part.peak_share is None or part.bandwidth_share is None:
        return ""
    if part.peak_share > part.bandwidth_share:
        return f"{part.peak_share:.0%} of peak"
    return f"{part.bandwidth_share:.0%} of bandwidth"


def _rest(profile: Profile, limit: int | None) -> list[str]:
    rest = profile.parts[limit:] if limit else ()
    seconds = sum(part.seconds for part in rest)
    return [f"And {words.count(len(rest), 'more part')}, which take {duration(seconds)}."] * bool(rest)


def _note(profile: Profile) -> str:
    peak = f"{profile.peak.flops / 1e9:.0f} GFLOP/s, and the bandwidth {words.size(profile.peak.bandwidth)}/s"
    return f"{_ESTIMATE} The peak is {peak}; arrays in a cache can exceed that."


def _source(title: str, lines: Sequence[Line], total: float, full: bool) -> Content:
    """The file with the slowest line comes first."""
    files: dict[str, dict[int, float]] = defaultdict(dict)
    for line in lines:
        files[line.source.file][line.source.line] = line.seconds
    rows = (row for file, seconds in files.items() for row in _source_rows(file, seconds, total))
    shown = list(itertools.islice(rows, None if full else _SOURCE_LINES))
    return (tag("h4", title), tag("div.frame.source", tag("table.code", shown))) if shown else None


def _source_rows(file: str, seconds: dict[int, float], total: float) -> Iterator[Html]:
    def marks(number: int) -> explain_html.Marks:
        if number not in seconds:
            return explain_html.Marks()
        return explain_html.Marks(", ".join(_time(seconds[number], total)), _fill(seconds[number] / total))

    return explain_html.source_rows(file, seconds, marks)
