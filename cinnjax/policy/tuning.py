"""What `tune` tries, in which order, and what counts as a win."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace

from cinnjax.policy.plan import Answers, Plan

# More and longer races let fewer versions win by luck, and leave time to try fewer.
RACES, RACE_SECONDS = 2, 0.2
# A version that reaches less than this share of the best speed at first sight gets no race.
HOPELESS_RATIO = 0.9
# A group that is expected to take less than this share of the time is not worth a compile.
LEAST_SHARE = 0.05

HANDED_BACK = {
    "products": frozenset({"dot_general", "conv_general_dilated"}),
    "loops": frozenset({"scan", "while"}),
    "sorts": frozenset({"sort", "top_k"}),
    "scatters": frozenset({"scatter", "scatter-add"}),
}
"""The kinds of work for which the estimate is least sure who is the quicker."""

# These come first, as they change the time the most. Any other question follows.
_FOREMOST = "threads vectors lanes register_rows block_rows fuse inline chunks interchange unroll".split()
# These are answered by an amount, and any other by a choice.
_AMOUNTS = {"vectors", "register_rows", "block_rows", "chunks", "owners", "parallel_trips", "team"}
# This one is there for accuracy.
_SETTLED = {"sum_block"}


@dataclass(frozen=True, slots=True)
class Move:
    """Other answers to one question, in the groups that have one fingerprint."""

    group: str
    question: str
    answers: Answers
    description: str

    def applied_to(self, plan: Plan) -> Plan:
        earlier = getattr(plan, self.question) or [None] * len(self.answers)
        merged = (old if new is None else new for old, new in zip(earlier, self.answers, strict=False))
        return replace(plan, **{self.question: tuple(merged)})


def moves(plans: Mapping[str, Plan], shares: Mapping[str, float], widths: Collection[int]) -> list[Move]:
    """The likeliest to gain come first. `plans` are the policy's own, and `widths` those of a vector."""
    ranked = []
    for group, plan in plans.items():
        asked = {q: answers for q, answers in asdict(plan).items() if answers and q not in _SETTLED}
        questions = sorted(asked, key=lambda q: _FOREMOST.index(q) if q in _FOREMOST else len(_FOREMOST))
        everywhere = [Move(group, q, *other) for q in questions for other in _others(q, asked[q], widths)]
        singly = [one for move in everywhere for one in _one_by_one(move)]
        ranked += [(rank / shares[group], move) for rank, move in enumerate([*everywhere, *singly], 1)]
    return [move for _, move in sorted(ranked, key=lambda pair: pair[0])]


def _others(question: str, given: tuple[int, ...], widths: Collection[int]) -> Iterator[tuple[Answers, str]]:
    if question in _AMOUNTS:
        ways = {"doubled": [2 * n for n in given], "halved": [max(n // 2, 1) for n in given]}
    else:
        ways = {f"= {n}": [n] * len(given) for n in ((1, *widths) if question == "lanes" else (0, 1))}
    for words, new in ways.items():
        if tuple(new) != given:
            yield (
                tuple(None if n == old else n for n, old in zip(new, given, strict=True)),
                f"{question} {words}",
            )


def _one_by_one(move: Move) -> Iterator[Move]:
    places = [n for n, answer in enumerate(move.answers) if answer is not None]
    for place in places if len(places) > 1 else ():
        answers = tuple(answer if n == place else None for n, answer in enumerate(move.answers))
        yield replace(move, answers=answers, description=f"{move.description} at {place}")
