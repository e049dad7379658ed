"""Programs on several devices. `test_sharding` runs them in processes that have those devices."""

import functools
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cinnjax
from tests.frontend.helpers import BACK_HALVES, calls
from tests.support import assert_close, normal


def collectives(compiled):
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return Counter(re.findall(pattern, compiled.as_text()))


def compare(fn, *args, expected_calls, compiler=None):
    compiler = compiler or (lambda jit: jit(lambda *args: fn(*args)))
    lowered = compiler(functools.partial(cinnjax.fuse, backend="native")).lower(*args)
    assert calls(lowered) == expected_calls, (fn, calls(lowered))
    fused, jitted = lowered.compile(), compiler(jax.jit).lower(*args).compile()
    assert collectives(fused) <= collectives(jitted), fn
    for got, want in zip(*(jax.tree.leaves(f(*args)) for f in (fused, jitted)), strict=True):
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim), fn
        assert_close(*([s.data for s in x.addressable_shards] for x in (got, want)), 2e-5, 2e-5)


def place(x, mesh, *spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), lambda index: x[index])


def new_mesh(kind):
    return jax.make_mesh((jax.device_count() // 2, 2), ("a", "b"), axis_types=(kind,) * 2)


ROWS = ("a", "b")


def under_shard_map():
    mesh = new_mesh(AxisType.Auto)
    x = place(normal(8, 6), mesh, ROWS)
    mapped = lambda fn, **options: jax.shard_map(
        fn, mesh=mesh, in_specs=P(ROWS), out_specs=P(ROWS), **options
    )

    def body(x):
        y = lax.fori_loop(0, 3, lambda _, c: jnp.sin(c) + jnp.arange(6.0), jax.nn.softmax(x))
        key = jax.random.fold_in(jax.random.key(0), lax.axis_index(ROWS))
        return y / lax.psum(y.sum(), ROWS) + jax.random.uniform(key, (6,))

    def solve(x):
        return jnp.linalg.solve(x @ x.T + jnp.eye(len(x)), jax.image.resize(x, (len(x), 9), "linear"))

    compare(mapped(body), x, expected_calls=2)
    compare(mapped(solve), x, expected_calls=1)
    compare(mapped(solve, check_vma=False), x, expected_calls=1)
    compare(body, x, expected_calls=2, compiler=lambda jit: jax.jit(mapped(jit(lambda x: body(x)))))
    partly = jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("b"), out_specs=P("b"), axis_names={"b"})
    compare(partly, x, expected_calls=int(mesh.shape["a"] == 1))


def with_sharding_left_to_xla():
    mesh = new_mesh(AxisType.Auto)
    x = place(normal(8, 6), mesh, ROWS)
    compare(jax.nn.softmax, x, expected_calls=0)
    placed = {"in_shardings": x.sharding, "out_shardings": NamedSharding(mesh, P(None, "b"))}
    compare(jnp.sin, x, expected_calls=0, compiler=lambda jit: jit(lambda x: jnp.sin(x), **placed))


def with_sharding_in_types():
    mesh = new_mesh(AxisType.Explicit)
    rows, both = place(normal(8, 6), mesh, ROWS), place(normal(8, 6), mesh, "a", "b")
    gain = place(normal(6), mesh)

    def views(x):
        left, right = jnp.split(x.reshape(8, 2, 3), 2, axis=1)
        return jnp.concatenate([right, left[:, :, ::-1]], 1).reshape(8, 6)[:, 1:5].T * 2, x.argmax(1)

    with jax.set_mesh(mesh):
        compare(lambda x, gain: jax.nn.softmax(x * gain), rows, gain, expected_calls=1)
        compare(lambda x: jnp.tanh(x) * 2, both, expected_calls=1)
        compare(views, rows, expected_calls=1)
        compare(lambda x: lax.fori_loop(0, 3, lambda _, c: jnp.sin(c), x), rows, expected_calls=1)
        compare(lambda x: jnp.exp(x) / jnp.exp(x).sum(0), rows, expected_calls=2)
        compare(jax.nn.softmax, both, expected_calls=2)
        compare(jax.grad(lambda x, gain: jnp.sin(x * gain).sum()), rows, gain, expected_calls=1)
        positions = lambda x: x + lax.broadcasted_iota(np.float32, x.shape, 0, out_sharding=P(ROWS))
        compare(positions, rows, expected_calls=1)
        compare(lambda x: x * normal(8, 6), rows, expected_calls=0)
        compare(lambda x: x * jax.random.uniform(jax.random.key(0), (6,)), rows, expected_calls=1)
    compare(lambda x: jax.nn.softmax(x), rows, expected_calls=1)


def run(back_half, *programs):
    with BACK_HALVES[back_half]():
        for program in programs:
            globals()[program]()
    print("agreed")
