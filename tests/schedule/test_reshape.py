"""Steps that reshape loops store the same elements in the same order."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import I32
from cinnjax.ir.expr import axis, const, walk
from cinnjax.ir.index import clamp
from cinnjax.ir.loops import For, If, Kind, Store, statements
from cinnjax.schedule import reshape
from cinnjax.schedule.lanes import Tiling, in_lanes
from tests.ir.evaluate import evaluate

OUT = Buffer(I32, 1 << 20)
extents, factors = st.integers(2, 70), st.integers(1, 17)
seeded = settings(derandomize=True, deadline=None, database=None)


def store(offset):
    return (Store(OUT[offset], const(0, I32)),)


def stores(body, axes=None):
    """The offset of each store that runs, in order."""
    axes, found = axes or {}, []
    for stmt in body:
        if isinstance(stmt, For):
            values = range(*(evaluate(bound, axes) for bound in stmt.bounds))
            assert 0 < len(values) <= stmt.trips and 0 <= values[0] <= values[-1] < stmt.axis.extent
            found += [offset for value in values for offset in stores(stmt.body, axes | {stmt.axis: value})]
        elif isinstance(stmt, If):
            found += stores(stmt.then if evaluate(stmt.condition, axes) else stmt.otherwise, axes)
        else:
            found.append(evaluate(stmt.target.args[0], axes))
    return found


def counting(extent):
    i = axis(extent)
    return For(i, store(i * 3 + 1))


def in_blocks(loop, size, finish=lambda inner: (inner,)):
    outer, inner = reshape.blocks(loop, size)
    return (replace(outer, body=finish(inner)),)


@seeded
@given(extents, st.sets(st.integers(0, 70)))
def test_pieces(extent, cuts):
    loop = counting(extent)

    assert stores(reshape.pieces(loop, sorted(cut for cut in cuts if cut <= extent))) == stores([loop])
    assert stores(reshape.unroll(loop)) == stores([loop])


@seeded
@given(extents, factors, factors)
def test_blocks_and_blocks_of_blocks(extent, size, inner_size):
    loop = counting(extent)

    assert stores(in_blocks(loop, size)) == stores([loop])
    assert stores(in_blocks(loop, size, lambda inner: in_blocks(inner, inner_size))) == stores([loop])


@seeded
@given(extents, factors, st.integers(0, 40), st.integers(1, 3))
def test_two_loops_collapse_always_but_coalesce_only_without_division(rows, columns, pitch, step):
    i, j = axis(rows), axis(columns + 1)
    for offset in (i * pitch + j * step, (i * j.extent + j) * step):
        inner = For(j, store(offset))
        outer = For(i, (inner,))
        (coalesced,) = reshape.coalesce(outer)

        assert stores([reshape.collapse(outer, inner)]) == stores([coalesced]) == stores([outer])
        assert not {"floordiv", "mod"} & {node.op for stmt in statements([coalesced]) for node in stmt.nodes}
    assert coalesced.trips == rows * j.extent


@seeded
@given(extents, st.integers(-20, 20), st.sampled_from([1, 2, 3, -1, -2]), extents)
def test_a_loop_cut_at_its_breakpoints_has_no_clamp_left(extent, shift, step, length):
    i = axis(extent)
    loop = For(i, store(clamp(i * step + shift, 0, length)))

    cut = reshape.pieces(loop, reshape.breakpoints(loop))

    assert stores(cut) == stores([loop])
    assert "clamp" not in {node.op for stmt in statements(cut) for node in walk(stmt.operands)}


@seeded
@given(st.integers(2, 200), st.sampled_from([4, 16, 48]), st.booleans(), st.integers(1, 3))
def test_lanes_cover_each_iteration_once(extent, lanes, own_tail, tiles_per_block):
    loop = counting(extent)
    tiled = lambda loop: in_lanes(loop, Tiling(lanes, 4, own_tail), lambda loop: loop.body)

    assert [stmt.kind for stmt in tiled(loop)] == [Kind.LANES]
    assert sorted(stores(tiled(loop))) == stores([loop])
    assert sorted(stores(in_blocks(loop, lanes * tiles_per_block, tiled))) == stores([loop])
