"""What a user can ask of `fuse`, and how the request travels to the point where JAX lowers the function."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from cinnjax.policy.plan import Plan

Backend = Literal["auto", "native", "xla"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)


@dataclass(frozen=True, slots=True)
class Options:
    """`allow` is None where every primitive is allowed. `deny` wins over it.

    Each group gets the `plan`, unless `plans` has one for its fingerprint. A function that is `tuned` has
    other options for the program with one signature.
    """

    backend: Backend = "auto"
    allow: frozenset[str] | None = None
    deny: frozenset[str] = frozenset()
    plan: Plan | None = None
    plans: tuple[tuple[str, Plan], ...] = ()
    tuned: tuple[str, Options] | None = None

    def for_program(self, signature: str) -> Options:
        return self.tuned[1] if self.tuned and self.tuned[0] == signature else replace(self, tuned=None)

    def covers(self, inner: Options) -> bool:
        """Whether a call with the `inner` options may be inlined."""
        return inner == self or (bool(self.plans) and inner == replace(self, plans=()))

    def to_json(self) -> str:
        allow, plans = self.allow, {group: plan.to_json() for group, plan in self.plans}
        names = None if allow is None else sorted(allow), sorted(self.deny)
        return json.dumps([self.backend, *names, self.plan and self.plan.to_json(), plans])

    @staticmethod
    def from_json(text: str) -> Options:
        backend, allow, deny, plan, plans = json.loads(text)
        own = tuple((group, Plan.from_json(given)) for group, given in plans.items())
        return replace(checked(backend, allow, deny, ()), plan=plan and Plan.from_json(plan), plans=own)


def checked(backend: object, allow: object, deny: object, primitives: Collection[str]) -> Options:
    """Options from a user's values. `primitives` are the names that `allow` and `deny` may hold, if known."""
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
        if primitives and name not in primitives:
            close = difflib.get_close_matches(name, primitives)
            close += sorted(p for p in primitives if name in p.split("_") and p not in close)[:3]
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise ValueError(
                f"{option}: there is no primitive named {name!r}.{hint}"
                " The valid names are those that jax.make_jaxpr prints."
            )
    return frozenset(names)


class Marked(str):
    """The name of a fused function's jit: the one thing of ours that every JAX transformation carries along.

    It reads as the plain name, so no error, log, profile or module shows a trace of it.
    """

    function: str
    options: Options


def mark(function: str, options: Options, text: str | None = None) -> Marked:
    """The marked name of `function`, or a marked `text` that JAX has made from that name."""
    name = Marked(function if text is None else text)
    name.function, name.options = function, options
    return name


def options_in(name: object) -> Options | None:
    return name.options if isinstance(name, Marked) else None
