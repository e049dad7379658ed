"""Decisions as data. A pass says what is legal, the policy what it prefers, and a `Plan` may overrule it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass

Answers = tuple[int | None, ...]
Choices = dict[str, list[Collection[int]]]


@dataclass(frozen=True, slots=True)
class Plan:
    """For each question, the answers in the order in which it is asked, over and over.

    Where there is none, or it is None, or it is not legal, the policy decides. So every plan suits every
    program: `Plan()` is the policy's own, `Plan(vectors=(2,))` interleaves two vectors wherever it can, and
    the plan that a compile reports repeats that compile.
    """

    # The graph
    unroll_loop: Answers = ()
    guard_loop: Answers = ()  # with its first test
    unroll_reduction: Answers = ()
    store_pieces: Answers = ()  # of a concatenation, side by side
    block_prefix: Answers = ()
    sort_method: Answers = ()
    add_in_place: Answers = ()
    update_as_map: Answers = ()
    innermost_axis: Answers = ()  # of a product's result, by its position among the choices
    pack_in_panels: Answers = ()  # a product's operand, rather than whole
    # Stages and loop nests
    inline: Answers = ()
    in_place: Answers = ()  # a carry, or a branch's result
    block_rows: Answers = ()  # of a product
    block_columns: Answers = ()
    interchange: Answers = ()  # an axis of independent items with the loop around it
    double_buffer: Answers = ()
    parallel_trips: Answers = ()  # of a loop, at once
    outer_axis: Answers = ()  # of a stage, by its position among the legal ones
    fuse: Answers = ()
    distribute: Answers = ()
    # Both schedules
    chunks: Answers = ()
    sum_block: Answers = ()  # the items in one accumulator
    promote: Answers = ()  # elements, to registers
    unroll: Answers = ()
    # The CPU's schedule
    pack_columns: Answers = ()
    partition: Answers = ()  # a loop, where its sources change
    threads: Answers = ()
    owners: Answers = ()  # of a scatter's rows, in each chunk
    lanes: Answers = ()  # in a vector
    vectors: Answers = ()  # in a tile
    tail: Answers = ()
    pack_rows: Answers = ()
    register_rows: Answers = ()
    join_rows: Answers = ()  # of several axes, in a register tile
    panel_depth: Answers = ()
    pack_left: Answers = ()
    pack_right: Answers = ()
    prefetch: Answers = ()
    dot: Answers = ()  # instruction, by its position after none among those that suit the operands
    # The GPU's schedule
    team: Answers = ()  # its threads
    join: Answers = ()  # a statement, to the launch that it depends on
    shared_memory: Answers = ()

    def to_json(self) -> str:
        return json.dumps({question: answers for question, answers in asdict(self).items() if answers})

    @staticmethod
    def from_json(text: str) -> Plan:
        return Plan(**{question: tuple(answers) for question, answers in json.loads(text).items()})


class Chooser:
    """Answers the questions of one compile, and keeps the answers, and in `choices` what was legal."""

    def __init__(self, plan: Plan | None = None) -> None:
        self._plan = plan or Plan()
        self._answers: dict[str, list[int]] = defaultdict(list)
        self.choices: Choices = defaultdict(list)

    @property
    def plan(self) -> Plan:
        return Plan(**{question: tuple(answers) for question, answers in self._answers.items()})

    def choose(self, question: str, preferred: int, legal: Collection[int]) -> int:
        self.choices[question].append(legal)
        given, answers = getattr(self._plan, question), self._answers[question]
        answer = given[len(answers) % len(given)] if given else None
        answers.append(int(preferred if answer is None or answer not in legal else answer))
        return answers[-1]

    def whether(self, question: str, preferred: bool, is_open: bool = True) -> bool:
        """The question is not open where the other answer would be wrong, or would take unbounded work."""
        return bool(self.choose(question, preferred, (0, 1))) if is_open else preferred
