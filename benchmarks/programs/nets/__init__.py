"""Neural networks at the widths that people run on a CPU, with random weights.

`size` scales the depth or the batch, never a width.
"""

from benchmarks.programs.nets import language, perceptrons, vision

__all__ = ["language", "perceptrons", "vision"]
