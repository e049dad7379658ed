import pytest

from tests.frontend.helpers import BACK_HALVES


@pytest.fixture(params=BACK_HALVES)
def back_half(request):
    """Runs a test twice, so that a failure shows which half is at fault."""
    with BACK_HALVES[request.param]():
        yield
