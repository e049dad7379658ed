"""Loops and prefix sums."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import normal, program, scaled


@program
def cumulative_returns(rng, size):
    def fn(returns):
        wealth = jnp.cumsum(returns, axis=1)
        return (lax.cummax(wealth, axis=1) - wealth).max(1)

    return fn, (normal(rng, scaled(256, size), 2500),)


@program
def pendulum_ensemble(rng, size):
    def slope(y):
        return jnp.stack([y[1], -jnp.sin(y[0]) - 0.1 * y[1]])

    def step(y, _):
        k1 = slope(y)
        k2 = slope(y + 0.005 * k1)
        k3 = slope(y + 0.005 * k2)
        k4 = slope(y + 0.01 * k3)
        return y + 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return jax.vmap(lambda y: lax.scan(step, y, length=200)[0]), (0.5 * normal(rng, scaled(1024, size), 2),)


@program
def hmm_forward(rng, size):
    def fn(transition, emission, observations):
        def step(alpha, symbol):
            return jax.nn.logsumexp(alpha[:, None] + transition, axis=0) + emission[:, symbol], None

        return jax.nn.logsumexp(lax.scan(step, jnp.zeros(16), observations)[0])

    symbols = rng.integers(0, 40, scaled(3000, size), dtype=np.int32)
    return fn, (normal(rng, 16, 16) - 3, normal(rng, 16, 40), symbols)


@program
def kalman_filter_f64(rng, size):
    def fn(dynamics, observations):
        def step(state, y):
            mean, cov = state
            mean, cov = dynamics @ mean, dynamics @ cov @ dynamics.T + 0.1 * jnp.eye(4)
            variance, error = cov[0, 0] + 0.5, y - mean[0]
            gain = cov[:, 0] / variance
            state = mean + gain * error, cov - jnp.outer(gain, cov[0])
            return state, jnp.log(variance) + error**2 / variance

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1].sum()

    dynamics = 0.9 * np.linalg.qr(rng.standard_normal((4, 4)))[0]
    return jax.value_and_grad(fn), (dynamics, rng.standard_normal(scaled(3000, size)))


@program
def kepler_newton_f64(rng, size):
    def solve(anomaly, eccentricity):
        def residual(e):
            return e - eccentricity * jnp.sin(e) - anomaly

        def refine(e):
            return e - residual(e) / (1 - eccentricity * jnp.cos(e))

        return lax.while_loop(lambda e: jnp.abs(residual(e)) > 1e-12, refine, jnp.full_like(anomaly, jnp.pi))

    n = scaled(30_000, size)
    return jax.vmap(solve), (rng.uniform(0, 6.28, n), rng.uniform(0, 0.9, n))


@program
def monte_carlo_paths(rng, size):
    def path(key):
        def step(log_price, key):
            return log_price + 0.01 * jax.random.normal(key), None

        return jnp.exp(lax.scan(step, 0.0, jax.random.split(key, 64))[0])

    n = scaled(4096, size)
    return lambda key: jax.nn.relu(jax.vmap(path)(jax.random.split(key, n)) - 1).mean(), (jax.random.key(2),)
