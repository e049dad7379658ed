"""Which of a stage's axes make a good outermost loop, judged by the memory that it would move."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from cinnjax.ir.buffers import Buffer, loads
from cinnjax.ir.expr import Expr
from cinnjax.ir.index import linear, step, terms, volume
from cinnjax.ir.loops import Binding, Dependence, For
from cinnjax.ir.stages import Stage
from cinnjax.policy.plan import Chooser

# Memory is taken to move in runs of this many bytes. It is several cache lines, as prefetchers fetch ahead.
_RUN, _LINE = 256, 64

# An order that moves this much more than the best one is never taken, not even to fuse.
_WASTE = 1.5

# What fills no more than this share of the cache is taken to stay there. Of more, ever less does.
_CACHE_SHARE = 1 / 8

# An innermost axis of so few elements holds one item's parts, as of a pixel or a complex number.
_FEW_CHANNELS = 4

# Between equally good orders, the strides in so many of the largest buffers decide.
_TIE_BREAKERS = 4


def footprint(buffer: Buffer, offset: Expr, axes: Collection[Expr]) -> int:
    """The bytes that an access touches as `axes` vary."""
    return min(buffer.size, volume(axis for axis in axes if axis in offset.axes)) * buffer.dtype.bytes


def _moved(buffer: Buffer, offset: Expr, axes: Collection[Expr]) -> float:
    """The bytes in all the runs that an access touches as `axes` vary."""
    run, runs = float(buffer.dtype.bytes), 1
    strides = [(step(offset, a) * buffer.dtype.bytes, a.extent) for a in axes if a in offset.axes]
    for stride, extent in sorted(strides):
        if stride <= max(run, _RUN):
            run += stride * (extent - 1)
        else:
            runs *= extent
    return min(runs * max(run, _RUN), max(buffer.bytes, _RUN))


def _is_scattered(offset: Expr) -> bool:
    """Whether an array gives the place of each single element."""
    return any(weight == 1 and loads([atom]) for atom, weight in terms(offset)[0].items())


def outer_axes(
    chooser: Chooser, stage: Stage, remaining: Sequence[Expr], legal: list[Expr], cache_bytes: int
) -> list[Expr]:
    """Those of the `legal` among the `remaining` axes that are good enough to go outermost, best first."""
    if len(legal) == 1:
        return legal
    axes = {*remaining, *stage.inner_axes}
    accesses = [(buffer, offsets[0]) for buffer, offsets in stage.accesses.items() if offsets[0].axes & axes]
    accesses.sort(key=lambda access: -footprint(access[0], access[1], axes))
    # Where an index from an array points is unknown, and so no reason for any order.
    known = [(b, linear({a: w for a, w in terms(o)[0].items() if not loads([a])})) for b, o in accesses]
    least = sum(_moved(*access, axes) for access in known)
    # To follow such an index takes as long in any order.
    following = sum(_LINE * volume(o.axes & axes) for _, o in accesses if _is_scattered(o))

    # A block of a product was sized to repay reading the other factor again.
    is_product = any(isinstance(stmt, For) and stmt.binding is Binding.PRODUCT for stmt in stage.body)

    def traffic(axis: Expr) -> float:
        if least <= _CACHE_SHARE * cache_bytes or is_product:
            return least
        if 0 < step(accesses[0][1], axis) * axis.extent <= _FEW_CHANNELS:
            return math.inf  # it would only repeat the whole problem for each channel
        each = sum(_moved(*access, axes - {axis}) for access in known)
        missed = min(max(each / cache_bytes - _CACHE_SHARE, 0), 1)
        return least + missed * (each * axis.extent - least)

    traffics = {axis: traffic(axis) + following for axis in legal}
    good = [axis for axis in legal if traffics[axis] <= _WASTE * min(traffics.values())]

    def strides(axis: Expr) -> list[float]:
        return [-step(offset, axis) for _, offset in accesses[:_TIE_BREAKERS]]

    good.sort(key=lambda axis: (stage.axes[axis] >= Dependence.ORDERED, strides(axis)))
    first = legal[chooser.choose("outer_axis", legal.index(good[0]), range(len(legal)))]
    return list(dict.fromkeys([first, *good]))
