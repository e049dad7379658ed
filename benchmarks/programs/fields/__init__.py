"""Everyday programs of many fields, on awkward shapes, written with no thought for any compiler."""

from benchmarks.programs.fields import finance, graphs, molecules, optimisers, reinforcement, signals, vision

__all__ = ["finance", "graphs", "molecules", "optimisers", "reinforcement", "signals", "vision"]
