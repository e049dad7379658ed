"""Replaces the cost model's judgement with chance, so that tests reach every schedule that is legal."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

from cinnjax.schedule import gpu, gpu_cost, gpu_thread

# Threads that meet are slow to emulate.
_MOST_THREADS = 2048


@contextlib.contextmanager
def arbitrary_schedules(seed):
    rng, plan, shared = random.Random(seed), gpu_cost.Planner._plan, gpu_cost._Count.shared
    longest = rng.choice([4, 64, 512])

    def any_plan(planner, items, width, vector):
        found = plan(planner, items, width, vector)
        too_many = width > 1 and (found.teams * width > _MOST_THREADS or width > longest)
        cycles = math.inf if too_many or found.cycles == math.inf else 1e4 * rng.random() ** 2
        return dataclasses.replace(found, cycles=cycles)

    with (
        mock.patch.object(gpu_cost.Planner, "_plan", any_plan),
        mock.patch.object(
            gpu_cost._Count, "shared", lambda *args: shared(*args) * rng.choice([0, 0, 0.1, 9])
        ),
        mock.patch.object(gpu_cost, "_SHORTEST_SHARED", 2),
        mock.patch.object(gpu, "_SHARED_BYTES", rng.choice([0, gpu._SHARED_BYTES])),
        mock.patch.object(gpu_thread, "STACK_BYTES", rng.choice([0, gpu_thread.STACK_BYTES])),
        mock.patch.object(gpu_thread, "_LONGEST_SUM", rng.choice([3, gpu_thread._LONGEST_SUM])),
    ):
        yield
