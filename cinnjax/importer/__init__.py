"""StableHLO to graph. Each of the rule modules fills `RULES` with the operations of one family."""

import math

from jaxlib.mlir import ir

from cinnjax.errors import Declined
from cinnjax.importer import control, convolutions, maps, reductions, sorting, updates, views, windows
from cinnjax.importer.builder import RULES, Builder, Tensor
from cinnjax.importer.reader import read
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.graph import Graph

__all__ = [
    "RULES",
    "control",
    "convolutions",
    "import_module",
    "maps",
    "reductions",
    "sorting",
    "unsupported",
    "updates",
    "views",
    "windows",
]


def import_module(module: ir.Module) -> Graph:
    """Raises `Declined` on an operation or type that has no rule."""
    main = read(module)
    for op in main.walk():
        if op.name not in RULES:
            target = f" to {op['call_target_name']}" if op.name == "custom_call" else ""
            raise Declined(f"{op.raw.name}{target} is not supported")
    b = Builder()
    inputs = [
        Tensor(Buffer(x.dtype, math.prod(x.shape), f"in{n}"), x.shape) for n, x in enumerate(main.params)
    ]
    outputs = b.run(main, inputs)
    return Graph(
        b.scope,
        tuple(x.buffer for x in inputs),
        tuple(x.shape for x in inputs),
        tuple(b.nodes),
        tuple(x.buffer for x in outputs),
        tuple(x.shape for x in outputs),
    )


def unsupported(module: ir.Module) -> str | None:
    """Why `module` cannot be imported; None if it can."""
    try:
        import_module(module)
    except Declined as reason:
        return str(reason)
    return None
