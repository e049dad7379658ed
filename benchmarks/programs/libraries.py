"""Jobs whose jaxprs come from other people's libraries. Needs diffrax, flax, optax and blackjax."""

import blackjax
import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.common import normal, program, scaled


def _predator_prey(rates, start):
    def field(t, y, rates):
        return jnp.stack([y[0] * (rates[0] - rates[1] * y[1]), y[1] * (rates[2] * y[0] - rates[3])])

    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0.0,
        t1=30.0,
        dt0=0.1,
        y0=start,
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 30, 50)),
        stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
    ).ys


@program
def diffrax_gradient_f64(rng, size):
    return jax.value_and_grad(lambda rates, start: _predator_prey(rates, start).var()), (
        rng.uniform(0.9, 1.1, 4),
        rng.uniform(1.5, 2, 2),
    )


@program
def diffrax_ensemble_f64(rng, size):
    n = scaled(64, size)
    return jax.vmap(_predator_prey), (rng.uniform(0.9, 1.1, (n, 4)), rng.uniform(1.5, 2, (n, 2)))


@program
def blackjax_nuts_f64(rng, size):
    def fn(key, effects, errors):
        def log_density(z):
            means = z[0] + jnp.exp(z[1]) * z[2:]
            return -0.5 * ((z * z).sum() + (((effects - means) / errors) ** 2).sum())

        nuts = blackjax.nuts(log_density, step_size=0.1, inverse_mass_matrix=jnp.ones(10))

        def step(state, key):
            state, _ = nuts.step(key, state)
            return state, state.position

        return jax.lax.scan(step, nuts.init(jnp.zeros(10)), jax.random.split(key, scaled(50, size)))[1]

    return fn, (jax.random.key(3), rng.standard_normal(8), rng.uniform(1, 2, 8))


class _LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(512, 64)(tokens)
        for _ in range(2):
            attention = nn.MultiHeadDotProductAttention(
                4, dropout_rate=0.1, deterministic=False, use_bias=False
            )
            x = x + attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x = x + nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return nn.Dense(512)(nn.RMSNorm()(x))


@program
def flax_optax_train_step(rng, size):
    model = _LanguageModel()
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-4))

    def fn(params, state, tokens, key):
        def loss(params):
            logits = model.apply(params, tokens[:, :-1], rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    tokens = rng.integers(0, 512, (scaled(8, size), 129), dtype="int32")
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda leaf: normal(rng, *leaf.shape) / 8, shapes)
    return fn, (params, optimiser.init(params), tokens, jax.random.key(4))
