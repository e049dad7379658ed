"""Each kind of fault that the verifier claims to catch, next to the sound program that it differs from."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from cinnjax import pipeline
from cinnjax.errors import CompileError
from cinnjax.fusion import nest as nesting
from cinnjax.ir import graph as g
from cinnjax.ir.combiners import simple
from cinnjax.ir.dtypes import I32
from cinnjax.ir.expr import axis
from cinnjax.ir.folding import TRUE
from cinnjax.ir.gpu import Barrier
from cinnjax.ir.index import from_integer
from cinnjax.ir.loops import Alloc, Binding, Fold, For, If, Program, Store
from cinnjax.ir.stages import Choice, Repeat, Stage, StagedProgram
from cinnjax.ir.verify import verify
from cinnjax.transforms.double_buffer import final_copies
from tests.fusion.programs import one_array_for_two_carries
from tests.support import compiled, whole_numbers
from tests.transforms.interpreter import as_program
from tests.transforms.programs import ORDERED, PARALLEL, REDUCTION, SERIAL, X, anywhere, array, fold, number

i, j, lane, long = axis(10), axis(3), axis(4), axis(10**6)
Y, T, LONG = array(10), array(10, "t"), array(10**6, "long")


def each(cases):
    return pytest.mark.parametrize("sound, faulty, message", cases.values(), ids=cases)


def assert_tells_apart(sound, faulty, message):
    verify(sound)
    with pytest.raises(CompileError, match=message):
        verify(faulty)


def varied(build, sound, faulty, message):
    return build(sound), build(faulty), message


def over(axis, *body, dependence=PARALLEL, **fields):
    return For(axis, body, dependence, **fields)


# Loops


def masked(limit):
    at = j * 4 + lane
    return [over(lane, over(j, If(at < limit, (Store(Y[at], X[at]),))), binding=Binding.LANES)]


def otherwise(limit):
    return [over(i, If(i >= limit, (), (Store(Y[i + 2], X[i]),)))]


def spans(length):
    wide = axis(16)
    return [over(j, over(wide, Store(Y[wide], X[0]), span=(j * 3, j * 3 + length)), dependence=SERIAL)]


def filled(count, *then):
    first = axis(count)
    return [Alloc(T), over(first, Store(T[first], X[first])), *then]


def carried(lag):
    return [Alloc(T), Store(T[0], X[0]), over(j, Store(T[j + 1], T[j + lag] + 1), dependence=SERIAL)]


def copied_by_columns(step):
    """Half of the array has values, and one of its columns at a time is copied."""
    half, column, five, two = axis(5), array(2, "column"), axis(5), axis(2)
    copy = over(two, Store(column[two], T[two * 5 + five] + step))
    return [Alloc(T), over(half, Store(T[half], X[half])), over(five, Alloc(column), copy)]


def claiming(*body):
    return lambda dependence: [over(i, *body, dependence=dependence)]


USE = over(i, Store(Y[i], T[i] + 1))
SET = Store(T[0], X[0])
UNMERGEABLE = Fold((Y[0],), (X[i],), replace(simple("add", I32), merge=None))
OUTSIDE, UNWRITTEN = "reaches outside", "where nothing has been written"

LOOPS = {
    "a write past the end": varied(lambda n: [over(i, Store(Y[i + n], X[i]))], 0, 1, OUTSIDE),
    "work on a part that a copy may pass over": varied(copied_by_columns, 0, 1, UNWRITTEN),
    "a read before the start": varied(lambda n: [over(i, Store(Y[i], X[i - n]))], 0, 1, OUTSIDE),
    "the last of a million trips": varied(lambda n: [over(long, Store(LONG[long + n], X[0]))], 0, 1, OUTSIDE),
    "an index from an array": varied(
        lambda at: [Store(Y[0], X[at])], anywhere(0, 9), from_integer(X[0]), OUTSIDE
    ),
    "a mask that is too wide": varied(masked, 10, 11, OUTSIDE),
    "the other arm of a mask": varied(otherwise, 8, 9, OUTSIDE),
    "a span that is too long": varied(spans, 4, 5, OUTSIDE),
    "a read of nothing": (filled(10, USE), [Alloc(T), USE], UNWRITTEN),
    "a read of too much": (filled(10, USE), filled(9, USE), UNWRITTEN),
    "a read after a new allocation": (filled(10, USE), filled(10, Alloc(T), USE), UNWRITTEN),
    "a fold with no start": ([Alloc(T), SET, fold(T[0], X[1])], [Alloc(T), fold(T[0], X[1])], UNWRITTEN),
    "a read of a later trip's value": varied(carried, 0, 2, UNWRITTEN),
    "parallel trips that write one element": varied(
        claiming(Store(Y[i // 2], X[i])), ORDERED, PARALLEL, "is parallel"
    ),
    "parallel trips that read another's": varied(
        claiming(Store(Y[i], Y[9 - i] + 1)), SERIAL, PARALLEL, "is parallel"
    ),
    "parallel trips that fold": varied(claiming(fold(Y[0], X[i])), REDUCTION, PARALLEL, "is parallel"),
    "parallel trips that scatter": varied(
        claiming(Store(Y[anywhere(i, 10)], X[i])), ORDERED, PARALLEL, "is parallel"
    ),
    "a reduction that stores": varied(claiming(Store(Y[0], X[i])), ORDERED, REDUCTION, "is reduction"),
    "a reduction with no merge": varied(claiming(UNMERGEABLE), ORDERED, REDUCTION, "is reduction"),
    "a reduction that reads its total": varied(
        claiming(fold(Y[0], X[i]), Store(T[i], Y[0])), SERIAL, REDUCTION, "is reduction"
    ),
    "an ordered loop that reads its writes": varied(
        claiming(Store(Y[0], Y[0] * X[i])), SERIAL, ORDERED, "is ordered"
    ),
    "chunks that overlap": varied(
        lambda n: [over(j, over(lane, Store(LONG[j * n + lane], X[0])), binding=Binding.CHUNKS)],
        4,
        3,
        "is parallel",
    ),
    "a barrier, which is no write": (
        [over(i, Barrier(32, (Y,)), Store(T[i], Y[0]))],
        [over(i, Barrier(32, (Y,)), Store(T[i], Y[0]), Store(Y[0], X[i]))],
        "is parallel",
    ),
    "a use before the allocation": ([Alloc(T), SET], [SET, Alloc(T)], "outside its allocation"),
    "a use after the allocation": (
        [over(j, Alloc(T), SET)],
        [over(j, Alloc(T)), SET],
        "outside its allocation",
    ),
    "a variable after its loop": varied(
        lambda at: [over(i, Store(Y[i], X[i])), Store(Y[0], X[at])], 0, i, "outside its loop"
    ),
}


@each(LOOPS)
def test_a_fault_in_loops(sound, faulty, message):
    assert_tells_apart(as_program(sound), as_program(faulty), message)


@pytest.mark.parametrize("start, count", [(0, 0), (0, 9), (1, 9)])
def test_an_output_that_is_not_all_written(start, count):
    def writing(start, count):
        at = axis(count)
        return Program((X,), (Y,), ((over(at, Store(Y[at + start], X[at])),) if count else (),))

    assert_tells_apart(writing(0, 10), writing(start, count), "is never written")


def test_an_input_is_written_only_if_it_becomes_an_output():
    program = Program((X,), (X,), ((Store(X[0], X[1]),),))

    assert_tells_apart(program, replace(program, outputs=()), "writes the input")


# The graph

TOP = g.Scope()
INNER, ARM = g.Scope(TOP, 1), g.Scope(TOP, 1)
AT, STATE = g.position(10), array(10, "state")


def graph(*nodes, output=Y):
    return g.Graph(TOP, (X,), nodes, (output,), ((10,),), (None,), (None,))


def compute(result, body, scope=TOP):
    return g.Compute((result,), scope, (10,), body)


def reduce(offset):
    return graph(g.Reduce((Y,), TOP, (i, j), (j,), offset, (number(0),), (X[i + j],), simple("add", I32)))


def update(base=T, offset=j):
    return graph(MAKE, g.Update((Y,), TOP, (10,), base, (j,), (), offset, X[j], TRUE, None))


def looping(*after, scope=INNER, first=T):
    new = array(10, "new")
    loop = g.Loop((Y,), TOP, INNER, j, (g.Carry((10,), STATE, first, new),))
    return graph(MAKE, compute(new, STATE[AT] + X[j], scope), loop, *after)


def branching(second):
    return graph(
        compute(T, X[AT], INNER),
        compute(STATE, X[AT + 1], ARM),
        g.Branch((Y,), TOP, ((10,),), (X[0] < 3,), (INNER, ARM), ((T,), (second,))),
    )


MAKE, MAP = compute(T, X[AT]), compute(Y, T[AT] + 1)
UNDEFINED = "is not defined there"

GRAPHS = {
    "a use before the array is made": (graph(MAKE, MAP), graph(MAP, MAKE), UNDEFINED),
    "an array made twice": (graph(MAKE, MAP), graph(MAKE, MAKE, MAP), "exists already"),
    "an output that nothing makes": (graph(MAKE, MAP), graph(MAKE), UNDEFINED),
    "a read past the end": (graph(MAKE, MAP), graph(MAKE, compute(Y, T[AT + 1])), OUTSIDE),
    "another node's axis": (graph(MAKE, MAP), graph(MAKE, compute(Y, T[i])), UNDEFINED),
    "an update past the end": (update(offset=j + 7), update(offset=j + 8), OUTSIDE),
    "an update of another size": (update(), update(base=X), "another type"),
    "a reduction that leaves elements out": (reduce(i), reduce(i // 2), "one value"),
    "a loop's work done outside it": (looping(), looping(scope=TOP), UNDEFINED),
    "a carry's state after the loop": varied(
        lambda x: looping(compute(array(10), x[AT])), Y, STATE, UNDEFINED
    ),
    "a carry of another size": (looping(), looping(first=X), "another type"),
    "the other arm's array": varied(branching, STATE, T, UNDEFINED),
}


@each(GRAPHS)
def test_a_fault_in_a_graph(sound, faulty, message):
    assert_tells_apart(sound, faulty, message)


# Buffers that share memory


def stage(target, value):
    return Stage({i: PARALLEL}, (Store(target[i], value),), overwrites=(target,))


def staged(*steps):
    return StagedProgram((X,), (Y,), steps, ())


def straight(a, b, c):
    """`a` is needed until `c` is made, and may then hold it."""
    return staged(stage(a, X[i] * 2), stage(b, a[i] + 1), stage(c, a[i] * b[i]), stage(Y, c[i] + 1))


def repeated(a, b, c):
    """Each trip needs `a` again."""
    trip = stage(b, a[i] + c[i]), stage(c, b[i] * 3)
    loop = Repeat(((stage(c, X[i] + 5),), trip, (stage(Y, c[i] + 1),)), (Y,), j, (c,), ())
    return staged(stage(a, X[i] * 2), loop)


def chosen(a, b, c):
    """`a` is needed after the branch."""
    arms = (stage(b, X[i] + 1), stage(c, b[i] * 3)), (stage(c, X[i] + 5),)
    return staged(stage(a, X[i] * 2), Choice(arms, (c,), (X[0] < 3,)), stage(Y, a[i] * c[i]))


@pytest.mark.parametrize("build", [straight, repeated, chosen])
def test_arrays_share_a_buffer_only_if_they_are_never_live_at_once(build):
    a, b, c = (array(10, name) for name in "abc")

    verify(build(a, b, b), before=build(a, b, c))
    with pytest.raises(CompileError, match="needed at once"):
        verify(build(a, a, c), before=build(a, b, c))


# Faults of whole passes


def test_double_buffering_that_takes_the_buffer_of_an_in_place_carry():
    args = [whole_numbers(1031, dtype=np.int32)] * 2
    blind = lambda stages, private, results: final_copies(stages, private, ())

    compiled(one_array_for_two_carries, *args)
    with mock.patch.object(nesting, "final_copies", blind), pytest.raises(CompileError, match='pass "nest"'):
        compiled(one_array_for_two_carries, *args)


@pytest.mark.parametrize("setting", ["1", "0"])
def test_the_driver_names_the_pass_at_fault_if_it_is_asked_to_verify(setting, monkeypatch):
    monkeypatch.setenv("CINNJAX_VERIFY", setting)
    monkeypatch.setattr(pipeline, "unroll_loops", lambda program, policy: program.mapped(lambda body: ()))
    fault = pytest.raises(CompileError, match=r'after the pass "unroll", .* never written')

    with fault if setting == "1" else contextlib.nullcontext():
        assert compiled(lambda x: x + 1, whole_numbers(9)).program.body == ()
