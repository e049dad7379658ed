"""Overrules the cost model: by chance, to reach every legal schedule, and to keep emulation quick."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

from cinnjax.ir.loops import For, Kind, statements
from cinnjax.schedule.gpu import cost, thread
from cinnjax.schedule.gpu import plan as gpu

_USUAL_TRIPS = 32


def _repriced(price):
    plan = cost.Planner._plan

    def changed(*args):
        found = plan(*args)
        return found if found.cycles == math.inf else dataclasses.replace(found, cycles=price(found))

    return mock.patch.object(cost.Planner, "_plan", changed)


def few_teams(most_threads):
    """Threads that meet are slow to emulate, so many items, or long scans, get a thread each."""

    def price(plan):
        scans = [s for s in statements(plan.items.loop.body) if isinstance(s, For) and s not in plan.spreads]
        longest = max([loop.trips for loop in scans if loop.kind >= Kind.ORDERED], default=1)
        load = plan.teams * plan.width * max(1, longest / _USUAL_TRIPS)
        return math.inf if plan.width > 1 and load > most_threads else plan.cycles

    return _repriced(price)


@contextlib.contextmanager
def arbitrary_schedules(seed):
    rng, shared = random.Random(seed), cost._Count.shared
    widest = rng.choice([4, 64, 512])
    with (
        _repriced(lambda plan: math.inf if plan.width > widest else 1e4 * rng.random() ** 2),
        few_teams(1024),
        mock.patch.object(cost._Count, "shared", lambda *args: shared(*args) * rng.choice([0, 0, 0.1, 9])),
        mock.patch.object(cost, "_SHORTEST_SHARED", 2),
        mock.patch.object(gpu, "_SHARED_BYTES", rng.choice([0, gpu._SHARED_BYTES])),
        mock.patch.object(thread, "STACK_BYTES", rng.choice([0, thread.STACK_BYTES])),
        mock.patch.object(thread, "_LONGEST_SUM", rng.choice([3, thread._LONGEST_SUM])),
    ):
        yield
