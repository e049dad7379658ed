"""Routines in LLVM IR that build on a library's sort of signed integers, `sort(start, count, null)`.

    cinnjax_sort_i32(pool, sort, data, spare, length)       sorts pieces on several threads, and merges them
    cinnjax_select_i32(sort, data, length, windows, count)  puts only some ranks in their places
    cinnjax_refine(sort, data, length, digits, count, bits) breaks the ties of sorted words by further digits

Their loops and slices depend on the data and on the threads, which the loop IR cannot express. What they
leave at the wanted ranks depends on neither.
"""

from __future__ import annotations

import functools

from cinnjax.runtime.sorting import merging, refining, selecting

EXPORTS = ("cinnjax_refine", *(f"cinnjax_{name}_i{bits}" for name in ("sort", "select") for bits in (32, 64)))


@functools.cache
def source() -> str:
    """The module that defines `EXPORTS`."""
    return merging.source() + selecting.source() + refining.SOURCE
