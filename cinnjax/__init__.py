"""A fusion compiler for JAX: `@cinnjax.fuse` goes where `@jax.jit` was."""

from cinnjax.api import fuse
from cinnjax.errors import CompileError, FallbackWarning

__all__ = ["CompileError", "FallbackWarning", "fuse"]
__version__ = "0.1.0"
