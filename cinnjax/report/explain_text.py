"""A report as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from cinnjax.report import sources, summary, words
from cinnjax.report.model import GroupReport, Report
from cinnjax.report.words import count, wrapped

# Of groups, of each group's kernels, and of reasons.
_MOST_LISTED = 12


def render(report: Report, full: bool) -> str:
    return words.printable("\n".join(_lines(report, None if full else _MOST_LISTED)))


def _lines(report: Report, limit: int | None) -> Iterator[str]:
    yield wrapped(report.name + summary.signature(report))
    yield f"on {summary.place(report)}"
    yield (
        f"{report.fused_operations:,} of {count(report.operations, 'operation')} fused: "
        f"{count(len(report.groups), 'group')}, {count(len(report.kernels), 'kernel')}, "
        f"about {words.size(report.bytes_moved)} moved"
    )
    yield from report.notes
    for number in summary.foremost_groups(report, limit):
        yield ""
        yield from _group(report.groups[number], limit)
    yield from _rest(len(report.groups), limit, "more group", 0)

    if reasons := summary.reasons(report):
        yield "\nLeft to XLA"
    for reason in reasons[:limit]:
        places = ", ".join(words.some(map(sources.where, reason.sources), 4))
        yield wrapped(reason.operations + (f" at {places}" if places else ""), 2)
        yield wrapped(f"{summary.sentence(reason.text)}.", 4)
        yield wrapped(reason.advice, 4)
    yield from _rest(len(reasons), limit, "more reason", 2)
    if limit is None:
        yield from _listings(report)


def _group(group: GroupReport, limit: int | None) -> Iterator[str]:
    where = f" from {spans}" if (spans := sources.spans(group.sources)) else ""
    yield wrapped(f"{group.name}: {group.kind}, {count(len(group.primitives), 'operation')}{where}")
    yield wrapped(", ".join(words.tally(group.primitives, limit or len(group.primitives))), 2)
    yield wrapped(summary.fate(group), 2)
    for kernel in (group.kernels[position] for position in summary.foremost_kernels(group, limit)):
        yield wrapped(f"{kernel.name}: {kernel.schedule}; {summary.costs(kernel)}", 2)
    yield from _rest(len(group.kernels), limit, "more kernel", 2)


def _listings(report: Report) -> Iterator[str]:
    for group in report.groups:
        stages = [(group.name, stage) for stage in summary.group_stages(group)]
        for kernel in group.kernels:
            stages += [(f"{group.name} {kernel.name}", s) for s in summary.kernel_stages(kernel)]
        for owner, stage in stages:
            yield f"\n==== {owner}: {stage.title}\n{stage.listing().rstrip()}"


def _rest(total: int, limit: int | None, noun: str, indent: int) -> Iterator[str]:
    if limit is not None and total > limit:
        yield f"{' ' * indent}... and {count(total - limit, noun)}; to_text(full=True) has all"
