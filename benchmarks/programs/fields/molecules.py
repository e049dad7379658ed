"""Molecular dynamics and statistical physics."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import indices, normal, program, scaled, uniform


def _jittered_lattice(rng, atoms):
    side = int(np.ceil(atoms ** (1 / 3)))
    sites = np.indices((side,) * 3).reshape(3, -1).T[:atoms]
    return (1.1 * sites + rng.uniform(-0.05, 0.05, (atoms, 3))).astype(np.float32), np.float32(1.1 * side)


@program
def lennard_jones_forces(rng, size):
    """All pairs in a periodic box, with a cut-off, and forces by differentiation."""

    def energy(position, box):
        offset = position[:, None] - position[None]
        offset -= box * jnp.round(offset / box)
        squared = jnp.sum(offset**2, -1)
        near = (squared < 6.25) & ~jnp.eye(len(position), dtype=bool)
        sixth = jnp.where(near, squared, 1) ** -3
        return jnp.sum(jnp.where(near, 2 * (sixth**2 - sixth), 0))

    return jax.value_and_grad(energy), _jittered_lattice(rng, scaled(613, size**0.5))


@program
def bonded_forces(rng, size):
    """Harmonic bonds and angles over lists of atoms."""

    def energy(position, triples):
        a, b, c = (position[triples[:, k]] for k in range(3))
        left, right = jnp.linalg.norm(a - b, axis=1), jnp.linalg.norm(c - b, axis=1)
        cosine = jnp.sum((a - b) * (c - b), axis=1) / (left * right)
        return jnp.sum(30 * (left - 1.5) ** 2 + 5 * (jnp.arccos(0.99 * cosine) - 1.9) ** 2)

    n = 2 + scaled(50_021, size)
    triples = (indices(rng, n - 2, n, 1) + np.arange(3)).astype(np.int32)
    return jax.value_and_grad(energy), (np.cumsum(normal(rng, n, 3), axis=0), triples)


@program
def symmetry_functions(rng, size):
    """Radial descriptors of each atom's neighbours, as a neural potential takes them."""

    def fn(position, neighbours):
        distance = jnp.linalg.norm(position[neighbours] - position[:, None], axis=-1)
        cutoff = jnp.where((distance > 0) & (distance < 6), 0.5 + 0.5 * jnp.cos(jnp.pi * distance / 6), 0)
        shells = jnp.exp(-4 * (distance[..., None] - jnp.linspace(0.5, 5.5, 13)) ** 2)
        return jnp.sum(shells * cutoff[..., None], axis=1)

    n = scaled(2311, size)
    return fn, (uniform(rng, 0, 6, n, 3), indices(rng, n, n, 45))


@program
def ising_sweeps(rng, size):
    """Metropolis updates of a spin lattice, one colour of the chequerboard at a time."""

    def fn(key, spins):
        colours = jnp.indices(spins.shape).sum(0) % 2

        def sweep(spins, step):
            field = sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
            chance = jax.random.uniform(jax.random.fold_in(key, step), spins.shape)
            flip = (colours == step % 2) & (chance < jnp.exp(-0.88 * spins * field))
            return jnp.where(flip, -spins, spins), None

        return lax.scan(sweep, spins, jnp.arange(10))[0]

    return fn, (jax.random.key(5), rng.choice(np.int8([-1, 1]), (2 * scaled(93, size), 202)))
