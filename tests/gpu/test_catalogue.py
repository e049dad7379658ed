"""The catalogue of operations on the emulated GPU. Where ptxas is at hand, it checks a third of them too."""

import pytest

from tests.gpu.emulated import variously_emulated
from tests.gpu.ptxas import PTXAS, assemble
from tests.ops import cinn
from tests.ops.test_catalogue import batches, check

BATCHES = dict(batches()) | {f"cinn: {case.name}": [case] for case in cinn.OPERATORS}


@pytest.mark.parametrize("turn, name", list(enumerate(BATCHES)), ids=list(BATCHES))
def test_operations(turn, name):
    with variously_emulated(turn) as record:
        check(BATCHES[name])

    assert record.launches > 0
    for kernel in record.kernels if PTXAS and turn % 3 == 0 else ():
        assemble(kernel.ptx, "sm_80", "-O0")
