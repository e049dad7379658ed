"""The emulator catches kernels that have been broken on purpose."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.gpu.emulated import H100, emulated
from tests.gpu.emulator import Fault
from tests.support import assert_equal, run_natively, whole_numbers

BLOCK_BARRIER = r".*barrier\.cta.*\n"


def centred(x):
    return x - x.max(1, keepdims=True) + x.sum(1, keepdims=True)


def mirrored(x):
    return jax.vmap(
        lambda row: lax.fori_loop(0, 9, lambda _, y: jnp.maximum(y[::-1] - 1, jnp.roll(y, 3)), row)
    )(x)


def run_edited(fn, shape, pattern, replacement, count=1):
    def edit(text):
        edited, changes = re.subn(pattern, replacement, text, count=count)
        assert changes, "the kernel has nothing of the kind to break"
        return edited

    x = whole_numbers(*shape)
    with emulated(H100, edit):
        result = jax.block_until_ready(run_natively(fn, x))
    assert_equal(result, fn(jnp.asarray(x)))


@pytest.mark.parametrize("fn, shape", [(centred, (2, 1024)), (mirrored, (2, 16)), (mirrored, (2, 200))])
def test_a_sound_kernel_passes(fn, shape):
    run_edited(fn, shape, "ret void", "ret void")


@pytest.mark.parametrize(
    "fn, shape, barrier",
    [
        (centred, (2, 1024), BLOCK_BARRIER),
        (mirrored, (2, 200), BLOCK_BARRIER),
        (mirrored, (2, 16), r".*warp\.sync.*\n"),
    ],
)
def test_a_removed_barrier_is_caught(fn, shape, barrier):
    with pytest.raises(Fault, match="depends on the order of threads"):
        run_edited(fn, shape, barrier, "", count=0 if fn is mirrored else 1)


def test_a_barrier_that_one_thread_skips_is_caught():
    skipping = "%skips = icmp eq i32 %thread, 5\nbr i1 %skips, label %after, label %waits\nwaits:\n"

    with pytest.raises(Fault, match="others that never come"):
        run_edited(centred, (2, 1024), BLOCK_BARRIER, skipping + r"\g<0>br label %after\nafter:\n")


def test_a_missing_tail_guard_is_caught():
    with pytest.raises(Fault, match="out of bounds"):
        run_edited(lambda x: x + 1, (131,), r"br i1 %\w+", "br i1 true")


def test_a_misaligned_vector_is_caught():
    with pytest.raises(Fault, match="misaligned"):
        run_edited(centred, (2, 1024), r"(load <4 x float>.*align) 16", r"\1 32")


def test_an_output_that_is_not_written_is_caught():
    with pytest.raises(Fault, match="never written"):
        run_edited(lambda x: x + 1, (131,), r".*store float.*\n", "")


def test_a_write_to_an_operand_is_caught():
    with pytest.raises(Fault, match="an operand was written"):
        run_edited(lambda x: x + 1, (131,), "ptr %array1, ", "ptr %array0, ")
