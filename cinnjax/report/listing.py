"""Code as a string that a notebook shows highlighted."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

from cinnjax.report.markup import Html, fragment, join, tag

Language = Literal["python", "jaxpr", "stablehlo", "llvm", "gas", "ptx"]

# The first kind of Pygments token that fits gives the class.
_CLASSES = {
    "Comment": "c",
    "Keyword.Type": "t",
    "Keyword": "k",
    "Operator.Word": "k",
    "Literal.String": "s",
    "Literal.Number": "n",
    "Name.Function": "f",
    "Name.Builtin": "f",
    "Name.Decorator": "f",
    "Name.Label": "s",
}


class Listing(str):
    """A `str` of code."""

    language: Language

    def __new__(cls, text: str, language: Language = "python") -> Listing:
        listing = super().__new__(cls, text)
        listing.language = language
        return listing

    def _repr_html_(self) -> str:
        return fragment(block(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self)


def block(listing: Listing, limit: int | None = None) -> Html:
    """The first `limit` lines."""
    shown = "\n".join(listing.rstrip().split("\n")[:limit])
    return tag("pre.listing", Html("\n".join(highlighted(shown, listing.language))))


def highlighted(text: str, language: Language) -> list[Html]:
    """One piece of markup for each line."""
    lines: list[list[str]] = [[]]
    for style, tokens in itertools.groupby(_lexer(language).get_tokens(text), lambda token: _class(token[0])):
        for number, part in enumerate("".join(value for _, value in tokens).split("\n")):
            if number:
                lines.append([])
            lines[-1].append(tag(f"span.{style}", part) if style and part.strip() else part)
    return [join(line) for line in lines]


@functools.cache
def _class(token: object) -> str | None:
    return next((style for kind, style in _CLASSES.items() if str(token).startswith(f"Token.{kind}")), None)


@functools.cache
def _lexer(language: Language) -> Any:
    from pygments.lexer import RegexLexer
    from pygments.lexers import get_lexer_by_name
    from pygments.token import Keyword, Name, Number, String, Text

    if language not in ("jaxpr", "stablehlo"):
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)

    def rules() -> Iterator[tuple[str, Any]]:
        yield r'"[^"\n]*"', String
        yield r"tensor<[^>\n]*>|(?<=:)[\w<>]+\[[\d,]*]", Keyword.Type
        yield r"\b(?:lambda|let|in|module|func\.func|return)\b", Keyword
        yield (r"(?<= = )[a-z][\w-]*" if language == "jaxpr" else r"\b[a-z]+\.\w+"), Name.Function
        yield r"-?\d[\w.+-]*", Number
        yield r"[%@]?\w+|\s+|.", Text

    return type("Lexer", (RegexLexer,), {"tokens": {"root": list(rules())}})(stripnl=False, ensurenl=False)
