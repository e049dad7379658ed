"""What a user can ask of `fuse`, and how the request travels to the point where JAX lowers the function."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args
from urllib.parse import quote, unquote

Backend = Literal["auto", "native", "xla"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

_MARK = re.compile(rf"cinnjax\[({'|'.join(BACKENDS)})(?: allow=([^] ]*))?(?: deny=([^] ]*))?]")


@dataclass(frozen=True, slots=True)
class Options:
    """`allow` is None where every primitive is allowed. `deny` wins over it."""

    backend: Backend = "auto"
    allow: frozenset[str] | None = None
    deny: frozenset[str] = frozenset()


def checked(backend: object, allow: object, deny: object, primitives: Collection[str]) -> Options:
    """Options from a user's values. `primitives` are the names that `allow` and `deny` may hold."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'native' or 'xla', not {backend!r}")
    return Options(
        backend,
        None if allow is None else _names("allow", allow, primitives),
        frozenset() if deny is None else _names("deny", deny, primitives),
    )


def _names(option: str, value: object, primitives: Collection[str]) -> frozenset[str]:
    names: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{option} takes names of primitives, such as ['exp', 'gather'], not {name!r}")
        if name not in primitives:
            close = difflib.get_close_matches(name, primitives)
            close += sorted(p for p in primitives if name in p.split("_") and p not in close)[:3]
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise ValueError(
                f"{option}: there is no primitive named {name!r}.{hint}"
                " The valid names are those that jax.make_jaxpr prints."
            )
    return frozenset(names)


def mark(name: str, options: Options) -> str:
    """A jit's name is the one thing of ours that every JAX transformation carries along."""
    fields: list[str] = [options.backend]
    for option, names in ("allow", options.allow), ("deny", options.deny or None):
        if names is not None:
            fields.append(f"{option}={','.join(quote(name, safe='') for name in sorted(names))}")
    return f"cinnjax[{' '.join(fields)}]{name}"


def unmark(marked: str) -> tuple[str, Options | None]:
    """The inverse of `mark`. Any other name comes back as it is, with no options."""
    if (found := _MARK.search(marked)) is None:
        return marked, None
    backend, allow, deny = found.groups()

    def names(text: str) -> frozenset[str]:
        return frozenset(map(unquote, filter(None, text.split(","))))

    options = Options(cast(Backend, backend), None if allow is None else names(allow), names(deny or ""))
    return marked[: found.start()] + marked[found.end() :], options
