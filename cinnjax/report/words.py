"""Numbers, types and lists as people write them, and tables for a terminal."""

from __future__ import annotations

import io
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

WIDTH = 100


def printable(text: str) -> str:
    """`text` with control characters spelt out: they would drive a terminal, and XML forbids them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(amount: float) -> str:
    return _scaled(amount, ("B", "kB", "MB", "GB", "TB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def _scaled(amount: float, units: Sequence[str]) -> str:
    step = 0
    while amount >= 999.5 and step + 1 < len(units):
        amount, step = amount / 1000, step + 1
    return f"{amount:.3g} {units[step]}" if amount < 999.5 else f"{amount:,.0f} {units[step]}"


def type_of(atom: Any) -> str:
    return str(atom.aval.str_short(short_dtypes=True)).removeprefix("~")


def some(items: Iterable[str], limit: int) -> list[str]:
    """At most `limit` items, the last of which stands for the rest."""
    listed = list(items)
    return listed if len(listed) <= limit else [*listed[: limit - 1], f"{len(listed) - limit + 1:,} more"]


def foremost(weights: Sequence[Any], limit: int | None) -> list[int]:
    """The positions of the `limit` largest weights, in their order."""
    return sorted(sorted(range(len(weights)), key=weights.__getitem__, reverse=True)[:limit])


def tally(names: Iterable[str], limit: int) -> list[str]:
    """Each name once, in order, with how often it comes."""
    return some((name if n == 1 else f"{name} ({n:,})" for name, n in Counter(names).items()), limit)


def wrapped(text: str, indent: int = 0) -> str:
    margin = " " * indent
    return textwrap.fill(text, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Iterable[str] = ()) -> str:
    """`numbers` are the headings of the columns that are aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(heading), justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=WIDTH, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
