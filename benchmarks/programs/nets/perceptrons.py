"""Training steps of multilayer perceptrons: a recommender and a policy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.programs.common import indices, normal, program
from benchmarks.programs.nets.parts import affine, count, dense, training


def _mlp(rng, *widths):
    return [dense(rng, n, m) for n, m in itertools.pairwise(widths)]


def _through(layers, x, activation):
    for p in layers[:-1]:
        x = activation(affine(p, x))
    return affine(layers[-1], x)


@program
def dlrm_train(rng, size):
    """Criteo's 13 numbers and 26 categories, with tables of 20,000 rows."""

    params = {
        "tables": [0.1 * normal(rng, 20000, 32) for _ in range(26)],
        "bottom": _mlp(rng, 13, 512, 256, 32),
        "top": _mlp(rng, 32 + 351, 512, 256, 1),
    }

    def loss(params, numbers, categories, clicks):
        bottom = jax.nn.relu(_through(params["bottom"], numbers, jax.nn.relu))
        features = jnp.stack(
            [bottom] + [table[categories[:, i]] for i, table in enumerate(params["tables"])], 1
        )
        pairs = (features @ features.swapaxes(1, 2))[(slice(None), *np.triu_indices(27, 1))]
        logits = _through(params["top"], jnp.concatenate([bottom, pairs], 1), jax.nn.relu)
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], clicks).mean()

    n = count(2048, size)
    batch = normal(rng, n, 13), indices(rng, 20000, n, 26), (rng.random(n) < 0.25).astype(np.float32)
    return training(loss, optax.sgd(0.1), params, *batch)


@program
def ppo_update(rng, size):
    """Advantages, then two shuffled epochs of 32 minibatches, on MuJoCo-sized 64-64 networks."""

    params = {
        "actor": _mlp(rng, 17, 64, 64, 6),
        "critic": _mlp(rng, 17, 64, 64, 1),
        "spread": 0.1 * normal(rng, 6),
    }
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4, eps=1e-5))

    def judge(params, seen, actions):
        z = (actions - _through(params["actor"], seen, jnp.tanh)) * jnp.exp(-params["spread"])
        return (-0.5 * z * z - params["spread"]).sum(-1), _through(params["critic"], seen, jnp.tanh)[..., 0]

    def loss(params, seen, actions, old, gains, targets):
        new, values = judge(params, seen, actions)
        ratio, gains = jnp.exp(new - old), (gains - gains.mean()) / (gains.std() + 1e-8)
        policy = jnp.minimum(ratio * gains, ratio.clip(0.8, 1.2) * gains).mean()
        return 0.5 * ((values - targets) ** 2).mean() - policy - 0.01 * params["spread"].sum()

    step, (_, state) = training(loss, optimiser, params)

    def fn(params, state, key, seen, actions, rewards, alive):
        old, values = judge(params, seen, actions)
        errors = rewards + 0.99 * alive * jnp.concatenate([values[1:], values[-1:]]) - values
        back = lambda gain, now: (now[0] + 0.94 * now[1] * gain,) * 2
        gains = lax.scan(back, jnp.zeros_like(errors[0]), (errors, alive), reverse=True)[1]
        data = [a.reshape(-1, *a.shape[2:]) for a in (seen, actions, old, gains, gains + values)]

        def minibatch(carry, batch):
            *carry, value = step(*carry, *batch)
            return tuple(carry), value

        def epoch(carry, key):
            order = jax.random.permutation(key, len(data[0])).reshape(32, -1)
            return lax.scan(minibatch, carry, [a[order] for a in data])

        return lax.scan(epoch, (params, state), jax.random.split(key, 2))

    n = count(32, size)
    rollout = (
        normal(rng, 256, n, 17),
        normal(rng, 256, n, 6),
        normal(rng, 256, n),
        rng.random((256, n)) > 0.01,
    )
    return fn, (params, state, jax.random.key(2), *rollout)
