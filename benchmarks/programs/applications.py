"""Jobs in eight more libraries, for control, fluids, integrals, evolution, geometry and graphs."""

import distrax
import e3nn_jax as e3nn
import gymnax
import jax
import jax.numpy as jnp
import jax_cfd.base as cfd
import jraph
import numpy as np
import quadax
import rlax
from evosax.algorithms import SNES
from jax import lax

from benchmarks.programs.common import indices, normal, program, scaled


@program
def rlax_vtrace_loss(rng, size):
    """The gradient of an actor-critic loss with V-trace targets, for 256 runs of 100 steps."""

    def loss(logits, values, old_logits, actions, rewards):
        ratios = rlax.categorical_importance_sampling_ratios(logits, old_logits, actions)
        discounts, weights = jnp.full_like(rewards, 0.99), jnp.ones_like(rewards)
        found = rlax.vtrace_td_error_and_advantage(values[:-1], values[1:], rewards, discounts, ratios)
        policy = rlax.policy_gradient_loss(logits, actions, found.pg_advantage, weights)
        return policy + 0.5 * (found.errors**2).mean() + 0.01 * rlax.entropy_loss(logits, weights)

    n = scaled(256, size)
    logits, old_logits = normal(rng, 2, n, 100, 18)
    args = logits, normal(rng, n, 101), old_logits, indices(rng, 18, n, 100), normal(rng, n, 100)
    return jax.value_and_grad(lambda *args: jax.vmap(loss)(*args).mean(), (0, 1)), args


@program
def gymnax_pendulum_rollouts(rng, size):
    """50 steps of a small policy in each of 256 environments."""
    env, settings = gymnax.make("Pendulum-v1")

    def rollout(hidden, last, key):
        def step(carry, key):
            seen, state = carry
            seen, state, reward, *_ = env.step(key, state, jnp.tanh(seen @ hidden) @ last, settings)
            return (seen, state), reward

        return lax.scan(step, env.reset(key, settings), jax.random.split(key, 50))[1].sum()

    keys = jax.random.split(jax.random.key(0), scaled(256, size))
    return jax.vmap(rollout, (None, None, 0)), (normal(rng, 3, 32) / 4, normal(rng, 32, 1) / 8, keys)


@program
def jax_cfd_turbulence(rng, size):
    """Ten finite-volume steps with a pressure projection, on a periodic 128 x 128 grid."""
    n = 2 * scaled(64, size**0.5)
    grid = cfd.grids.Grid((n, n), domain=((0, 2 * np.pi), (0, 2 * np.pi)))
    step = cfd.equations.semi_implicit_navier_stokes(density=1.0, viscosity=1e-3, dt=1 / n, grid=grid)
    start = cfd.initial_conditions.filtered_velocity_field(jax.random.key(0), grid, 2.0)
    return lambda velocity: [part.data for part in cfd.funcutils.repeated(step, 10)(velocity)], (start,)


@program
def quadax_integrals_f64(rng, size):
    """Adaptive Gauss-Kronrod quadrature of 256 oscillating integrands."""
    integrand = lambda x, rate: jnp.exp(-x) * jnp.cos(rate * x) / (1 + x * x)
    integral = lambda rate: quadax.quadgk(integrand, jnp.array([0.0, 10.0]), args=(rate,))[0]
    return jax.vmap(integral), (rng.uniform(1, 10, scaled(256, size)),)


@program
def evosax_generations_f64(rng, size):
    """Twenty generations of a natural evolution strategy on Rastrigin's function in 100 dimensions."""
    strategy = SNES(population_size=scaled(256, size), solution=jnp.zeros(100))
    settings = strategy.default_params

    def fn(key, start):
        def generation(state, key):
            population, state = strategy.ask(key, state, settings)
            cost = (population**2 - 10 * jnp.cos(2 * np.pi * population)).sum(1)
            return strategy.tell(key, population, cost, state, settings)[0], cost.mean()

        return lax.scan(generation, strategy.init(key, start, settings), jax.random.split(key, 20))[1]

    return fn, (jax.random.key(0), rng.standard_normal(100))


@program
def e3nn_convolution(rng, size):
    """Equivariant messages along 8,000 edges: features times spherical harmonics, summed at each atom."""

    def fn(positions, features, senders, receivers):
        directions = e3nn.IrrepsArray("1o", positions[receivers] - positions[senders])
        harmonics = e3nn.spherical_harmonics([0, 1, 2], directions, normalize=True)
        messages = e3nn.tensor_product(e3nn.IrrepsArray("8x0e + 8x1o", features[senders]), harmonics)
        return e3nn.scatter_sum(messages, dst=receivers, output_size=len(positions)).array

    n = scaled(500, size)
    return fn, (normal(rng, n, 3), normal(rng, n, 32), *indices(rng, n, 2, 16 * n))


@program
def distrax_spline_flow(rng, size):
    """The gradient of the likelihood of 2,000 points, under three layers of rational quadratic splines."""

    def loss(knots, x):
        splines = [distrax.RationalQuadraticSpline(layer, -4.0, 4.0) for layer in knots]
        base = distrax.Normal(jnp.zeros(4), jnp.ones(4))
        return -distrax.Transformed(base, distrax.Chain(splines)).log_prob(x).mean()

    return jax.value_and_grad(loss), (normal(rng, 3, 4, 25) / 2, normal(rng, scaled(2000, size), 4))


@program
def jraph_attention(rng, size):
    """A layer of graph attention, with 2,000 nodes and 20,000 edges."""

    def fn(query, score, nodes, senders, receivers):
        logit = lambda sent, received, _: jax.nn.leaky_relu(jnp.concatenate([sent, received], -1) @ score)
        counts = np.array([len(nodes)]), np.array([len(senders)])
        graph = jraph.GraphsTuple(nodes, None, receivers, senders, None, *counts)
        return jraph.GAT(lambda x: x @ query, logit, jax.nn.elu)(graph).nodes

    n = scaled(2000, size)
    return fn, (
        normal(rng, 32, 32) / 6,
        normal(rng, 64, 1) / 8,
        normal(rng, n, 32),
        *indices(rng, n, 2, 10 * n),
    )
