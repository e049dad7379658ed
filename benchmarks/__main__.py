"""Times `cinnjax.fuse` beside `jax.jit` and `torch.compile` on JAX's default device, and checks the results.

    python -m benchmarks                        every program
    python -m benchmarks rows/ loops/ --size 8  those whose names contain a word, on larger inputs

First calls start from an empty kernel cache. For a warm one, set CINNJAX_CACHE_DIR and run twice.
Exits with 1 if a result differs from jax.jit's or a compile fails.
"""

import argparse
import importlib
import importlib.util
import math
import os
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import cinnjax
from benchmarks import measure, programs, views


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""], help="run the programs whose names contain one")
    parser.add_argument("--size", type=float, default=1, help="scale the inputs by this factor")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out even if it is installed")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also save the table")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also save a chart (needs matplotlib)")
    options = parser.parse_args(arguments)
    check_options(parser, options, programs.FAMILIES, options.markdown, options.chart)
    if options.chart and importlib.util.find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib")
    return options


def check_options(parser, options, families, *outputs):
    """Ends the command now, and not after the whole run, if its size, words or outputs' paths are bad."""
    if not 0 < options.size < math.inf:
        parser.error(f"--size must be a positive number, not {options.size}")
    if unmatched := [word for word in options.words if not programs.names([word], families)]:
        known = ", ".join(programs.names(families=families))
        parser.error(f"no program's name contains {unmatched[0]!r}; they are {known}")
    for path in filter(None, outputs):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")


def main(arguments=None):
    options = parse(arguments)
    with_torch = not options.no_torch and importlib.util.find_spec("torch") is not None
    peers = importlib.import_module("benchmarks.torch_peer") if with_torch else None
    warnings.filterwarnings("error", category=cinnjax.FallbackWarning)
    for compiler in (jax.jit, cinnjax.fuse):  # Each pays for its imports before any first call is timed.
        compiler(lambda x: x / x.sum(0))(np.ones((300, 300), np.float32))

    caption = views.setting(options.size, ["torch"] * with_torch)
    print(caption)
    for family in programs.LIBRARIES:
        if missing := programs.missing_libraries(family):
            print(f"{family}/ is left out: it needs {', '.join(missing)}")
    print(views.line(views.HEADINGS))
    results = []
    for name in programs.names(options.words, programs.FAMILIES):
        results.append(measure.run(name, options.size, options.seed, peers))
        print(views.line(views.cells(results[-1])), flush=True)
    print("", *views.summary(results), sep="\n")

    if options.markdown:
        options.markdown.write_text(views.markdown(results, caption))
    if options.chart:
        views.save_chart(results, caption, options.chart)
    return int(not all(result.agrees for result in results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("CINNJAX_CACHE_DIR", empty_cache)
        sys.exit(main())
