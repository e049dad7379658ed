"""Finance."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import normal, program, scaled, uniform


@program
def american_put_tree(rng, size):
    """Backward induction on a binomial tree of 101 steps, for a book of options."""
    steps = 101

    def price(spot, strike, volatility):
        up, growth = jnp.exp(volatility / steps**0.5), jnp.exp(0.03 / steps)
        p = (growth - 1 / up) / (up - 1 / up)

        def step(_, state):
            value, prices = state
            held = (p * jnp.roll(value, -1) + (1 - p) * value) / growth
            return jnp.maximum(held, strike - prices * up), prices * up

        prices = spot * up ** (2.0 * jnp.arange(steps + 1) - steps)
        return lax.fori_loop(0, steps, step, (jnp.maximum(strike - prices, 0), prices))[0][0]

    n = scaled(613, size)
    return jax.vmap(price), (uniform(rng, 80, 120, n), uniform(rng, 90, 110, n), uniform(rng, 0.1, 0.5, n))


@program
def garch_likelihood_grad_f64(rng, size):
    """The GARCH(1, 1) likelihood of each asset, and its gradient."""

    def loss(params, returns):
        floor, alpha, beta = params

        def step(variance, r):
            return floor + alpha * r**2 + beta * variance, jnp.log(variance) + r**2 / variance

        return 0.5 * lax.scan(step, returns.var(), returns)[1].sum()

    n = scaled(57, size)
    params = rng.uniform([0.05, 0.05, 0.7], [0.1, 0.15, 0.8], (n, 3))
    return jax.vmap(jax.value_and_grad(loss)), (params, rng.standard_normal((n, 1259)))


@program
def bollinger_scores(rng, size):
    """How far each price lies from its mean over 21 days, in standard deviations."""

    def rolling_mean(x):
        return lax.reduce_window(x, 0.0, lax.add, (21, 1), (1, 1), "VALID") / 21

    def fn(prices):
        mean = rolling_mean(prices)
        spread = jnp.sqrt(jnp.maximum(rolling_mean(prices**2) - mean**2, 1e-6))
        return jnp.clip((prices[20:] - mean) / spread, -3, 3)

    return fn, (3 + normal(rng, 1259, scaled(203, size)),)


@program
def bond_risk_f64(rng, size):
    """Prices off an interpolated yield curve, and the book's sensitivity to each of its knots."""

    def value(rates, knots, dates, coupons):
        prices = jnp.sum(coupons * jnp.exp(-jnp.interp(dates, knots, rates) * dates), axis=1)
        return prices.sum(), prices

    n = scaled(3001, size)
    knots = np.array([0, 0.25, 0.5, 1, 2, 3, 5, 7, 10, 20, 31])
    dates = rng.uniform(0, 0.5, (n, 1)) + np.arange(59) / 2
    return jax.grad(value, has_aux=True), (
        rng.uniform(0.01, 0.05, 11),
        knots,
        dates,
        rng.uniform(0, 3, (n, 59)),
    )
