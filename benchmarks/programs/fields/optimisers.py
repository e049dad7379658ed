"""Optimisers and solvers."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs.common import normal, program, scaled, uniform


def _layers(rng, size):
    return [
        normal(rng, scaled(rows, size), columns) for rows, columns in [(1001, 257), (257, 771), (771, 130)]
    ]


@program
def lamb_update(rng, size):
    """Adam with a global clip of the gradients and a trust ratio for each layer."""

    def fn(params, grads, means, squares):
        clip = jnp.minimum(1, 1 / jnp.sqrt(sum(jnp.sum(g**2) for g in grads)))

        def update(p, g, m, v):
            m, v = 0.9 * m + 0.1 * clip * g, 0.999 * v + 0.001 * (clip * g) ** 2
            step = m / (jnp.sqrt(v) + 1e-6) + 0.01 * p
            return p - 1e-2 * jnp.linalg.norm(p) / jnp.linalg.norm(step) * step, m, v

        return jax.tree.map(update, params, grads, means, squares)

    params, grads, means, roots = (_layers(rng, size) for _ in range(4))
    return fn, (params, grads, means, [root**2 + 0.1 for root in roots])


@program
def adafactor_update(rng, size):
    """Second moments kept as a row and a column for each layer."""

    def update(p, g, rows, columns):
        rows, columns = 0.9 * rows + 0.1 * jnp.mean(g**2, 1), 0.9 * columns + 0.1 * jnp.mean(g**2, 0)
        step = g * lax.rsqrt(jnp.outer(rows / rows.mean(), columns))
        return p - 1e-2 * step / jnp.maximum(1, jnp.sqrt(jnp.mean(step**2))), rows, columns

    params = _layers(rng, size)
    rows, columns = ([uniform(rng, 0.5, 1, p.shape[axis]) for p in params] for axis in (0, 1))
    return lambda *trees: jax.tree.map(update, *trees), (params, _layers(rng, size), rows, columns)


@program
def sinkhorn(rng, size):
    """Entropic optimal transport between two point clouds, in the log domain."""

    def fn(x, y):
        cost = jnp.sum((x[:, None] - y[None]) ** 2, -1) / 0.5

        def step(_, potentials):
            f = -jax.nn.logsumexp(potentials[1] - cost, axis=1) - jnp.log(len(x))
            return f, -jax.nn.logsumexp(f[:, None] - cost, axis=0) - jnp.log(len(y))

        f, g = lax.fori_loop(0, 15, step, (jnp.zeros(len(x)), jnp.zeros(len(y))))
        return jnp.sum(jnp.exp(f[:, None] + g - cost) * cost), f, g

    return fn, (normal(rng, scaled(301, size), 2), normal(rng, 419, 2))


@program
def conjugate_gradients_f64(rng, size):
    """Thirty iterations on a screened Poisson equation, with no matrix."""

    def operator(u):
        padded = jnp.pad(u, 1)
        return 4.01 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]

    def fn(source):
        return jax.scipy.sparse.linalg.cg(operator, source, tol=1e-12, maxiter=30)[0]

    return fn, (rng.standard_normal((scaled(191, size), 257)),)
