"""StableHLO to graph. Each of the rule modules fills `RULES` with the operations of one family."""

import math

from jaxlib.mlir import ir

from cinnjax.errors import Declined
from cinnjax.importer import control, convolutions, lapack, maps, reductions, sorting, updates, views, windows
from cinnjax.importer.builder import RULES, Builder, Tensor
from cinnjax.importer.complexes import apart, together, without_complex
from cinnjax.importer.deferred import build_deferred
from cinnjax.importer.reader import read
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.graph import Graph
from cinnjax.policy.plan import Chooser

__all__ = [
    "RULES",
    "control",
    "convolutions",
    "import_module",
    "lapack",
    "maps",
    "reductions",
    "sorting",
    "unsupported",
    "updates",
    "views",
    "windows",
]


def import_module(module: ir.Module, chooser: Chooser, is_cpu: bool = True) -> Graph:
    """Raises `Declined` on an operation or type that has no rule. Only a CPU's graph calls C functions."""
    given = read(module)
    main = without_complex(given)
    for op in main.walk():
        if op.name not in RULES:
            raise Declined(f"{op.raw.name} is not supported")
    b, inputs, arguments = Builder(chooser, is_cpu), list[Buffer](), list[Tensor]()
    for n, value in enumerate(given.params):
        shape = (*value.shape, 2) if value.is_complex else value.shape
        x = Tensor(Buffer(value.dtype, math.prod(shape), f"in{n}"), shape)
        inputs.append(x.buffer)
        arguments += apart(b, x) if value.is_complex else [x]
    parts = iter(b.run(main, arguments))
    outputs = [together(b, next(parts), next(parts)) if x.is_complex else next(parts) for x in given.yields]
    build_deferred(b, [x.buffer for x in outputs])
    return Graph(
        b.scope,
        tuple(inputs),
        tuple(b.nodes),
        tuple(x.buffer for x in outputs),
        tuple(x.shape for x in outputs),
        tuple((x.dtype, x.shape, x.is_complex) for x in given.params),
        tuple((x.dtype, x.shape, x.is_complex) for x in given.yields),
        origins=b.origins,
    )


def unsupported(module: ir.Module, is_cpu: bool = True) -> str | None:
    """Why `module` cannot be imported; None if it can."""
    try:
        import_module(module, Chooser(), is_cpu)
    except Declined as reason:
        return str(reason)
    return None
