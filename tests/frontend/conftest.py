import pytest

from cinnjax.policy.offload.rates import RATES
from tests.frontend.helpers import BACK_HALVES


@pytest.fixture(params=BACK_HALVES)
def back_half(request):
    """Runs a test twice, so that a failure shows which half is at fault."""
    with BACK_HALVES[request.param]():
        yield


@pytest.fixture
def slow_products(monkeypatch):
    """XLA is a fifth quicker at large products, as it may be on some processor."""
    monkeypatch.setitem(RATES, "tiled_multiply", (1.2 * RATES["routine_multiply"][1], 0))
