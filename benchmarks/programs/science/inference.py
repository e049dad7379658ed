"""Statistics, optimal transport, interpolation and games."""

import interpax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pgx
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from numpyro.infer import MCMC, NUTS
from ott.geometry import pointcloud
from ott.solvers import linear
from tinygp import GaussianProcess, kernels

from benchmarks.programs.common import program, scaled


@program
def pgx_go_9x9(rng, size):
    """32 random moves in each of 128 games."""
    env, games, moves = pgx.make("go_9x9"), scaled(128, size), 32

    def fn(key):
        def move(state, key):
            # Integer scores, so that no rounding can choose another move.
            scores = jax.random.randint(key, state.legal_action_mask.shape, 1, 2**30)
            state = jax.vmap(env.step)(state, jnp.argmax(scores * state.legal_action_mask, -1))
            return state, state.rewards

        state = jax.vmap(env.init)(jax.random.split(key, games))
        state, rewards = jax.lax.scan(move, state, jax.random.split(jax.random.fold_in(key, 1), moves))
        return state.observation, state.legal_action_mask, rewards

    return fn, (jax.random.key(0),)


@program
def dynamax_kalman_smoother_f64(rng, size):
    """Smooths 1,000 observations of 20 channels with 8 latent states."""
    model = LinearGaussianSSM(8, 20)
    params, _ = model.initialize(jax.random.key(0))

    def fn(params, y):
        result = model.smoother(params, y)
        return result.marginal_loglik, result.smoothed_means, result.smoothed_covariances

    return fn, (params, rng.standard_normal((scaled(1000, size), 20)))


@program
def tinygp_dense_grad_f64(rng, size):
    """The gradient of a Gaussian process's likelihood, with a quasi-periodic kernel and 600 points."""

    def loss(logs, t, y):
        p = jnp.exp(logs)
        kernel = p[0] * kernels.ExpSquared(p[1]) * kernels.ExpSineSquared(scale=p[2], gamma=p[3])
        return -GaussianProcess(kernel + kernels.Matern52(p[4]), t, diag=p[5]).log_probability(y)

    t = np.sort(rng.uniform(0, 100, scaled(600, size**0.5)))
    y = np.sin(2 * t) + rng.normal(0, 0.3, t.shape)
    return jax.value_and_grad(loss), (np.log([1.0, 20.0, 3.1, 1.0, 5.0, 0.1]), t, y)


@program
def ott_sinkhorn(rng, size):
    """Entropic transport between two clouds of 1,000 points, to the default tolerance."""

    def fn(x, y):
        out = linear.solve(pointcloud.PointCloud(x, y, epsilon=0.5))
        return out.reg_ot_cost, out.f, out.g, out.n_iters

    n = scaled(1000, size**0.5)
    return fn, (np.float32(rng.standard_normal((n, 5))), np.float32(rng.standard_normal((n, 5)) + 0.5))


@program
def numpyro_hierarchical_nuts_f64(rng, size):
    """Ten NUTS draws for a regression with varying intercepts and slopes: 85 groups, 919 observations."""

    def model(group, x, y):
        centre = numpyro.sample("centre", dist.Normal(0, 5).expand([2]).to_event(1))
        spread = numpyro.sample("spread", dist.HalfNormal(1).expand([2]).to_event(1))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        with numpyro.plate("groups", 85):
            a = centre[0] + spread[0] * numpyro.sample("a", dist.Normal())
            b = centre[1] + spread[1] * numpyro.sample("b", dist.Normal())
        with numpyro.plate("observations", len(x)):
            numpyro.sample("y", dist.Normal(a[group] + b[group] * x, noise), obs=y)

    def fn(key, group, x, y):
        # No adaptation and a short chain, so that rounding does not grow.
        kernel = NUTS(
            model,
            step_size=0.01,
            adapt_step_size=False,
            adapt_mass_matrix=False,
            max_tree_depth=7,
            init_strategy=numpyro.infer.init_to_feasible,
        )
        mcmc = MCMC(kernel, num_warmup=0, num_samples=10, progress_bar=False)
        mcmc.run(key, group, x, y)
        return mcmc.get_samples()

    n = scaled(919, size)
    group, x = rng.integers(0, 85, n), rng.standard_normal(n)
    y = rng.normal(0, 0.5, 85)[group] + rng.normal(0, 0.3, 85)[group] * x + rng.normal(0, 0.8, n)
    return fn, (jax.random.key(0), group, x, y)


@program
def interpax_tricubic_f64(rng, size):
    """Tricubic interpolation of a 48^3 field at 20,000 points."""
    axis = np.linspace(0, 1, 48)

    def fn(field, points):
        return interpax.interp3d(*points, axis, axis, axis, field, method="cubic")

    return fn, (rng.standard_normal((48, 48, 48)), rng.uniform(0, 1, (3, scaled(20_000, size))))
