"""A small, seeded run of the fuzzer on the emulated GPU. `python -m tests.gpu.fuzz` makes a long one."""

import collections
import random

import pytest

from tests.fuzz.check import run
from tests.gpu.fuzz import gpu_program

PROGRAMS = 10


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_match_jax(seed):
    outcomes = collections.Counter()
    for number in range(PROGRAMS):
        source = gpu_program(random.Random(f"{seed}/{number}")).source()
        try:
            outcomes.update(run(source))
        except Exception as error:
            error.add_note(source)
            raise

    assert outcomes["all"] > PROGRAMS / 2
