"""Our kernels run on each shard, and no program gains a collective."""

import socket

import pytest

from tests.frontend.helpers import BACK_HALVES
from tests.support import output_of, run_python, start_python

PROGRAMS = ("under_shard_map", "with_sharding_left_to_xla", "with_sharding_in_types")


@pytest.mark.parametrize("half", BACK_HALVES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_four_devices(program, half):
    script = f"from tests.frontend.several_devices import run; run({half!r}, {program!r})"
    assert run_python(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4") == "agreed"


@pytest.mark.parametrize("half", BACK_HALVES)
def test_two_processes(half):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = """
        import jax
        jax.distributed.initialize({address!r}, 2, {rank}, coordinator_bind_address={address!r})
        from tests.frontend.several_devices import run
        run({half!r}, *{programs!r})
    """
    processes = [
        start_python(
            script.format(address=address, rank=rank, half=half, programs=PROGRAMS), JAX_PLATFORMS="cpu"
        )
        for rank in range(2)
    ]
    try:
        assert [output_of(process).splitlines()[-1] for process in processes] == ["agreed"] * 2
    finally:
        for process in processes:
            process.kill()
