"""What grows with the square of a length is made again where it is needed, and never stored whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cinnjax.policy import partition as limits
from tests.frontend.helpers import partition_of
from tests.support import assert_close, host_with, lower_natively, normal, run_natively


def two_layers(q, k, v, w):
    attend = lambda *a: jax.nn.dot_product_attention(*a, is_causal=True) @ w
    y = attend(q, k, v)
    return (attend(y, jnp.tanh(y), v) ** 2).sum()


def temporary_bytes(fn, *shapes):
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    with host_with(threads=2, l2_bytes=1 << 20):
        return lower_natively(fn, *args).compile().memory_analysis().temp_size_in_bytes


def products(fn, *args):
    return sum(eqn.primitive.name == "dot_general" for eqn in partition_of(fn, *args).jaxpr.eqns)


def test_the_gradient_of_attention_stores_no_heads_weights():
    length = 16_384
    shapes = [(1, length, 2, 32)] * 3 + [(32, 32)]
    assert temporary_bytes(jax.grad(two_layers, (0, 1, 2, 3)), *shapes) < length * length * 4 / 4


def test_a_language_models_loss_stores_no_logits():
    loss = lambda words, x: jax.nn.logsumexp(x @ words.T, -1).mean()
    assert temporary_bytes(loss, (32_000, 64), (8192, 64)) < 8192 * 32_000 * 4 / 8


def test_what_is_made_again_gives_the_same_gradient(monkeypatch):
    fn, args = (
        jax.grad(two_layers, (0, 1, 2, 3)),
        [normal(1, 96, 2, 4, seed=n) for n in range(3)] + [normal(4, 4)],
    )
    once = products(fn, *args)
    monkeypatch.setattr(limits, "RECOMPUTED_BYTES", 96 * 96 * 2 * 4)

    assert products(fn, *args) == once + 2
    assert_close(run_natively(fn, *args), jax.jit(fn)(*args), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("width", [4, 48], ids=["from small arrays", "from large ones"])
def test_only_what_comes_from_far_smaller_arrays_is_made_again(monkeypatch, width):
    def fn(x, w):
        large = jnp.tanh(x @ x.T)
        return large * (large @ w @ w.T @ w)[:, :1]

    monkeypatch.setattr(limits, "RECOMPUTED_BYTES", 96 * 96 * 4)
    assert products(fn, normal(96, width), normal(96, 4)) == 4 + (width == 4)
