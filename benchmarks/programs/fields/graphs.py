"""Graphs and graph networks."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs.common import indices, normal, program, scaled, uniform


@program
def graph_attention(rng, size):
    """Three heads of attention over each node's incoming edges."""

    def fn(features, source_weights, target_weights, senders, receivers):
        n = len(features)
        source, target = jnp.sum(features * source_weights, -1), jnp.sum(features * target_weights, -1)
        score = jax.nn.leaky_relu(source[senders] + target[receivers], 0.2)
        weight = jnp.exp(score - jax.ops.segment_max(score, receivers, n)[receivers])
        weight /= jax.ops.segment_sum(weight, receivers, n)[receivers]
        return jax.nn.elu(jax.ops.segment_sum(weight[..., None] * features[senders], receivers, n))

    n = scaled(2708, size)
    return fn, (normal(rng, n, 3, 14), *normal(rng, 2, 3, 14), *indices(rng, n, 2, 11 * n))


@program
def pagerank(rng, size):
    """Twenty power iterations over a list of edges."""
    n = scaled(7115, size)

    def fn(senders, receivers):
        degree = jnp.bincount(senders, length=n)

        def step(_, rank):
            spread = jax.ops.segment_sum((rank / jnp.maximum(degree, 1))[senders], receivers, n)
            return 0.15 / n + 0.85 * (spread + jnp.sum(jnp.where(degree == 0, rank, 0)) / n)

        return lax.fori_loop(0, 20, step, jnp.full(n, 1 / n))

    return fn, tuple(indices(rng, n, 2, 9 * n))


@program
def nearest_neighbour_edges(rng, size):
    """The seven nearest points of each point in a batch of clouds, and the largest offset to them."""

    def edges(points):
        distances = jnp.sum((points[:, None] - points[None]) ** 2, -1)
        nearest = lax.top_k(-distances, 7)[1]
        return jnp.max(points[nearest] - points[:, None], axis=1)

    return jax.vmap(edges), (normal(rng, scaled(90, size), 61, 3),)


@program
def shortest_paths(rng, size):
    """Floyd and Warshall's algorithm on a dense graph."""

    def fn(length):
        relax = lambda k, d: jnp.minimum(d, d[:, k, None] + d[None, k, :])
        return lax.fori_loop(0, len(length), relax, length)

    n = scaled(211, size ** (1 / 3))
    return fn, (uniform(rng, 1, 100, n, n),)
