"""Times the networks on the CPU against `jax.jit`, the machine's limits, PyTorch and onnxruntime.

    python -m benchmarks.nets                 every network
    python -m benchmarks.nets decode resnet   those whose names contain a word

`of peak` is cinnjax's share of the rate of XLA's large product, in the type of the network's products.
`of memory` is its share of the memory's bandwidth, if it reads each argument and writes each result once.
A network is limited by one of the two. `torch` is eager PyTorch, and `onnx` is onnxruntime, where the `peers`
extra is installed; their results must agree with ours. Exits with 1 if one of ours differs from jax.jit's.
"""

import argparse
import collections
import functools
import importlib
import importlib.util
import os
import statistics
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

import cinnjax
from benchmarks import measure, programs, views
from benchmarks.__main__ import check_options
from cinnjax.frontend.flatten import flatten
from cinnjax.jax_ir import catalogue, jaxprs
from cinnjax.options import Options
from cinnjax.report import roofline
from cinnjax.report.benchmark import Benchmark

HEADINGS = (
    "program",
    "jit ms",
    "fuse ms",
    "speed-up",
    "temp jit MB",
    "temp fuse MB",
    "of peak",
    "of memory",
    "torch ms",
    "onnx ms",
    "result",
)

# The modules that each peer needs.
_PEERS = {"torch": ["torch"], "onnxruntime": ["torch", "onnxruntime", "onnxscript"]}

# PyTorch's norms and attention round to bfloat16 in fewer places than JAX's formulas do.
_PEER_TOLERANCE = measure.TOLERANCE | {"bfloat16": 3e-2}

_product_rate = functools.cache(roofline.product_rate)


@dataclass(frozen=True)
class Result:
    """The least times that the products and the memory allow, and each peer's, are in seconds."""

    name: str
    timed: Benchmark
    product_seconds: float
    memory_seconds: float
    peers: dict[str, float]
    agrees: bool

    def cells(self):
        jit, fused = self.timed.jit, self.timed.fused
        return (
            self.name,
            *(f"{side.median * 1e3:.2f}" for side in (jit, fused)),
            f"{self.timed.speedup:.2f}x",
            *(f"{side.temporary_bytes / 1e6:.1f}" for side in (jit, fused)),
            *(f"{least / fused.median:.0%}" for least in (self.product_seconds, self.memory_seconds)),
            *(f"{self.peers[peer] * 1e3:.2f}" if peer in self.peers else "-" for peer in _PEERS),
            "ok" if self.agrees else "WRONG",
        )


def product_operations(eqns, trips=1):
    """Those of the products and convolutions in a flat program, by the type of their operands."""
    counts = collections.Counter()
    for eqn in eqns:
        if eqn.primitive.name in catalogue.PRODUCTS:
            counts[jaxprs.dtype(eqn.invars[0])] += trips * roofline.flops(eqn)
        for _, body in jaxprs.bodies(eqn):
            counts += product_operations(body.eqns, trips * eqn.params.get("length", 1))
    return counts


def run(name, size, peers):
    with programs.built(name, size) as (fn, args):
        race, timed = measure.raced(fn, args)
        operations = product_operations(flatten(jax.make_jaxpr(fn)(*args), Options(), "cpu").eqns)
        return Result(
            name,
            timed,
            sum(count / _product_rate(dtype) for dtype, count in operations.items()),
            measure.bytes_held(args, race.fused.result) / roofline.peak().bandwidth,
            dict(_time_peers(name, args, race.fused.result, peers)) if peers else {},
            measure.agree(race.fused.result, race.jit.result),
        )


def _time_peers(name, args, ours, peers):
    from benchmarks import network_peers, torch_peer

    for peer, known, make_call, to_numpy in [
        ("torch", network_peers.PEERS, network_peers.torch_call, torch_peer.to_numpy),
        ("onnxruntime", network_peers.EXPORTED, network_peers.onnxruntime_call, list),
    ]:
        if peer in peers and name in known:
            call, tolerance = make_call(name, args), _PEER_TOLERANCE[jax.tree.leaves(ours)[0].dtype.name]
            yield peer, measure.peer_seconds(f"{name} in {peer}", call, to_numpy, ours, tolerance, budget=1)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.nets", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""], help="run the networks whose names contain one")
    parser.add_argument("--size", type=float, default=1, help="scale the depth or the batch by this factor")
    parser.add_argument("--no-peers", action="store_true", help="leave PyTorch and onnxruntime out")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also save the table")
    options = parser.parse_args(arguments)
    if missing := programs.missing_libraries("nets"):
        parser.error(f"the networks need {', '.join(missing)}, which the `nets` extra installs")
    check_options(parser, options, ["nets"], options.markdown)

    found = [peer for peer, modules in _PEERS.items() if all(map(importlib.util.find_spec, modules))]
    peers = [] if options.no_peers else found
    warnings.filterwarnings("error", category=cinnjax.FallbackWarning)
    rate, bandwidth = _product_rate(np.dtype("float32")) / 1e9, roofline.peak().bandwidth / 1e9
    caption = f"{views.setting(options.size, peers)}; {rate:.0f} GFLOP/s in float32, {bandwidth:.1f} GB/s"
    print(caption, views.line(HEADINGS, HEADINGS), sep="\n")
    results = []
    for name in programs.names(options.words, ["nets"]):
        results.append(run(name, options.size, peers))
        print(views.line(results[-1].cells(), HEADINGS), flush=True)
    ratios = [result.timed.speedup for result in results]
    summary = f"Speed-up over jax.jit: median {statistics.median(ratios):.2f}x, worst {min(ratios):.2f}x"
    print("", summary, sep="\n")
    if options.markdown:
        table = views.table(HEADINGS, [result.cells() for result in results])
        options.markdown.write_text(f"{caption}\n\n{summary}\n\n{table}\n")
    return int(not all(result.agrees for result in results))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("CINNJAX_CACHE_DIR", empty_cache)
        sys.exit(main())
