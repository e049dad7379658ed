"""A sample of the primitive tests that JAX ships, against `jax.jit`. `--all-harnesses` runs all."""

import collections
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import assert_equal, lower_natively

SHARES, SAMPLED_SHARES = 64, 3


def pytest_generate_tests(metafunc):
    metafunc.parametrize(
        "share", range(SHARES if metafunc.config.getoption("all_harnesses") else SAMPLED_SHARES)
    )


def assert_agree(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return assert_equal(got, want)
    epsilon = float(jnp.finfo(want.dtype).eps)
    tolerance = epsilon * (8 if epsilon > 1e-4 else 200)
    got, want = (np.asarray(x).astype(np.complex128) for x in (got, want))
    largest = abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, tolerance, tolerance * largest / 8)


def determined(harness, results):
    """JAX leaves open the signs of eigenvectors and singular vectors, and the ties of an unstable sort."""
    results = jax.tree.leaves(results)
    if harness.group_name == "eigh":
        vectors, values = map(np.asarray, results)
        return [values, vectors * values[..., None, :] @ vectors.conj().mT]
    if harness.group_name == "svd" and len(results) == 3:
        values, u, vt = map(np.asarray, results)
        return [values, u[..., : values.shape[-1]] * values[..., None, :] @ vt[..., : values.shape[-1], :]]
    if harness.group_name == "sort" and not harness.params["is_stable"]:
        return results[: harness.params["num_keys"]]
    return results


def runs_on_our_kernels(harness):
    """None if `jax.jit` cannot run it either."""
    args = harness.dyn_args_maker(np.random.RandomState(0))
    try:
        want = jax.block_until_ready(jax.jit(harness.dyn_fun)(*args))
    except Exception:
        return None
    lowered = lower_natively(harness.dyn_fun, *args)
    jax.tree.map(assert_agree, determined(harness, lowered.compile()(*args)), determined(harness, want))
    return "custom_call @cinnjax" in lowered.as_text()


def test_harnesses(share):
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    outcomes = collections.Counter()
    for harness in all_harnesses:
        if zlib.crc32(harness.fullname.encode()) % SHARES == share and harness.filter("cpu"):
            try:
                with warnings.catch_warnings(action="ignore"):
                    outcomes[runs_on_our_kernels(harness)] += 1
            except Exception as error:
                error.add_note(f"in the harness {harness.fullname}")
                raise
    assert outcomes[True] > 3 * outcomes[False]
