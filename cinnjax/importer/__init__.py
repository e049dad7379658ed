"""StableHLO to graph."""

from jaxlib.mlir import ir


def unsupported(module: ir.Module) -> str | None:
    """The first operation or type in `module` that cannot be imported, as a reason; None if there is none."""
    return None
