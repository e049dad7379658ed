"""Programs at the edge of what kernels hold: beside XLA's loops and barriers, complex, or on tiny arrays."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.ode import odeint

from benchmarks.programs.common import indices, normal, program, scaled, uniform


@program
def image_decoder(rng, size):
    def fn(x, filters):
        for w in filters:
            x = jnp.tanh(lax.conv_transpose(x, w, (2, 2), "SAME"))
        return x

    filters = [normal(rng, 4, 4, 64, 32) / 16, normal(rng, 3, 3, 32, 16) / 8, normal(rng, 4, 4, 16, 3) / 8]
    return fn, (normal(rng, scaled(8, size), 8, 8, 64), filters)


@program
def structure_factor(rng, size):
    fn = lambda atoms, waves: abs(jnp.exp(1j * (waves @ atoms.T)).sum(1)) ** 2
    return fn, (normal(rng, 900, 3), normal(rng, scaled(1100, size), 3))


@program
def odeint_ensemble_f64(rng, size):
    slope = lambda y, t: jnp.stack([y[1], -jnp.sin(y[0]) - 0.1 * y[1]])
    fn = jax.vmap(lambda y: odeint(slope, y, jnp.linspace(0, 5, 10)))
    return fn, (rng.standard_normal((scaled(200, size), 2)),)


@program
def checkpointed_lookup_grad(rng, size):
    def loss(table, tokens):
        step = jax.checkpoint(lambda state, token: (jnp.tanh(state / 2 + table[token]), None))
        return lax.scan(step, table[tokens[0]], tokens)[0].sum()

    return jax.grad(loss), (normal(rng, 10_000, 96), indices(rng, 10_000, scaled(300, size), 8))


@program
def spectral_diffusion(rng, size):
    """XLA keeps the loop for its FFTs, and moves the damping out of it."""

    def fn(u, rates):
        def step(_, u):
            damping = jnp.exp(-0.01 * jnp.tanh(rates).mean(0))
            return jnp.fft.irfft(damping * jnp.fft.rfft(u + 0.01 * jnp.sin(u)))

        return lax.fori_loop(0, 20, step, u)

    return fn, (normal(rng, scaled(32, size), 512), uniform(rng, 0, 1, 1000, 257))


@program
def robot_arm_grad(rng, size):
    """Its size is fixed: one configuration of 24 joints."""

    def reach(angles):
        frame, tip = jnp.eye(3), jnp.zeros(3)
        for c, s in zip(jnp.cos(angles), jnp.sin(angles), strict=True):
            frame = frame @ jnp.array([[c, -s, 0], [0.6 * s, 0.6 * c, 0.8], [-0.8 * s, -0.8 * c, 0.6]])
            tip += frame[:, 0]
        return tip @ tip

    return jax.grad(reach), (normal(rng, 24),)
