"""A small, seeded run of the fuzzer, and proof that its programs are exact and varied."""

import collections
import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st

from tests.fuzz.check import run
from tests.fuzz.generate import DTYPES, WIDE_DTYPES, generate
from tests.fuzz.operations import SMOOTH
from tests.fuzz.reference import evaluate
from tests.fuzz.scope import SMALL
from tests.support import assert_equal


@pytest.mark.parametrize("number", range(4))
def test_random_programs_match_jax(number):
    outcomes = collections.Counter()

    @seed(number)
    @settings(max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=False))
    def matches(rng):
        source = generate(rng).source()
        note(source)
        outcomes.update({"programs", *run(source)})

    matches()
    assert outcomes["all"] > outcomes["programs"] / 2


@pytest.fixture(scope="module")
def sample():
    return [generate(random.Random(number)) for number in range(150)]


def test_the_programs_are_varied(sample):
    text = "".join(program.source() for program in sample)
    views = [
        "reshape",
        "transpose",
        "lax.pad",
        "concatenate",
        "roll",
        "dynamic_slice",
        "dynamic_update_slice",
    ]
    indexing = [".get(", ".add(", ".set(", "wild=True", "random.bits"]
    combining = [".sum(", "argmax", "reduce_window", "conv_general", "cumsum", "einsum", "sort"]
    control = ["lax.scan", "while_loop", "lax.cond", "lax.switch", "jax.vmap", "jax.grad", "donate="]
    wanted = [*views, *indexing, *combining, *control, *map(repr, DTYPES + WIDE_DTYPES)]
    sizes = [entry.value.size for program in sample for entry in program.inputs]

    assert [word for word in wanted if word not in text] == []
    assert min(sizes) == 0
    assert max(sizes) > 100_000


def test_floats_are_whole_and_within_their_bounds(sample):
    for program in sample[:40]:
        floats = [v for statement in program.statements for v in statement.results if v.kind == "f"]
        if not floats:
            continue
        source, namespace = dataclasses.replace(program, outputs=tuple(floats)).source(), {}
        exec(source[: source.index("outcome =")], namespace)
        with jax.enable_x64(program.options["x64"]):
            results = jax.jit(namespace["program"])(*namespace["inputs"])
        for value, result in zip(floats, results, strict=True):
            finite = np.nan_to_num(np.asarray(result).astype(np.float64), posinf=0, neginf=0)
            assert (finite == np.round(finite)).all() and (abs(finite) <= value.bound).all(), (value, source)


def test_the_quick_reference_agrees_with_jax(sample):
    for program in sample[40:80]:
        source, namespace = program.source(), {}
        exec(source[: source.index("outcome =")], namespace)
        jitted, inputs = jax.jit(namespace["program"]), namespace["inputs"]
        with jax.enable_x64(program.options["x64"]), np.errstate(all="ignore"):
            assert_equal(evaluate(jitted.trace(*inputs).jaxpr, *inputs), jitted(*inputs))


@pytest.mark.parametrize("expression", SMOOTH)
def test_smooth_functions_stay_clear_of_ties(expression):
    x = jnp.arange(-SMALL, SMALL + 1.0)

    y = np.asarray(eval(expression.format("x"), {"jnp": jnp, "x": x}))

    assert abs(y - np.round(y)).max() < 0.499
    assert abs(np.round(y)).max() <= SMALL
