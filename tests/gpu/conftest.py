import jax
import pytest


@pytest.fixture(autouse=True)
def cpu_is_the_default():
    if jax.default_backend() != "cpu":
        pytest.skip(
            "these tests start on the CPU: set JAX_PLATFORMS=cpu, or cpu,cuda to run kernels on the GPU"
        )
