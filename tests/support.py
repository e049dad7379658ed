"""What tests of several topics share."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import cinnjax
from cinnjax import api, pipeline
from cinnjax.jax_ir import catalogue
from cinnjax.options import checked
from cinnjax.policy import partition as limits
from cinnjax.policy.offload import factorisations
from cinnjax.runtime import load, machine

ROOT = Path(__file__).parents[1]
VECTOR_BITS = (128, 256, 512)

f32, f64, i32, bf16 = np.float32, np.float64, np.int32, jnp.bfloat16
NAN, INF = float("nan"), float("inf")
IMIN, IMAX = -(2**31), 2**31 - 1
SPECIAL = f32([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5])
# Indices for an axis of 7.
WILD = i32([0, 6, 7, 8, -1, -7, -8, 1000, IMAX, IMIN])


# Hosts


def cpu_with(vector_bits=None, threads=None, l2_bytes=None):
    """This host, scheduled for other vectors, threads or caches. LLVM splits vectors that are too wide."""
    cpu = machine.detect()
    if vector_bits is not None and vector_bits < cpu.vector_bits == 512:
        cpu = dataclasses.replace(cpu, model="x86-64-v3", features="+avx2,+fma,+f16c")
    if l2_bytes is not None:
        cpu = dataclasses.replace(cpu, l1_bytes=max(l2_bytes // 16, 16 << 10), l2_bytes=l2_bytes)
    return dataclasses.replace(
        cpu, vector_bits=vector_bits or cpu.vector_bits, threads=threads or cpu.threads
    )


@contextlib.contextmanager
def host_with(vector_bits=None, threads=None, l2_bytes=None):
    """Functions first lowered in this block are compiled for `cpu_with` the same arguments."""
    with mock.patch.object(machine, "detect", return_value=cpu_with(vector_bits, threads, l2_bytes)):
        yield


def pieces_of(equations):
    """In this block, groups are cut into pieces of at most so many equations."""
    return mock.patch.object(limits, "PIECE_EQUATIONS", equations)


def factorising(in_lapack):
    """In this block, kernels call LAPACK wherever they can, or only where they must. None is the policy."""
    if in_lapack is None:
        return contextlib.nullcontext()
    must = lambda use: use.dtype.kind == "c" and use.name in catalogue.COMPLEX_IN_LAPACK
    choice = lambda use: factorisations.can_call_library(use) and (in_lapack or must(use))
    return mock.patch.object(factorisations, "calls_library", choice)


# Running our kernels


def lower_natively(fn, *args, backend="native", plan=None, allow=None, deny=None, **jit_options):
    options = dataclasses.replace(checked(backend, allow, deny, ()), plan=plan)
    # A new function each time, or JAX would reuse what it lowered for another host.
    return api.build(api.Origin(lambda *args: fn(*args), options, jit_options)).lower(*args)


def compiled(fn, *args, donated=(), plan=None, target=None):
    """The back half's work on all of `fn`, by default for this host with two threads."""
    module = jax.jit(fn, keep_unused=True).lower(*args).compiler_ir()
    return pipeline.compile(
        module, target or cpu_with(threads=2), plan, [n in donated for n in range(len(args))]
    )


@contextlib.contextmanager
def compiles():
    """Gathers what the back half makes in this block, in which no kernel comes from a cache."""
    compile, made = pipeline.compile, []
    with (
        mock.patch.object(pipeline, "compile", lambda *args: made.append(compile(*args)) or made[-1]),
        uncached(),
    ):
        yield made


@contextlib.contextmanager
def uncached():
    keys = mock.Mock(key=lambda *parts: uuid.uuid4().hex, load=lambda key: None)
    with mock.patch.object(load, "cache", keys):
        yield


def left_to_xla(lowered):
    """The operations of a lowered program that are neither our kernels nor their plumbing."""
    text = re.sub(r"func.func private @ballast\(\).*?\n  }", "", lowered.as_text(), flags=re.DOTALL)
    foreign = {name for name in re.findall(r"custom_call @([\w$.]+)", text) if not name.startswith("cinnjax")}
    operations = set(re.findall(r"(?<![#!])\b(?:stablehlo|chlo)\.(\w+)", text))
    return foreign | (operations - {"constant", "custom_call", "return"})


def run_natively(fn, *args, whole=False, **options):
    """`fn(*args)` on our kernels. With `whole`, nothing at all may be left to XLA."""
    lowered = lower_natively(fn, *args, **options)
    _assert_has_kernel(lowered)
    assert not (whole and left_to_xla(lowered)), f"left to XLA: {sorted(left_to_xla(lowered))}"
    return lowered.compile()(*args)


def native(fn):
    """`fn` on our kernels. Unlike a bare `fuse`, a call fails if none of them would run."""
    fused = cinnjax.fuse(fn, backend="native")

    def call(*args):
        _assert_has_kernel(fused.lower(*args))
        return fused(*args)

    return call


def _assert_has_kernel(lowered):
    assert "custom_call @cinnjax" in lowered.as_text(), "no kernel of ours would run"


# Data and comparisons


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def whole_numbers(*shape, seed=0, dtype=np.float32):
    """Small whole numbers: sums and products are exact in any order, contracted or not."""
    return np.asarray(np.random.default_rng(seed).integers(-9, 10, shape)).astype(dtype)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def _paired_leaves(got, want):
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want) > 0
    for position, (actual, expected) in enumerate(zip(got, want, strict=True)):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert actual.shape == expected.shape, f"output {position}: {actual.shape}, not {expected.shape}"
        if np.iscomplexobj(actual):
            yield actual.real, expected.real, f"output {position}, real part"
            yield actual.imag, expected.imag, f"output {position}, imaginary part"
        else:
            yield actual, expected, f"output {position}"


def _widened(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array


def assert_equal(got, want):
    """Equal values, whatever the dtype of the reference. All NaNs are alike, and so are both zeros."""
    for actual, expected, where in _paired_leaves(got, want):
        np.testing.assert_array_equal(_widened(actual), _widened(expected), where)


def assert_same(got, want):
    """The same dtype and bits, except that all NaNs are alike."""
    assert_equal(got, want)
    for actual, expected, where in _paired_leaves(got, want):
        assert actual.dtype == expected.dtype, f"{where}: {actual.dtype}, not {expected.dtype}"
        signs = (np.signbit(_widened(array)[_widened(array) == 0]) for array in (actual, expected))
        np.testing.assert_array_equal(*signs, f"{where}: the sign of zero")


def assert_close(got, want, rtol=2e-6, atol=0.0):
    for actual, expected, where in _paired_leaves(got, want):
        np.testing.assert_allclose(_widened(actual), _widened(expected), rtol, atol, err_msg=where)


def assert_like_eager(fn, *args):
    assert_same(native(fn)(*args), fn(*jax.tree.map(jnp.asarray, args)))


def assert_like_numpy(fn, *args, compare=assert_equal, **tolerance):
    """`fn(xp, *args)` on our kernels with xp=jnp, against xp=np on float64 copies."""
    with np.errstate(all="ignore"):
        want = fn(np, *(arg.astype(f64) if arg.dtype == f32 else arg for arg in args))
    compare(native(lambda *args: fn(jnp, *args))(*args), want, **tolerance)


# Other processes


def start_python(script, **environment):
    """A fresh interpreter that can import the package and the tests."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What `process` printed, once it has succeeded. The time limit turns a deadlock into a failure."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(script, **environment):
    return output_of(start_python(script, **environment))


def run_on_threads(function, threads=16, pool=None, one_core=False):
    """Calls a module's `function` in a process that takes itself to have so many cores.

    `host_with` alone gets no more workers than XLA's pool has threads, and that size is fixed at start-up.
    """
    script = f"""
        import os
        if {one_core}:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from {function.__module__} import {function.__name__} as function
        from tests.support import host_with
        with host_with(threads={threads}):
            print(function())
    """
    return run_python(script, PJRT_NPROC=str(pool or threads), CINNJAX_NUM_THREADS="")
