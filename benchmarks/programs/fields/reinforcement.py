"""Reinforcement learning."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs.common import indices, normal, program, scaled, uniform


@program
def advantage_estimates(rng, size):
    """Generalised advantage estimation over a batch of rollouts, then normalised."""

    def fn(rewards, values, done):
        def step(later, now):
            error, alive = now
            advantage = error + 0.99 * 0.95 * alive * later
            return advantage, advantage

        alive = 1.0 - done
        errors = rewards + 0.99 * alive * values[1:] - values[:-1]
        advantages = lax.scan(step, jnp.zeros_like(values[0]), (errors, alive), reverse=True)[1]
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8), advantages + values[:-1]

    n = scaled(1500, size)
    return fn, (normal(rng, 250, n), normal(rng, 251, n), rng.random((250, n)) < 0.02)


@program
def ppo_loss_grad(rng, size):
    """The clipped policy loss with an entropy bonus, over 18 actions."""

    def loss(logits, actions, old_log_p, advantages):
        log_p = jax.nn.log_softmax(logits)
        ratio = jnp.exp(jnp.take_along_axis(log_p, actions[:, None], axis=1)[:, 0] - old_log_p)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        return -gain.mean() + 0.01 * jnp.sum(jnp.exp(log_p) * log_p, axis=1).mean()

    n = scaled(30_000, size)
    args = normal(rng, n, 18), indices(rng, 18, n), uniform(rng, -4, -2, n), normal(rng, n)
    return jax.value_and_grad(loss), args


@program
def cartpole_rollouts(rng, size):
    """The return of each of a population of linear policies."""

    def episode(policy, state):
        def step(carry, _):
            state, alive = carry
            _, speed, angle, spin = state
            push = (10 * jnp.tanh(policy @ state) + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
            turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
            moved = state + 0.02 * jnp.array([speed, push - turn * jnp.cos(angle) / 22, spin, turn])
            alive &= (jnp.abs(moved[0]) < 2.4) & (jnp.abs(moved[2]) < 0.21)
            return (jnp.where(alive, moved, state), alive), alive

        return lax.scan(step, (state, True), length=150)[1].sum()

    n = scaled(1999, size)
    return jax.vmap(episode), (normal(rng, n, 4), uniform(rng, -0.05, 0.05, n, 4))


@program
def distributional_targets(rng, size):
    """Projects a shifted return distribution back onto its 51 atoms."""

    def project(logits, reward):
        atoms = jnp.linspace(-10, 10, 51)
        p = jax.nn.softmax(logits)
        place = (jnp.clip(reward + 0.99 * atoms, -10, 10) + 10) / 0.4
        below = jnp.clip(jnp.floor(place), 0, 49).astype(jnp.int32)
        return jnp.zeros(51).at[below].add(p * (below + 1 - place)).at[below + 1].add(p * (place - below))

    n = scaled(3000, size)
    return jax.vmap(project), (normal(rng, n, 51), normal(rng, n))
