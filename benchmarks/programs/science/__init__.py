"""Simulation and inference jobs, as the users of each library write them."""

from benchmarks.programs.science import equations, inference, robots

__all__ = ["equations", "inference", "robots"]
