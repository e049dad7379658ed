"""Loops come apart and together only where each iteration needs no other's results."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from cinnjax.ir.expr import axis, const
from cinnjax.ir.loops import (
    Alloc,
    For,
    Store,
    allocated,
)
from cinnjax.transforms.distribute import can_distribute, cut, distribute, fuse
from tests.transforms.interpreter import assert_equivalent
from tests.transforms.programs import (
    ORDERED,
    PARALLEL,
    REDUCTION,
    SERIAL,
    X,
    any_loops,
    array,
    counting,
    fold,
    refused,
    seeded,
)


@seeded
@given(any_loops(PARALLEL))
def test_a_parallel_loop_comes_apart_and_together_again(loop):
    (first, *_), y = [buffer for buffer in loop.writes if buffer.size == loop.trips] or [X], array(loop.trips)
    loop = replace(loop, body=(*loop.body, Store(y[loop.axis], first[loop.axis] * 5)))
    if allocated(loop.body):
        with refused():
            distribute(loop)
        return

    apart = distribute(loop)

    assert len(apart) == len(loop.body)
    assert_equivalent([loop], apart)
    assert_equivalent([loop], [fuse(apart)])


@seeded
@given(st.integers(3, 12), st.integers(0, 2), st.booleans())
def test_loops_fuse_only_if_they_meet_in_the_same_iteration(extent, shift, reader_is_first):
    i, j, y, z = axis(extent), axis(extent), array(extent), array(extent)
    body = [For(i, (Store(y[i], X[i] + 20),)), For(j, (Store(z[j], y[(j + shift) % extent]),))]
    body = body[::-1] if reader_is_first else body

    fused = fuse(body)

    assert (fused is None) == (shift > 0)
    assert_equivalent(body, [fused] if fused else body)


@seeded
@given(any_loops(ORDERED, SERIAL))
def test_a_loop_that_has_an_order_stays_whole_and_alone(loop):
    assert not can_distribute(loop) and fuse([counting(loop.trips), loop]) is None
    with refused():
        distribute(loop)


def test_only_the_parts_of_a_reduction_that_fold_stay_reductions():
    i, y, total = axis(5), array(5), array(1)
    loop = For(i, (Store(y[i], X[i] + 3), fold(total[0], y[i])), REDUCTION)

    apart = distribute(loop)

    assert [part.dependence for part in apart] == [PARALLEL, REDUCTION] and fuse(apart) is None
    assert_equivalent([loop], apart)


def test_parts_that_share_one_element_stay_together():
    i, y, t = axis(5), array(5), array(1)
    with refused():
        distribute(For(i, (Store(t[0], X[i]), Store(y[i], t[0]))))


def test_only_whole_loops_of_one_length_fuse():
    assert fuse([counting(4), counting(5)]) is None
    assert fuse([counting(4), Store(array(1)[0], X[0])]) is None
    assert fuse([counting(4), replace(counting(8), span=(const(4), const(8)))]) is None


@seeded
@given(any_loops(PARALLEL), st.integers(0, 3))
def test_a_cut_gives_each_iteration_its_own_slice_of_a_temporary(loop, count):
    held, y = array(1), array(loop.trips)
    first, last = Store(held[0], X[loop.axis] * 3), Store(y[loop.axis], held[0] + 1)
    loop = replace(loop, body=(Alloc(held), first, *loop.body, last))

    assert_equivalent([loop], cut(loop, 1))
    assert_equivalent([loop], cut(loop, count) or [loop])


def test_a_loop_that_reads_later_iterations_is_not_cut():
    i, y, z = axis(5), array(5), array(5)
    assert cut(For(i, (Store(y[i], X[i]), Store(z[i], y[4 - i]))), 1) is None
