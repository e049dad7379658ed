"""`benchmark`. No test here depends on how long anything really takes."""

import dataclasses
import itertools
import sys

import jax
import jax.numpy as jnp
import pytest

import cinnjax
from cinnjax.report import progress
from cinnjax.report.benchmark import Benchmark, Race, Timing
from cinnjax.trial import timing
from tests.report.programs import X, two_groups
from tests.support import assert_close, assert_same, f32


@pytest.fixture
def clock(monkeypatch):
    """A list that holds the time, which passes only when a test moves it."""
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    return now


def test_both_sides_are_measured():
    def fn(x, axis):
        return jax.grad(lambda x: jnp.sin(x / jnp.linalg.norm(x, axis=axis, keepdims=True)).sum())(x)

    fused = cinnjax.fuse(fn, static_argnames="axis")
    result = cinnjax.benchmark(fused, X, axis=1, seconds=0.01)

    assert result.groups == 1 and len(result.jit.rounds) == len(result.fused.rounds) >= 5
    for side, function in (result.jit, jax.jit(fn, static_argnames="axis")), (result.fused, fused):
        assert (
            side.temporary_bytes == function.lower(X, axis=1).compile().memory_analysis().temp_size_in_bytes
        )
        assert 0 < side.spread[0] <= side.median <= side.spread[1] and side.first_call > 0


@pytest.mark.parametrize("around", [lambda fused: fused, jax.vmap], ids=["alone", "inside another"])
def test_the_baseline_of_a_fused_function_is_plain_jit(around):
    fn = around(cinnjax.fuse(two_groups))
    race = Race(fn, (X,), {})

    assert ["@cinnjax" in side.function.lower(X).as_text() for side in (race.jit, race.fused)] == [
        False,
        True,
    ]
    assert "@cinnjax" in jax.jit(fn).lower(X).as_text()
    assert_close(race.fused.result, race.jit.result, rtol=1e-5)


def test_donated_arguments_and_refs_survive():
    def step(state, x, total):
        total[...] += 1
        return {"mean": state["mean"] * 0.9 + jnp.tanh(x)}

    state, x, total = {"mean": jnp.asarray(X)}, jnp.asarray(X), jax.new_ref(jnp.zeros(()))
    race = Race(cinnjax.fuse(step, donate_argnames="state"), (state, x, total), {})
    race.run(0.01)

    assert race.jit.consumed == race.fused.consumed == [True, False, False]
    assert_same((state["mean"], total[...]), (X, f32(0)))


def test_calls_are_warmed_and_take_turns(clock):
    order = []

    def side(name, seconds):
        def call():
            clock[0] += seconds * (1 if order[-1:] == [name] else 3)
            order.append(name)

        return timing.timed(call)

    shares = []
    slow, quick = timing.interleaved([side("slow", 0.03), side("quick", 0.001)], 2.0, shares.append)

    assert slow == pytest.approx([0.03] * len(slow)) and quick == pytest.approx([0.001] * len(slow))
    assert sum(a != b for a, b in itertools.pairwise(order)) >= len(slow) > 5
    assert 2 <= clock[0] < 2.2 and shares == sorted(shares) and shares[-1] > 0.9


def result_of(jit, fused):
    return Benchmark("fn", Timing(jit, 0.1, 0), Timing(fused, 0.2, 64), 1)


@pytest.mark.parametrize(
    "jit, fused, headline",
    [
        ((3, 3.1, 2.9), (1, 1.1, 0.9), "3.00x faster"),
        ((1, 1.1, 0.9), (3, 3.1, 2.9), "3.00x slower"),
        ((1, 2, 3), (1, 1.5, 3), "no clear difference"),
        ((1, 1, 1), (1.01, 1.01, 1.01), "no clear difference"),
    ],
)
def test_a_loss_is_as_plain_as_a_win(jit, fused, headline):
    result = result_of(jit, fused)
    html = result._repr_html_()

    assert headline in str(result) and headline in html
    assert (html.count("<rect"), html.count("<circle")) == (2, 6)
    assert "No group ran" in str(dataclasses.replace(result, groups=0))


def test_only_a_long_run_shows_progress(clock, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with progress.progress() as update:
        update("timing", 0.1)
        assert capsys.readouterr().err == ""
        clock[0] += progress.PATIENCE_SECONDS
        update("timing", 0.5)
        assert "50%" in capsys.readouterr().err


def test_bad_input():
    with pytest.raises(TypeError, match="needs real arrays"):
        cinnjax.benchmark(jnp.sin, jax.ShapeDtypeStruct((3,), f32))
    with pytest.raises(ValueError, match="seconds"):
        cinnjax.benchmark(jnp.sin, X, seconds=0)
