"""`tune`, with a clock that the tests set: each version takes what `speeds` says of its options."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import cinnjax
from cinnjax import api
from cinnjax.policy import tuning
from cinnjax.policy.plan import Plan
from cinnjax.trial import timing
from tests.report.broken import miscompiled
from tests.support import assert_close, assert_same, normal

X = normal(200, 300)


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    """Only the first two moves are tried."""
    clock, moves = SimpleNamespace(seconds=None), tuning.moves

    def burst(call):
        assert call() > 0
        return clock.seconds(api.origin(call.__self__.function).options)

    monkeypatch.setenv("CINNJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "burst", burst)
    monkeypatch.setattr(tuning, "RACE_SECONDS", 1e-9)
    monkeypatch.setattr(tuning, "moves", lambda *args: moves(*args)[:2])
    return clock


def speeds(jit, fuse, planned):
    return lambda options: jit if options.allow == set() else planned if options.plans else fuse


def softmax(x):
    return jax.nn.softmax(x)


def text(function, *args):
    return function.lower(*args).as_text()


def test_the_fastest_plan_runs_and_is_stored_and_changes_nothing_else(clock):
    clock.seconds, before = speeds(8, 4, 2), text(cinnjax.fuse(softmax), X)

    tuned = cinnjax.tune(softmax, X, seconds=1e4)

    assert (tuned.tuning.speedup, tuned.tuning.gain, tuned.tuning.is_complete) == (4, 2, True)
    assert "4.00x as fast as jax.jit, and 2.00x as fast as fuse" in repr(tuned.tuning)
    assert "@cinnjax" in text(tuned, X) != before
    assert text(cinnjax.fuse(functools.partial(softmax)), X) == before
    assert_close(tuned(X), softmax(X), 1e-5)
    assert text(tuned, X[:150]) == text(cinnjax.fuse(softmax), X[:150])

    clock.seconds = None
    again = cinnjax.tune(softmax, X, seconds=1e4)
    assert again.tuning.is_recalled and again.tuning.attempts == tuned.tuning.attempts
    assert text(again, X) == text(tuned, X)


def test_jit_can_win_and_stays_the_winner_inside_other_programs(clock):
    clock.seconds = speeds(1, 4, 2)
    tuned = cinnjax.tune(softmax, X, seconds=1e4)

    assert text(tuned, X) == text(jax.jit(softmax), X) and "nothing beat jax.jit" in repr(tuned.tuning)
    for outer in jax.jit, cinnjax.fuse:
        assert "@cinnjax" not in text(outer(lambda x: tuned(x)), X)
    with cinnjax.enabled():
        assert "@cinnjax" not in text(tuned, X)


def test_a_version_with_wrong_results_loses_however_fast_it_is(clock):
    clock.seconds = speeds(8, 4, 2)
    with miscompiled("exponential", "cosine"):
        tuned = cinnjax.tune(softmax, X, seconds=1e-9)
        assert_same(tuned(X), jax.jit(softmax)(X))

    assert [attempt.outcome for attempt in tuned.tuning.attempts] == ["differs"]
    assert "result 0 has" in tuned.tuning._repr_html_()


def test_magnified_rounding_is_no_wrong_result(clock):
    chaotic = lambda x: jnp.sin(softmax(x) * 1e12)
    clock.seconds = speeds(8, 4, 2)
    tuned = cinnjax.tune(cinnjax.fuse(chaotic, deny=["mul", "sin"]), X, seconds=1e-9)

    assert tuned.tuning.speedup == 2
    assert abs(tuned(X) - jax.jit(chaotic)(X)).max() > 0.5


def test_an_interrupt_keeps_the_best_so_far_and_a_later_search_goes_on(clock):
    def interrupted(options):
        if options.plans:
            raise KeyboardInterrupt
        return speeds(8, 4, 2)(options)

    clock.seconds = interrupted
    tuned = cinnjax.tune(softmax, X, seconds=1e4)
    assert tuned.tuning.speedup == 2 and not tuned.tuning.is_complete and "@cinnjax" in text(tuned, X)

    clock.seconds = speeds(8, 4, 2)
    assert cinnjax.tune(softmax, X, seconds=1e4).tuning.speedup == 4


def test_donated_arguments_and_refs_stay_as_they_were_and_a_method_stays_bound(clock):
    class Model:
        @cinnjax.fuse(static_argnums=0, donate_argnames="x")
        def step(self, x, total):
            total[...] += 1
            return softmax(x)

    clock.seconds, x, total = speeds(8, 4, 2), jnp.asarray(X), jax.new_ref(jnp.zeros(3))
    tuned = cinnjax.tune(Model().step, x, total, seconds=1e-9)

    assert tuned.tuning.speedup == 2 and not x.is_deleted() and total[0] == 0
    assert_close(tuned(x, total), softmax(X), 1e-5)
    assert x.is_deleted() and total[0] == 1


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="seconds must be a positive number"):
        cinnjax.tune(softmax, X, seconds=0)
    with pytest.raises(TypeError, match="tune runs the function"):
        cinnjax.tune(softmax, jax.ShapeDtypeStruct((3,), "float32"))


def test_moves_change_one_question_everywhere_and_then_place_by_place(monkeypatch):
    monkeypatch.undo()
    plan = Plan(inline=(1, 1, 0), vectors=(1,), sum_block=(8,))
    choices = {"inline": [(0, 1)] * 3, "vectors": [range(1, 9)], "sum_block": [range(99)]}
    moves = tuning.moves({"g": (plan, choices)}, {"g": 1})

    assert [(move.question, move.answers) for move in moves] == [
        ("vectors", (2,)),
        ("inline", (0, 0, None)),
        ("inline", (None, None, 1)),
        ("inline", (0, None, None)),
        ("inline", (None, 0, None)),
    ]
    assert moves[3].applied_to(moves[2].applied_to(Plan())) == Plan(inline=(0, None, 1))
