"""What `tune` tries, in which order, and what counts as a win."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from cinnjax.policy.plan import Answers, Choices, Plan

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
_FOREMOST = "threads vectors tail lanes register_rows block_rows fuse inline chunks interchange".split()
# A question with more legal answers than this asks for an amount, which is only doubled and halved.
_FEW_ANSWERS = 4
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


def moves(groups: Mapping[str, tuple[Plan, Choices]], shares: Mapping[str, float]) -> list[Move]:
    """The likeliest to gain come first. Each group has the policy's own plan, and what else was legal."""
    ranked = []
    for group, (plan, choices) in groups.items():
        questions = [q for q in dict.fromkeys([*_FOREMOST, *choices]) if q in choices and q not in _SETTLED]
        everywhere = [
            Move(group, question, answers, f"{question} {words}")
            for question in questions
            for words, answers in _others(getattr(plan, question), choices[question])
        ]
        singly = [one for move in everywhere for one in _one_by_one(move)]
        ranked += [(rank / shares[group], move) for rank, move in enumerate([*everywhere, *singly], 1)]
    return [move for _, move in sorted(ranked, key=lambda pair: pair[0])]


def _others(given: Sequence[int], legal: Sequence[Collection[int]]) -> Iterator[tuple[str, Answers]]:
    if max(map(len, legal)) > _FEW_ANSWERS:
        ways = {"doubled": [2 * n for n in given], "halved": [n // 2 for n in given]}
    else:
        ways = {f"= {n}": [n] * len(given) for n in sorted({int(n) for some in legal for n in some})}
    for words, new in ways.items():
        places = zip(new, given, legal, strict=True)
        answers = tuple(n if n != old and n in allowed else None for n, old, allowed in places)
        if answers.count(None) < len(answers):
            yield words, answers


def _one_by_one(move: Move) -> Iterator[Move]:
    places = [n for n, answer in enumerate(move.answers) if answer is not None]
    for place in places if len(places) > 1 else ():
        answers = tuple(answer if n == place else None for n, answer in enumerate(move.answers))
        yield replace(move, answers=answers, description=f"{move.description} at {place}")
