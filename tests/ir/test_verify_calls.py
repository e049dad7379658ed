"""The verifier sees the slices of a call as it sees any other access."""

import pytest

from cinnjax.errors import CompileError
from cinnjax.ir.buffers import Buffer
from cinnjax.ir.dtypes import I32
from cinnjax.ir.expr import axis
from cinnjax.ir.loops import Binding, For, Invoke, Program
from cinnjax.ir.routines import Array, Intent, Routine
from cinnjax.ir.verify import verify

X, Y, UNSET = (Buffer(I32, 12) for _ in range(3))
row, e, f = axis(3), axis(4), axis(4)
COPY = Routine("copy", (Array(Intent.IN, I32, (4,)), Array(Intent.OUT, I32, (4,))), 1)


def program(source=X[row * 4 + e], target=Y[row * 4 + f], binding=Binding.CHUNKS):
    return Program((X,), (Y,), ((For(row, (Invoke(COPY, (source, target), (e, f)),), binding=binding),),))


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"source": X[row * 4 + e + 1]}, "reaches outside"),
        ({"source": X[e * 3 + row]}, "not the contiguous array"),
        ({"source": UNSET[row * 4 + e]}, "nothing has been written"),
        ({"target": Y[row * 3 + f]}, "trips meet"),
        ({"binding": Binding.LANES}, "from the lanes"),
    ],
)
def test_a_faulty_call_is_told_from_a_sound_one(fault, message):
    verify(program())
    with pytest.raises(CompileError, match=message):
        verify(program(**fault))
