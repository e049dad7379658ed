"""Compiles programs for an H100 with XLA's real GPU compiler and no device, and counts launches and bytes.

    python -m benchmarks.gpu_launches [WORD ...] [--size 16]

It needs the jax-cuda13-plugin wheel of the installed JAX, and prints a table in Markdown. Nothing is timed.
"""

import argparse
import contextlib
import functools
import importlib.util
import math
import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
from jax.experimental import topologies

import cinnjax
from benchmarks import programs
from cinnjax.runtime import gpu

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))

_on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "async-done"}


@dataclass
class Count:
    """Launches outside loops, and the bytes of their operands and results. The bodies of loops count once."""

    launches: int = 0
    bytes: int = 0
    loops: int = 0
    launches_in_loops: int = 0
    ours: int = 0

    def __str__(self):
        return f"{self.launches}" + f" + {self.launches_in_loops} a trip" * bool(self.loops)


@functools.cache
def h100():
    jax.devices()  # finds the plugins
    description = Path(__file__).with_name("gpu_h100.txtpb").read_text()
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1").devices[
        0
    ]


@contextlib.contextmanager
def as_if_tested():
    """With no device there can be no self-test, and every group would go to XLA."""
    with mock.patch.object(gpu, "devices", list), mock.patch.object(gpu, "unfit", lambda cards: None):
        yield


def count(function, *args):
    """`function` is jitted or fused."""
    place = _on_one_device(h100())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), args)
    with as_if_tested():
        text = function.lower(*shapes).compile().as_text()
    computations = _COMPUTATION.findall(text)
    bodies, total = {name: body for _, name, body in computations}, Count()

    def visit(body, in_loop):
        instructions = _INSTRUCTION.findall(body)
        sizes = {name: _bytes(shape) for name, shape, *_ in instructions}
        for name, _, opcode, operands, rest in instructions:
            if opcode in ("while", "conditional", "call", "async-start"):
                total.loops += opcode == "while"
                for callee in set(re.findall(r"%([\w.-]+)", rest)) & bodies.keys():
                    visit(bodies[callee], in_loop or opcode == "while")
            elif opcode not in _NO_LAUNCH:
                total.ours += "xla.gpu.ptx" in rest
                total.launches_in_loops += in_loop
                total.launches += not in_loop
                moved = sizes[name] + sum(sizes[x] for x in set(re.findall(r"%([\w.-]+)", operands)))
                total.bytes += moved * (not in_loop)

    visit(next(body for entry, _, body in computations if entry), False)
    return total


def _bytes(shape):
    return sum(
        max(1, int(bits or 8) // 8) * math.prod(map(int, filter(None, extents.split(","))))
        for bits, extents in re.findall(r"[a-z](\d*)\[([\d,]*)\]", shape)
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_launches", description=__doc__)
    parser.add_argument("words", nargs="*", default=["rows/", "reduce/", "loops/"])
    parser.add_argument("--size", type=float, default=16, help="scale the inputs by this factor")
    options = parser.parse_args()
    if not HAS_PLUGIN:
        parser.error(f"it needs JAX's CUDA plugin: pip install jax-cuda13-plugin=={jax.__version__}")
    print(
        "| Program | XLA's launches | Ours | XLA's MB | Our MB | `auto` takes it |\n|---|--:|--:|--:|--:|---|"
    )
    for name in programs.names(options.words):
        with programs.built(name, options.size) as (fn, args):
            xla, ours = count(jax.jit(fn), *args), count(cinnjax.fuse(fn, backend="native"), *args)
            with as_if_tested():
                lowered = cinnjax.fuse(fn).trace(*args).lower(lowering_platforms=("cuda",))
        megabytes = [f"{side.bytes / 1e6:.1f}" + " + loop" * bool(side.loops) for side in (xla, ours)]
        taken = "yes" if "xla.gpu.ptx" in lowered.as_text() else "no"
        print("|", " | ".join(map(str, [name, xla, ours, *megabytes, taken])), "|", flush=True)


if __name__ == "__main__":
    main()
