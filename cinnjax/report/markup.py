"""HTML in which text stays text: `tag` escapes every string that it did not make itself."""

from __future__ import annotations

import functools
import html
import importlib.resources
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from cinnjax.report.words import printable

_COLOURS = ("#2f7de1", "#e8710a", "#1a9c6b", "#b455d6", "#d6456f", "#0f9fb5", "#a58a00", "#7367f0")
GREY = "#858c96"


class Html(str):
    """Markup that is known to be safe."""


Content: TypeAlias = "str | Iterable[Content] | None"


def join(*contents: Content) -> Html:
    parts: list[str] = []
    for content in contents:
        if isinstance(content, Html):
            parts.append(content)
        elif isinstance(content, str):
            parts.append(html.escape(printable(content)))
        elif content is not None:
            parts.append(join(*content))
    return Html("".join(parts))


def tag(selector: str, *contents: Content, **attributes: object) -> Html:
    """`tag("td.number", "7")` is `<td class="cj-number">7</td>`. The prefix keeps out a notebook's styles."""
    name, *classes = selector.split(".")
    attributes["class"] = " ".join(f"cj-{c}" for c in classes) or None
    written = "".join(
        f' {key}="{join(str(value))}"' for key, value in attributes.items() if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name == "img" else f"{join(*contents)}</{name}>"))


def table(headings: Iterable[str], rows: Iterable[Content], numbers: Iterable[str] = ()) -> Html:
    """`numbers` are the headings of the columns that are aligned to the right."""
    head = tag("tr", [tag("th.number" if h in numbers else "th", h) for h in headings])
    return tag("div.scrolls", tag("table.rows", tag("thead", head), tag("tbody", rows)))


def colour(number: int) -> str:
    """These hues are legible on white and on black, so no view needs to know the theme."""
    return _COLOURS[number % len(_COLOURS)]


def tint(hue: str) -> str:
    return f"rgba({', '.join(str(byte) for byte in bytes.fromhex(hue[1:]))}, 0.13)"


def fragment(*contents: Content) -> Html:
    """The output of a notebook's cell. The last two classes stop MathJax from reading a `$` as its own."""
    body = join(tag("style", Html(_style())), *contents)
    return Html(f'<div class="cinnjax tex2jax_ignore mathjax_ignore">{body}</div>')


def page(title: str, body: Html) -> Html:
    """A file of its own, in the theme of the reader's system."""
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="color-scheme" content="light dark">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", title),
    )
    style = "max-width: 1040px; margin: 20px auto; padding: 0 20px"
    return Html("<!doctype html>" + tag("html", head, tag("body", body, style=style), lang="en"))


def save(path: Path, views: Mapping[str, Callable[[bool], str]], full: bool) -> None:
    """Writes the one of the `views` that the suffix names."""
    if (view := views.get(path.suffix.lower())) is None:
        raise ValueError(f"the name of the file must end in {', '.join(views)}, and {str(path)!r} does not")
    path.write_text(view(full), encoding="utf-8")


@functools.cache
def _style() -> str:
    return " ".join(importlib.resources.files(__package__).joinpath("style.css").read_text().split())
