"""Loop fusion: nests stages into shared loops, one axis at a time from the outside in.

Stages may share a loop if each iteration has its own slice of every buffer that one writes and another uses.
What shares the outermost loop is a kernel. Inside it the same is done again with the axes that remain.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.expr import Expr, axis
from cinnjax.ir.loops import Body, Dependence, For, Stmt, nest, rewritten
from cinnjax.ir.rewrite import substitute
from cinnjax.ir.stages import Stage, dependencies
from cinnjax.policy import nests as policy
from cinnjax.policy.locality import footprint, outer_axes
from cinnjax.policy.plan import Chooser


@dataclass(frozen=True, slots=True, eq=False)
class _Placed:
    """A stage inside some loops. `loops` has the variable of the loop that each of its used axes became."""

    stage: Stage
    loops: dict[Expr, Expr]
    needs_setup: bool = True

    @property
    def remaining(self) -> list[Expr]:
        return [found for found in self.stage.axes if found not in self.loops]

    def footprint(self, buffer: Buffer) -> int:
        return footprint(buffer, self.stage.accesses[buffer][0], [*self.remaining, *self.stage.inner_axes])

    def setup(self) -> Body:
        if not (self.needs_setup and self.stage.setup):
            return ()
        fresh = {a: axis(a.extent) for a in self.remaining if self.stage.axes[a] is Dependence.PARALLEL}
        return nest(fresh.values(), rewritten(self.stage.setup, substitute(self.loops | fresh)))


@dataclass(frozen=True, slots=True)
class _Option:
    """A loop that all of a cluster's stages could share, with the axis that each would give to it.

    `strides` has the stride of the slices that iterations have to themselves, for each buffer where they do.
    `penalty` grows as stages give up their own best order. A loop that `has_long_sum` must stay a reduction,
    as only those are summed in blocks. `sum_bytes` is the size of what its iterations fold into together.
    """

    extent: int
    dependence: Dependence
    axes: dict[int, Expr]
    strides: dict[Buffer, int | None]
    penalty: float
    has_long_sum: bool
    sum_bytes: int


@dataclass(slots=True, eq=False)
class _Cluster:
    """`members` and the stages that come `before` and `after` it, however indirectly, are sets of bits."""

    members: int
    before: int
    after: int
    options: list[_Option]
    written: set[Buffer]
    largest: int
    work: int

    def can_join(self, other: _Cluster) -> bool:
        """Whether nothing else has to run between the two."""
        between = (self.after & other.before) | (other.after & self.before)
        return self is not other and not between & ~(self.members | other.members)

    def absorb(self, other: _Cluster, options: list[_Option]) -> None:
        self.members |= other.members
        self.before = (self.before | other.before) & ~self.members
        self.after = (self.after | other.after) & ~self.members
        self.options, self.largest = options, max(self.largest, other.largest)
        self.written |= other.written
        self.work += other.work


@dataclass(frozen=True, slots=True)
class _Link:
    """Two stages, by position, that use one buffer, and the bytes that a shared loop would keep at hand."""

    first: int
    second: int
    buffer: Buffer
    bytes: float


def fuse_stages(stages: Sequence[Stage], cache_bytes: int, items: int, chooser: Chooser) -> Body:
    """`items` is the number of independent items that the loops around these stages have."""
    return _nest([_Placed(stage, {}) for stage in stages], cache_bytes, items, chooser)


def _nest(placed: Sequence[_Placed], cache_bytes: int, items: int, chooser: Chooser) -> Body:
    if not any(item.remaining for item in placed):
        return _bodies(placed)
    body: list[Stmt] = []
    for cluster in _clusters(placed, cache_bytes, items, chooser):
        if not cluster.options:
            body += _bodies([placed[cluster.members.bit_length() - 1]])
            continue
        option = cluster.options[0]
        variable, inner = axis(option.extent), []
        for n, own in sorted(option.axes.items(), key=lambda item: item[0]):
            item = placed[n]
            if item.stage.axes[own] is not Dependence.PARALLEL:
                body += item.setup()
                item = replace(item, needs_setup=False)
            inner.append(replace(item, loops=item.loops | {own: variable}))
        around = items * (option.extent if option.dependence <= Dependence.REDUCTION else 1)
        body.append(For(variable, _nest(inner, cache_bytes, around, chooser), option.dependence))
    return tuple(body)


def _bodies(placed: Sequence[_Placed]) -> Body:
    body: list[Stmt] = []
    for item in placed:
        body += item.setup()
        body += rewritten(item.stage.body, substitute(item.loops)) if item.loops else item.stage.body
    return tuple(body)


def _clusters(
    placed: Sequence[_Placed], cache_bytes: int, items: int, chooser: Chooser
) -> Iterator[_Cluster]:
    """In an order in which they can run. The largest buffers get the first chance to join their stages."""
    earlier = dependencies([item.stage for item in placed])
    owners = [_single(n, item, cache_bytes, chooser) for n, item in enumerate(placed)]
    for n, cluster in enumerate(owners):
        for m in earlier[n]:
            cluster.before |= owners[m].before | 1 << m
    for n in reversed(range(len(owners))):
        for m in earlier[n]:
            owners[m].after |= owners[n].after | 1 << n

    # A link gets a second chance if other stages lay between its ends, as those may since have joined one.
    clusters, blocked = list(owners), set[_Link]()
    links = sorted(_links(placed, earlier), key=lambda link: -link.bytes)
    for link in itertools.chain(links, (link for link in links if link in blocked)):
        one, other = owners[link.first], owners[link.second]
        if not one.can_join(other):
            blocked.add(link)
            continue
        if not (options := _joint_options(one, other, link, items, chooser)):
            continue
        one.absorb(other, options)
        clusters.remove(other)
        for n in other.options[0].axes:
            owners[n] = one
        for cluster in clusters:
            if cluster.members & one.after:
                cluster.before |= one.before | one.members
            elif cluster.members & one.before:
                cluster.after |= one.after | one.members
    return _in_order(clusters)


def _in_order(clusters: list[_Cluster]) -> Iterator[_Cluster]:
    """Each runs where its last stage was, or earlier if one that has its turn needs it."""
    done = 0
    for cluster in sorted(clusters, key=lambda cluster: cluster.members.bit_length()):
        if missing := (cluster.before | cluster.members) & ~done:
            needed = [cluster] if missing == cluster.members else [c for c in clusters if c.members & missing]
            yield from sorted(needed, key=lambda c: c.before.bit_count())
            done |= missing


def _single(n: int, item: _Placed, cache_bytes: int, chooser: Chooser) -> _Cluster:
    stage, options, largest = item.stage, [], 0
    if remaining := item.remaining:
        largest = max(map(item.footprint, stage.accesses), default=0)
        bound = [own for own in remaining if stage.axes[own] is not Dependence.PARALLEL]
        legal = [own for own in remaining if not (stage.in_order and own in bound[1:])]
        for rank, own in enumerate(outer_axes(chooser, stage, remaining, legal, cache_bytes)):
            strides = {buffer: stage.slice_stride(buffer, own) for buffer in stage.accesses}
            is_sum = stage.axes[own] is Dependence.REDUCTION and stage.is_long_sum
            sums = sum(x.bytes for x in stage.writes) if stage.axes[own] is Dependence.REDUCTION else 0
            penalty = rank * stage.work
            options.append(_Option(own.extent, stage.axes[own], {n: own}, strides, penalty, is_sum, sums))
    return _Cluster(1 << n, 0, 0, options, set(stage.writes), largest, stage.work)


def _links(placed: Sequence[_Placed], earlier: list[dict[int, Buffer]]) -> Iterator[_Link]:
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for n, item in enumerate(placed):
        if not item.remaining:
            continue
        for other, buffer in earlier[n].items():
            yield _Link(other, n, buffer, item.footprint(buffer))
        for buffer in item.stage.reads:
            for other in readers[buffer][-policy.SIBLINGS :]:
                yield _Link(other, n, buffer, item.footprint(buffer) * policy.READ_SHARE)
            readers[buffer].append(n)


def _joint_options(
    one: _Cluster, other: _Cluster, link: _Link, items: int, chooser: Chooser
) -> list[_Option]:
    """The loops that the two may share and that are worth sharing, best first."""
    options, keeps_best = [], False
    larger = max(one, other, key=lambda cluster: cluster.largest)
    for a, b in itertools.product(one.options, other.options):
        is_light = policy.may_bring_sums(items, (a if one.work < other.work else b).sum_bytes, link.bytes)
        if (
            is_light
            and _pays(a, b, link.buffer, items)
            and (joint := _joined(a, b, one.written, other.written))
        ):
            options.append(joint)
            keeps_best |= larger.options[0] is a or larger.options[0] is b
    if not options or not policy.fuses(chooser, keeps_best, link.bytes, larger.largest):
        return []
    return sorted(options, key=lambda option: option.penalty)


def _pays(a: _Option, b: _Option, link: Buffer, items: int) -> bool:
    """Both must go through the buffer in step, and neither may lose its only chance of lanes."""
    in_step = a.strides[link] is not None and a.strides[link] == b.strides[link]
    serialises = min(a.dependence, b.dependence) < Dependence.ORDERED <= max(a.dependence, b.dependence)
    return in_step and (policy.may_serialise(items) or not serialises)


def _joined(a: _Option, b: _Option, *written: set[Buffer]) -> _Option | None:
    """The two loops as one, if each iteration then has its own slice of what passes between them."""
    dependence, has_long_sum = max(a.dependence, b.dependence), a.has_long_sum or b.has_long_sum
    if a.extent != b.extent or (has_long_sum and dependence is not Dependence.REDUCTION):
        return None
    unlike = [
        x for x in a.strides.keys() & b.strides.keys() if not a.strides[x] or a.strides[x] != b.strides[x]
    ]
    if any(not buffers.isdisjoint(unlike) for buffers in written):
        return None
    strides = a.strides | b.strides | dict.fromkeys(unlike)
    penalty, sum_bytes = a.penalty + b.penalty, a.sum_bytes + b.sum_bytes
    return _Option(a.extent, dependence, a.axes | b.axes, strides, penalty, has_long_sum, sum_bytes)
