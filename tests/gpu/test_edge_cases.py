"""Every edge case of the numeric contract, and what the fuzzer once found, on the emulated GPU."""

import zlib

import pytest

from tests import (
    test_edge_cases_numerics,
    test_edge_cases_operators,
    test_edge_cases_shapes,
    test_edge_cases_state,
)
from tests.fuzz import test_found
from tests.gpu.emulated import variously_emulated

# These are about the CPU's threads and cache.
_CPU_ONLY = (
    "test_concurrent_odd_width_reductions_repeat_exactly",
    "test_fork_and_a_cache_filled_with_another_core_count",
)

for module in (
    test_edge_cases_numerics,
    test_edge_cases_operators,
    test_edge_cases_shapes,
    test_edge_cases_state,
    test_found,
):
    globals().update(
        {name: x for name, x in vars(module).items() if name.startswith("test_") and name not in _CPU_ONLY}
    )


@pytest.fixture(autouse=True)
def on_the_emulator(request):
    with variously_emulated(zlib.crc32(request.node.name.encode())):
        yield
