"""Hot loops hold vector instructions, on every host that we serve."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cinnjax import pipeline
from cinnjax.codegen import llvm
from cinnjax.runtime import handler
from cinnjax.target import Cpu
from tests.frontend.helpers import partition_of

# Each host, with the form of an arithmetic instruction on a whole vector of float32.
HOSTS = {
    "AVX2": ("x86_64-unknown-linux-gnu", "x86-64-v3", 256, r"v(add|sub|mul|fn?m\w+|max)ps\s.*ymm"),
    "AVX-512": ("x86_64-unknown-linux-gnu", "x86-64-v4", 512, r"v(add|sub|mul|fn?m\w+|max)ps\s.*zmm"),
    "Arm Linux": (
        "aarch64-unknown-linux-gnu",
        "neoverse-n1",
        128,
        r"f(add|sub|mul|ml[as]|max\w*)\s+v\d+\.4s",
    ),
    "Arm macOS": ("arm64-apple-darwin23.0.0", "apple-m1", 128, r"f(add|sub|mul|ml[as]|max\w*)\.4s"),
}


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def swing(state):
    step = lambda _, s: jnp.stack([s[0] + 0.1 * s[1], s[1] - 0.1 * jnp.sin(s[0])])
    return lax.fori_loop(0, 100, step, state)


def halve(x):
    return lax.while_loop(lambda x: x > 1, lambda x: x * 0.3 - 1, x)


ROWS, POINTS = array(1000, 777), array(2000, 3)
PROGRAMS = {
    "element-wise": (lambda x: jnp.tanh(x) * x + jnp.exp(x), ROWS),
    "rows": (jax.nn.softmax, ROWS),
    "columns": (lambda x: (x * x).sum(0), ROWS),
    "pairs of short vectors": (lambda x: ((x[:, None] - x) ** 2).sum(-1).max(1), POINTS),
    "stencil": (lambda x: jnp.roll(x, 1, 1) + jnp.pad(x, ((1, 0), (0, 0)))[:-1], ROWS),
    "prefix": (lambda x: jnp.cumsum(x, 1), ROWS),
    "gather": (lambda x, at: x[at].sum(1), ROWS, array(500, 20, dtype=np.int32)),
    "product": (lambda x, w: jax.nn.relu(x @ w), ROWS, array(777, 64)),
    "random": (lambda key, x: x * jax.random.uniform(key, x.shape), array(2, dtype=np.uint32), ROWS),
    "batched scan": (jax.vmap(swing), array(4000, 2)),
    "batched while": (jax.vmap(halve), array(4000)),
}


def machine_code(host, fn, *args):
    triple, model, vector_bits, _ = HOSTS[host]
    cpu = Cpu(triple, model, "", vector_bits, l1_bytes=32 << 10, l2_bytes=1 << 20, threads=4)
    (group,) = partition_of(fn, *args, backend="native").groups
    (call,) = pipeline.compile(group.module(), cpu).calls
    return "\n".join(llvm.emit_assembly(call.llvm + handler.state_source(cpu), cpu).values())


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loop_holds_vector_arithmetic(name, host):
    blocks = re.split(r"\n(?=\.?LBB\d+_\d+:|\s*[#;/]+ %bb\.)", machine_code(host, *PROGRAMS[name]))

    assert any(re.search(HOSTS[host][3], block) for block in blocks if "Loop" in block)


@pytest.mark.parametrize("host", HOSTS)
def test_no_operation_needs_a_library_routine(host):
    """The loader finds only the C library's memory functions for sure."""
    floats = np.float16, jnp.bfloat16, np.float32, np.float64
    functions = lax.floor, lax.round, lax.sqrt, lax.sin, lambda x: lax.rem(x, x + 1), lambda x: x * x + x

    def fn(*arrays):
        casts = [x.astype(y.dtype) for x in arrays for y in arrays]
        return casts, [f(x) for x in arrays[2:4] for f in functions], [x // (x + 1) for x in arrays[4:]]

    with jax.enable_x64(True):
        text = machine_code(host, fn, *(array(9, dtype=t) for t in (*floats, np.int64, np.uint8)))

    called = set(re.findall(r"\b(?:callq?|bl)\s+\*?_?([\w.]+)", text))
    assert not {
        name for name in called if not re.match(r"cinnjax_|cold|task|transpose|mem(cpy|set|move)", name)
    }
