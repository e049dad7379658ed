"""Results as lines of text, as a Markdown page and as a chart."""

import importlib.metadata
import statistics
from collections import defaultdict

import jax

from cinnjax.runtime import machine

HEADINGS = (
    "program",
    "jit ms",
    "fuse ms",
    "speed-up",
    "torch ms",
    "first jit s",
    "first fuse s",
    "temp jit MB",
    "temp fuse MB",
    "of copy",
    "result",
)
_LEGEND = (
    "`torch` is `torch.compile`. `first` is the first call, with its compile. `temp` is temporary memory. "
    "`of copy` is cinnjax's share of the bandwidth of a plain copy that moves as many bytes as the arguments "
    "and results hold; only a memory-bound program can come near 100%. Means are geometric."
)
_NAME_WIDTH = 42


def cells(result):
    jit, fused = result.jit, result.fused
    return (
        result.name,
        f"{jit.median * 1e3:.3f}",
        f"{fused.median * 1e3:.3f}",
        f"{result.speedup:.2f}x",
        "-" if result.torch is None else f"{result.torch * 1e3:.3f}",
        f"{jit.first_call:.2f}",
        f"{fused.first_call:.2f}",
        f"{jit.temporary_bytes / 1e6:.2f}",
        f"{fused.temporary_bytes / 1e6:.2f}",
        "-" if result.copy is None else f"{result.copy / fused.median:.0%}",
        "ok" if result.agrees else "WRONG",
    )


def line(row, headings=HEADINGS):
    name, *figures = row
    padded = (
        figure.rjust(max(7, len(heading))) for figure, heading in zip(figures, headings[1:], strict=True)
    )
    return "  ".join([name.ljust(_NAME_WIDTH), *padded])


def setting(size, peers=()):
    """The hardware and versions that the figures belong to."""
    if jax.default_backend() == "cpu":
        cpu = machine.host()
        hardware = f"CPU {cpu.model}, {cpu.threads} threads, {cpu.vector_bits}-bit vectors"
    else:
        hardware = jax.devices()[0].device_kind
    packages = ["jax", "llvmlite", *peers]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{hardware}; {versions}; size {size:g}"


def summary(results):
    mean = statistics.geometric_mean
    families = defaultdict(list)
    for result in results:
        families[result.name.split("/")[0]].append(result.speedup)
    worst = min(results, key=lambda result: result.speedup)
    lines = [
        f"Speed-up over jax.jit: mean {mean(r.speedup for r in results):.2f}x, "
        f"worst {worst.speedup:.2f}x ({worst.name})",
        "By family: " + ", ".join(f"{family} {mean(ratios):.2f}x" for family, ratios in families.items()),
        f"First call: {mean(r.fused.first_call / r.jit.first_call for r in results):.2f}x jax.jit's time",
        f"Temporary memory in all: {sum(r.fused.temporary_bytes for r in results) / 1e6:.1f} MB, "
        f"against jax.jit's {sum(r.jit.temporary_bytes for r in results) / 1e6:.1f} MB",
        f"Wrong results: {sum(not r.agrees for r in results)} of {len(results)}",
    ]
    if leads := [min(r.jit.median, r.torch) / r.fused.median for r in results if r.torch is not None]:
        lines.append(
            f"Speed-up over the faster of jax.jit and torch.compile, on {len(leads)} programs: "
            f"mean {mean(leads):.2f}x, worst {min(leads):.2f}x"
        )
    return lines


def table(headings, rows):
    rows = [headings, ("---", *["--:"] * (len(headings) - 1)), *rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(results, caption):
    points = "\n".join(f"- {point}" for point in summary(results))
    return f"{caption}\n\n{points}\n\n{table(HEADINGS, map(cells, results))}\n\n{_LEGEND}\n"


def save_chart(results, caption, path):
    """A bar for each program's speed-up, growing from 1x on a logarithmic axis, so that losses point left."""
    from matplotlib.figure import Figure

    ranked = sorted(results, key=lambda result: result.speedup)
    figure = Figure(figsize=(8, 1.3 + 0.18 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [result.name for result in ranked],
        [result.speedup - 1 for result in ranked],
        left=1,
        color=["#2a78b5" if result.speedup >= 1 and result.agrees else "#d1495b" for result in ranked],
    )
    axes.bar_label(
        bars, [f"{r.speedup:.2f}x" if r.agrees else "WRONG" for r in ranked], padding=2, fontsize=7
    )
    if peers := [(r.jit.median / r.torch, r.name) for r in ranked if r.torch is not None]:
        axes.scatter(*zip(*peers, strict=True), marker="|", color="#e08a00", label="torch.compile", zorder=3)
        axes.legend(loc="lower right", frameon=False)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.5 / len(ranked))
    axes.tick_params(labelsize=7)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed-up over jax.jit")
    figure.suptitle(caption, fontsize=8)
    figure.savefig(path)
