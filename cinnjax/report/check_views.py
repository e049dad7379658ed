"""The result of `check` as text and as HTML."""

from __future__ import annotations

from cinnjax.report import listing, markup, sources, words
from cinnjax.report.check import Check, GroupCheck
from cinnjax.report.markup import tag

_HEADINGS = "group", "verdict", "largest error", "calls", "source"
_NUMBERS = "largest error", "calls"
_MOST_ROWS = 20
_TONES = {"not run": "faint", "identical": "good", "close": "good", "sensitive": "doubt", "differs": "bad"}


def text(check: Check) -> str:
    lines = [f"{check.name}: {_headline(check)}"]
    if first := check.first:
        lines += [f"  {_place(first)}", f"    {sources.code(first.source)}", words.wrapped(_error(first), 2)]
    if check.groups:
        lines += ["", words.table(_HEADINGS, map(_cells, _listed(check)), _NUMBERS)]
    return words.printable("\n".join([*lines, *map(words.wrapped, _notes(check))]))


def html(check: Check) -> str:
    tone = "faint" if not _ran(check) else "good" if check.ok else "bad"
    parts = [tag("div.title", tag("strong", check.name), ": ", tag(f"span.{tone}", _headline(check)))]
    if first := check.first:
        code = tag("div.place", tag("code", listing.highlighted(sources.code(first.source), "python")))
        parts.append(tag("div.note.fault", tag("div", _place(first)), code, tag("div", _error(first))))
    rows = []
    for group in _listed(check):
        name, verdict, error, calls, source = _cells(group)
        cells = tag("td", name), tag(f"td.{_TONES[group.verdict]}", tag("strong", verdict))
        rows.append(
            tag("tr", cells, tag("td.number", error), tag("td.number", calls), tag("td.faint", source))
        )
    table = markup.table(_HEADINGS, rows, _NUMBERS) if rows else None
    return markup.fragment(parts, table, [tag("p.faint", note) for note in _notes(check)])


def _ran(check: Check) -> int:
    return sum(group.calls > 0 for group in check.groups)


def _headline(check: Check) -> str:
    if check.first:
        others = sum(group.verdict == "differs" for group in check.groups) - 1
        return f"{check.first.name} differs from XLA" + f" (and {words.count(others, 'later group')})" * bool(
            others
        )
    if not (ran := _ran(check)):
        return "nothing was checked, as no group ran on cinnjax's kernels"
    return f"{words.count(ran, 'group')} {'agrees' if ran == 1 else 'agree'} with XLA"


def _place(group: GroupCheck) -> str:
    return f"It first shows in {group.primitive}, at {sources.where(group.source)}:"


def _error(group: GroupCheck) -> str:
    d = group.difference
    at = f" at [{', '.join(map(str, d.index))}]" if d.index else ""
    return (
        f"In the output {group.output}, {d.wrong:,} of {words.count(d.size, 'element')} "
        f"{'is' if d.wrong == 1 else 'are'} past the tolerance. "
        f"The worst is {d.got!s}{at}, where XLA has {d.expected!s}."
    )


def _listed(check: Check) -> list[GroupCheck]:
    first = check.first
    weights = [(group is first, group.difference.severity) for group in check.groups]
    return [check.groups[position] for position in words.foremost(weights, _MOST_ROWS)]


def _cells(group: GroupCheck) -> tuple[str, ...]:
    error = "-" if not group.calls else f"{group.error:.1e}" if group.error else "0"
    return group.name, group.verdict, error, f"{group.calls:,}", sources.spans(group.sources)


def _notes(check: Check) -> list[str]:
    notes = []
    if not check.groups:
        notes.append('cinnjax.explain tells why. With backend="native", even a small group is compiled.')
    if hidden := len(check.groups) - len(_listed(check)):
        notes.append(f"Not listed: {words.count(hidden, 'group')} with smaller errors. All are in .groups.")
    if any(group.verdict == "sensitive" for group in check.groups):
        notes.append(
            "Sensitive: past the tolerance, but rounding the inputs differently moves XLA's result as far."
        )
    return notes
