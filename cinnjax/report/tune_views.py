"""The result of `tune` as text and as HTML."""

from __future__ import annotations

from collections import Counter

from cinnjax.report import markup, words
from cinnjax.report.markup import tag
from cinnjax.report.tune import Tuning

_HEADINGS = "version", "per call", "speed-up", "outcome"
_TONES = {"faster": "good", "differs": "bad", "failed": "bad"}


def text(tuning: Tuning) -> str:
    table = words.table(_HEADINGS, [cells for cells, _ in _rows(tuning)], _HEADINGS[1:3])
    return words.printable(f"{tuning.name}: {_headline(tuning)}\n{table}\n{words.wrapped(_note(tuning))}")


def html(tuning: Tuning) -> str:
    rows = [
        tag("tr", tag("td", name), [tag("td.number", cell) for cell in numbers], tag(f"td.{tone}", outcome))
        for (name, *numbers, outcome), tone in _rows(tuning)
    ]
    return markup.fragment(
        tag("div.title", tag("strong", tuning.name), ": ", _headline(tuning)),
        markup.table(_HEADINGS, rows, _HEADINGS[1:3]),
        tag("p.faint", _note(tuning)),
    )


def _headline(tuning: Tuning) -> str:
    if not tuning.attempts:
        return "nothing was timed"
    if not tuning.winners:
        return "nothing beat jax.jit, so that is what runs"
    return f"{tuning.speedup:.2f}x as fast as jax.jit, and {tuning.gain:.2f}x as fast as fuse"


def _rows(tuning: Tuning) -> list[tuple[tuple[str, ...], str]]:
    """`fuse`, and whatever won or went wrong."""
    if tuning.jit_seconds is None:
        return []
    baseline: tuple[str, ...] = "jax.jit", words.duration(tuning.jit_seconds), "1.00x", "the baseline"
    rows = [(baseline, "faint")]
    for attempt in tuning.attempts:
        if attempt.name == "fuse" or attempt.outcome in _TONES:
            speedup = attempt.speedup
            timed = (words.duration(tuning.jit_seconds / speedup), f"{speedup:.2f}x") if speedup else ("", "")
            outcome = f"{attempt.outcome}: {attempt.detail}" if attempt.detail else attempt.outcome
            rows.append(((attempt.name, *timed, outcome), _TONES.get(attempt.outcome, "faint")))
    return rows


def _note(tuning: Tuning) -> str:
    outcomes = Counter(attempt.outcome for attempt in tuning.attempts)
    tally = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common())
    sentences = [f"{words.count(len(tuning.attempts), 'version')} tried: {tally}."] * bool(tally)
    sentences += ["This is the stored result of an earlier search."] * tuning.is_recalled
    sentences += ["More seconds would try more."] * (bool(tally) and not tuning.is_complete)
    return " ".join(sentences)
