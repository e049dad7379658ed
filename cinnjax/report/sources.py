"""The user's code: where a line is, and what stands around it."""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import sys
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from cinnjax.frontend.group import Source
from cinnjax.report import words

# A longer run of lines that made no operation is left out of an excerpt.
_LONGEST_GAP = 4


@dataclass(frozen=True, slots=True)
class Excerpt:
    """Consecutive lines of a file, from line `start`."""

    file: str
    start: int
    text: str


def file_name(file: str) -> str:
    """The last part of a path, or the number of a notebook's cell."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if shell and (cell := shell.compile.format_code_name(file)):
        return str(cell[1])
    return os.path.basename(file)


def where(source: Source | None) -> str:
    return "no source line" if source is None else f"{file_name(source.file)}:{source.line}"


def spans(sources: Iterable[Source]) -> str:
    """Such as `model.py:3-9, train.py:12`."""
    found = []
    for file, same in itertools.groupby(sorted(sources), lambda source: source.file):
        first, *rest = sorted({source.line for source in same})
        found.append(f"{file_name(file)}:{first}" + (f"-{rest[-1]}" if rest else ""))
    return ", ".join(words.some(found, 3))


def code(source: Source | None) -> str:
    return "" if source is None else linecache.getline(source.file, source.line).strip()


def excerpts(file: str, numbers: Collection[int]) -> list[Excerpt]:
    """The lines `numbers`, with the rest of their statements and the headers of their functions."""
    lines = linecache.getlines(file)
    shown = {n for n in {*numbers, *_context(lines, numbers)} if 0 < n <= len(lines)}
    runs: list[list[int]] = []
    for number in sorted(shown):
        if runs and number - runs[-1][1] - 1 <= _LONGEST_GAP:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = ["".join(lines[first - 1 : last]).removesuffix("\n") for first, last in runs]
    return [Excerpt(file, first, text) for (first, _), text in zip(runs, texts, strict=True)]


def _context(lines: list[str], numbers: Collection[int]) -> set[int]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError, RecursionError):
        return set()  # The file has been edited since it ran, or is a cell with magics.
    found: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt):
            extent = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            if any(number in numbers for number in extent):
                found.update([node.lineno] if hasattr(node, "body") else extent)
    return found
