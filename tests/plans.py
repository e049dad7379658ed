"""Plans drawn by chance, which reach the schedules that the policy would not choose."""

import dataclasses

from cinnjax.policy.plan import Plan

QUESTIONS = [field.name for field in dataclasses.fields(Plan)]
GPU_ONLY = {"team", "join", "shared_memory"}

# Any other question takes a yes or a no.
_ANSWERS = {
    "sort_method": (1, 2, 3, 4, 5),
    "innermost_axis": (0, 1, 2),
    "block_rows": (2, 3, 8, 17, 64),
    "block_columns": (2, 5, 16, 64),
    "panel_depth": (2, 5, 8, 64),
    "prefetch": (1, 2, 3),
    "dot": (0, 1, 2),
    "parallel_trips": (1, 2, 3, 8),
    "outer_axis": (0, 1, 2),
    "chunks": (1, 2, 3, 7, 64),
    "owners": (1, 2, 3, 8),
    "sum_block": (2, 5, 32),
    "lanes": (1, 2, 4, 8, 16),
    "vectors": (1, 2, 3, 4, 8),
    "tail": (1, 2, 3),
    "register_rows": (1, 2, 5, 12),
    "team": (1, 2, 8, 32, 64),
}


def answers(question):
    return _ANSWERS.get(question, (0, 1))


def draw(rng):
    """The keywords of a `Plan` that overrules the policy on a few questions, or on most."""
    share = rng.choice([0.15, 0.4, 0.8])
    return {
        question: tuple(rng.choice([*answers(question), None]) for _ in range(rng.choice([1, 2, 3, 5])))
        for question in QUESTIONS
        if rng.random() < share
    }


def decisions(plan):
    """Each question with each of its answers, as words."""
    return {f"{question}={answer}" for question in QUESTIONS for answer in getattr(plan, question)}


def unreached(words, questions):
    """Those of the questions that did not get two different answers."""
    return [q for q in questions if sum(word.startswith(f"{q}=") for word in words) < 2]
