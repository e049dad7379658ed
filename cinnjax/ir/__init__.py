"""The compiler's intermediate forms: expressions, the array graph and the loop IR."""

# Their rules must be in place before the first expression is built, or equal values would differ in form.
from cinnjax.ir import folding, index

__all__ = ["folding", "index"]
