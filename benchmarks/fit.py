"""Times random programs on our kernels and on XLA's, and fits the rates of the estimate to those times.

    python -m benchmarks.fit --programs 600
    python -m benchmarks.fit --programs 200 --steps product convolution --units tiled_multiply turned_word

It rewrites `cinnjax/policy/offload/rates.py`. Today's rates are the starting point, and a rate about which
the programs say little stays near it. A rate of 0 stays 0: that side does no such work.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import numpy as np
import scipy.optimize

import cinnjax
from benchmarks.hunt import cases, chains, race, workers
from cinnjax import api
from cinnjax.frontend import support
from cinnjax.policy.offload import decision, rates

UNITS = list(rates.RATES)

# Few chains hold one of XLA's routines, or are long and tiny, and it is there that the sides differ most.
_ROUTINES = chains.product, chains.product, chains.convolution, chains.ordering, chains.library

# To move a rate by some factor costs as much as to miss this many programs by it.
_INERTIA = 6

# Both sides are bound by the same memory, run plain arithmetic in the same vectors, and reach the same peak.
_SHARED = {unit: unit for unit in ("byte", "far_byte", "cheap_word")} | {"tiled_multiply": "routine_multiply"}

_natively = functools.partial(cinnjax.fuse, backend="native")


def prepare(seed, steps, number):
    """Nothing, unless the program is one group whose work is known in advance."""
    # A change of threads would hide short work behind Python's, and add a wake-up to longer work.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    rng = np.random.default_rng([seed, number])
    if steps:
        case = cases.Case.of("", *chains.lone(rng, [getattr(chains, name) for name in steps]))
    elif number // cases.BATCH % 3 < 2:
        case = cases.drawn(seed, number)
    else:
        case = cases.Case.of("", *(chains.lone(rng, _ROUTINES) if number % 5 else chains.long(rng)))
    with case.precision():
        steps = api.program(api.origin(_natively(case.function())), case.args, {}, "cpu").partition().steps
        if len(steps) != 1 or not hasattr(group := steps[0], "equations"):
            return None
        work = decision.group_work(group.equations, group.inputs, group.outputs, support.meter("cpu"))
    if work.get("open_ended") or decision.price(work).ours > 0.5:
        return None
    return number, work, case, race.prepare(case, "direct", _natively)


def measure(prepared):
    if prepared is None:
        return None
    number, work, case, calls = prepared
    xla, ours = race.race(case, calls, fixed_rounds=3)
    return {"number": number, "work": work, "seconds": [ours, xla]}


def predicted(table, counts, call):
    return call + 1e-9 * counts @ table


def fit(samples, free=UNITS):
    """Least squares on the logarithms, since times span six orders of magnitude. Outliers count for less."""
    counts = np.array([[sample["work"].get(unit, 0) for unit in UNITS] for sample in samples], float)
    seconds, old = np.array([sample["seconds"] for sample in samples]), np.array([*rates.RATES.values()])
    call = np.quantile(seconds, 0.03)

    def table(changes):
        new = old * np.exp(changes.reshape(old.shape) * np.isin(UNITS, free)[:, None])
        new[[*map(UNITS.index, _SHARED.values())], 1] = new[[*map(UNITS.index, _SHARED)], 0]
        return new

    def misses(changes):
        """The ratio of the two times is what decides, so it counts as well."""
        errors = np.log(predicted(table(changes), counts, call) / seconds)
        return np.concatenate([errors.ravel(), 2 * (errors[:, 0] - errors[:, 1]), _INERTIA**0.5 * changes])

    new = table(scipy.optimize.least_squares(misses, np.zeros(old.size), loss="soft_l1", f_scale=0.5).x)
    for name, rated in ("before", old), ("after", new):
        errors = np.log(predicted(rated, counts, call) / seconds)
        ours, xla, ratio = np.exp(np.median(np.abs([*errors.T, errors[:, 0] - errors[:, 1]]), 1))
        print(
            f"{name}: the median miss is {ours:.2f}x for us, {xla:.2f}x for XLA, {ratio:.2f}x for the ratio"
        )
    return new


def write(table):
    path = Path(rates.__file__)
    head, rounded = path.read_text().split("{")[0], lambda rate: f"{float(f'{rate:.2g}'):g}"
    rows = [
        f'    "{unit}": ({rounded(ours)}, {rounded(xla)}),\n'
        for unit, (ours, xla) in zip(UNITS, table, strict=True)
    ]
    path.write_text(head + "{\n" + "".join(rows) + "}\n")


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fit", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=600)
    parser.add_argument("--steps", nargs="+", metavar="NAME", help="time only these steps of chains, alone")
    parser.add_argument(
        "--units", nargs="+", default=UNITS, choices=UNITS, metavar="UNIT", help="fit only these"
    )
    parser.add_argument("--timings", type=Path, metavar="FILE.json", help="read them here, or else save them")
    options = parser.parse_args()
    if options.timings and options.timings.exists():
        samples = json.loads(options.timings.read_text())
    else:
        numbers = range(options.programs)
        samples = [
            *filter(
                None,
                workers.measured(functools.partial(prepare, options.seed, options.steps), measure, numbers),
            )
        ]
        if options.timings:
            options.timings.write_text(json.dumps(samples))
    print(f"{len(samples)} programs were timed")
    write(fit(samples, options.units))


if __name__ == "__main__":
    main()
