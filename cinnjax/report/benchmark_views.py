"""The result of `benchmark` as text, and as HTML with a chart. A loss is shown just as a win is."""

from __future__ import annotations

import math

from cinnjax.report import markup, words
from cinnjax.report.benchmark import Benchmark, Timing
from cinnjax.report.markup import Html, tag
from cinnjax.report.words import duration

_HEADINGS = "", "per call", "middle half of rounds", "first call", "temporary memory"
_TONES = {"faster": "good", "slower": "bad", "tie": "faint"}
_HUES = {"faster": "#1a9c6b", "slower": "#e5484d", "tie": markup.colour(0)}
_BAR_CHARACTERS = 24
_ROW_PIXELS = 30


def text(benchmark: Benchmark) -> str:
    longest = max(benchmark.jit.median, benchmark.fused.median)
    rows = [
        (name, *_cells(side), "#" * math.ceil(_BAR_CHARACTERS * side.median / longest))
        for name, side in _sides(benchmark)
    ]
    table = words.table((*_HEADINGS, ""), rows, _HEADINGS[1:])
    return words.printable(
        f"{benchmark.name}: {_headline(benchmark)}\n{table}\n{words.wrapped(_note(benchmark))}"
    )


def html(benchmark: Benchmark) -> str:
    verdict = tag(f"span.{_TONES[benchmark.verdict]}", _headline(benchmark))
    rows = [
        tag("tr", tag("td", tag("strong", name)), [tag("td.number", cell) for cell in _cells(side)])
        for name, side in _sides(benchmark)
    ]
    return markup.fragment(
        tag("div.title", tag("strong", benchmark.name), ": ", verdict),
        _chart(benchmark),
        markup.table(_HEADINGS, rows, _HEADINGS[1:]),
        tag("p.faint", _note(benchmark)),
    )


def _sides(benchmark: Benchmark) -> list[tuple[str, Timing]]:
    return [("jax.jit", benchmark.jit), ("cinnjax", benchmark.fused)]


def _headline(benchmark: Benchmark) -> str:
    if benchmark.verdict == "tie":
        return f"no clear difference from jax.jit ({benchmark.speedup:.2f}x its speed)"
    ratio = max(benchmark.speedup, 1 / benchmark.speedup)
    return f"{ratio:.{2 if ratio < 10 else 1}f}x {benchmark.verdict} than jax.jit"


def _cells(side: Timing) -> tuple[str, ...]:
    spread = " to ".join(map(duration, side.spread))
    return duration(side.median), spread, duration(side.first_call), words.size(side.temporary_bytes)


def _note(benchmark: Benchmark) -> str:
    rounds = f"Medians of {len(benchmark.jit.rounds)} rounds, taken in turns."
    if not benchmark.groups:
        return f"{rounds} No group ran on cinnjax's kernels; cinnjax.explain tells why."
    return f"{rounds} A first call is quicker if its kernels are already cached."


def _chart(benchmark: Benchmark) -> Html:
    """A bar from zero to the median, and a dot for each round. A far outlier is drawn at the edge."""
    sides = _sides(benchmark)
    top = min(max(max(side.rounds) for _, side in sides), 1.3 * max(side.spread[1] for _, side in sides))
    unit = 10 ** math.floor(math.log10(top / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= top)
    ticks = math.ceil(top / step)
    bottom = _ROW_PIXELS * len(sides) + 4

    def x(seconds: float) -> str:
        return f"{100 * min(seconds / (ticks * step), 1):.2f}%"

    shapes = []
    for tick in range(ticks + 1):
        at = x(tick * step)
        shapes.append(tag("line", x1=at, x2=at, y1=0, y2=bottom, stroke="currentColor", opacity=0.14))
        label = duration(tick * step) if tick else "0"
        shapes.append(tag("text", label, x=at, y=bottom + 14, style="text-anchor: middle; opacity: 0.64"))
    for row, ((name, side), hue) in enumerate(
        zip(sides, (markup.GREY, _HUES[benchmark.verdict]), strict=True)
    ):
        y = 6 + row * _ROW_PIXELS
        shapes.append(tag("text", name, x=-10, y=y + 15, style="text-anchor: end"))
        shapes.append(tag("rect", y=y, width=x(side.median), height=22, rx=2, fill=hue, opacity=0.4))
        for number, seconds in enumerate(side.rounds[:: math.ceil(len(side.rounds) / 60)]):
            shapes.append(tag("circle", cx=x(seconds), cy=y + 4 + number * 5 % 14, r=2, fill=hue))
    # Where Jupyter strips <svg> and <style>, the labels must not be left over as text.
    chart = tag("svg.chart", shapes, height=bottom + 20, role="img")
    return tag("div.plot", chart, style="display: none", title="Time for a call. Each dot is a round.")
