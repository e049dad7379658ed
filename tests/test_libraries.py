"""Programs of other libraries, as their own guides write them: with `fuse` for `jit`, or under `enable`."""

import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cinnjax
from cinnjax.frontend import rewrite
from tests.support import assert_close, normal

IMAGES, LABELS = normal(16, 12, 12, 3), np.arange(16) % 10
X = normal(64, 8)
Y = X @ normal(8, seed=1) + 0.1 * normal(64, seed=2)
PROGRAMS, UNCHANGED = {}, {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def unchanged(function):
    """A program whose library calls jit itself."""
    UNCHANGED[function.__name__] = function
    return function


def library(name):
    return pytest.importorskip(name, exc_type=ImportError)


@program
def flax_linen(jit):
    nn, optax = library("flax.linen"), library("optax")
    train_state = library("flax.training.train_state")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3, 3), use_bias=False)(x))
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2)).reshape(len(x), -1, 8)
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=False)(x.mean(1)))

    @functools.partial(jit, donate_argnums=0)
    def step(state, stats, key):
        def loss(params):
            variables = {"params": params, "batch_stats": stats}
            logits, new = state.apply_fn(variables, IMAGES, rngs={"dropout": key}, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean(), new["batch_stats"]

        (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients), stats, value

    variables = jit(Net().init)(jax.random.key(0), IMAGES)
    optimiser = optax.sgd(0.1, momentum=0.9)
    state = train_state.TrainState.create(apply_fn=Net().apply, params=variables["params"], tx=optimiser)
    state, stats = state.replace(step=jnp.int32(0)), variables["batch_stats"]
    for key in jax.random.split(jax.random.key(1), 3):
        state, stats, value = step(state, stats, key)
    return state.params, stats, value


@unchanged
def flax_nnx():
    nnx, optax = library("flax.nnx"), library("optax")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 32, rngs=rngs), nnx.gelu, nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(32, 1, rngs=rngs))
    optimiser = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser, x, y):
        loss, gradients = nnx.value_and_grad(lambda model: ((model(x)[:, 0] - y) ** 2).mean())(model)
        optimiser.update(model, gradients)
        return loss

    losses = [step(model, optimiser, X, Y) for _ in range(3)]
    assert losses[-1] < losses[0]
    model.eval()
    return losses, nnx.jit(lambda model, x: model(x))(model, X)


@unchanged
def equinox():
    eqx, optax = library("equinox"), library("optax")
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.GRUCell(8, 16, key=keys[0]), eqx.nn.MLP(16, "scalar", 16, 2, key=keys[1])
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(1e-2, 9)))

    def predict(model, sequence):
        return model[1](lax.scan(lambda h, x: (model[0](x, h), None), jnp.zeros(16), sequence)[0])

    @eqx.filter_jit
    def step(model, state, x, y):
        loss = lambda model: ((jax.vmap(predict, (None, 0))(model, x) - y) ** 2).mean()
        value, gradients = eqx.filter_value_and_grad(loss)(model)
        updates, state = optimiser.update(gradients, state)
        return eqx.apply_updates(model, updates), state, value

    state = optimiser.init(eqx.filter(model, eqx.is_array))
    for _ in range(3):
        model, state, value = step(model, state, X.reshape(8, 8, 8), Y[:8])
    return eqx.filter(model, eqx.is_array), value


@unchanged
def keras_fit():
    with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
        keras = library("keras")
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([layers.Dense(256, "gelu"), layers.LayerNormalization(), layers.Dense(1)])
    model.compile("sgd", "mse")
    history = model.fit(X, Y, batch_size=64, epochs=2, verbose=0)
    return history.history["loss"], model.predict(X, batch_size=64, verbose=0)


@program
def optax_line_search(jit):
    optax = library("optax")
    loss, solver = lambda w: jnp.log(jnp.cosh(X @ w - Y)).mean(), optax.lbfgs(memory_size=4)

    @jit
    def step(w, state):
        value, gradient = optax.value_and_grad_from_state(loss)(w, state=state)
        updates, state = solver.update(gradient, state, w, value=value, grad=gradient, value_fn=loss)
        return optax.apply_updates(w, updates), state

    w = jnp.zeros(8)
    state = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), solver.init(w))
    for _ in range(4):
        w, state = step(w, state)
    return w


def _solve(diffrax, y0, rate, **options):
    field = lambda t, y, rate: jnp.stack([y[1], -rate * jnp.sin(y[0]) - 0.1 * y[1]])
    control, times = diffrax.PIDController(1e-6, 1e-6), diffrax.SaveAt(ts=jnp.linspace(0, 3, 5))
    term, solver = diffrax.ODETerm(field), diffrax.Tsit5()
    return diffrax.diffeqsolve(
        term, solver, 0, 3, None, y0, rate, saveat=times, stepsize_controller=control, **options
    ).ys


@program
def diffrax_ensemble(jit):
    return jit(jax.vmap(functools.partial(_solve, library("diffrax")), (0, None)))(X[:, :2], 2.0)


@unchanged
def diffrax_error():
    diffrax = library("diffrax")
    term = diffrax.ODETerm(lambda t, y, _: -jnp.sin(y))
    solve = lambda end: diffrax.diffeqsolve(term, diffrax.Euler(), 0, jnp.array(end), 0.01, X, max_steps=200)
    with pytest.raises(Exception, match="The maximum number of solver steps was reached"):
        solve(3.0)
    return solve(1.0).ys


@program
def diffrax_gradient(jit):
    solve = functools.partial(_solve, library("diffrax"), max_steps=64)
    return jit(jax.value_and_grad(lambda rate: solve(jnp.ones(2), rate).sum()))(2.0)


@program
def blackjax_nuts(jit):
    density = lambda w: -0.5 * ((X @ w - Y) ** 2).sum() - 0.5 * (w**2).sum()
    nuts = library("blackjax").nuts(density, 0.05, jnp.ones(8), max_num_doublings=5)

    def chain(key):
        step = lambda state, key: (nuts.step(key, state)[0], state.position)
        return lax.scan(step, nuts.init(jnp.zeros(8)), jax.random.split(key, 5))[1]

    return jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), 4))


def _regression(numpyro):
    def model(x, y):
        w = numpyro.sample("w", numpyro.distributions.Normal(0, 1).expand([8]).to_event(1))
        noise = numpyro.sample("noise", numpyro.distributions.Gamma(2, 2))
        numpyro.sample("y", numpyro.distributions.Normal(x @ w, noise), obs=y)

    return model


@program
def numpyro_svi(jit):
    numpyro, infer = library("numpyro"), library("numpyro.infer")
    guide = infer.autoguide.AutoNormal(_regression(numpyro))
    svi = infer.SVI(guide.model, guide, numpyro.optim.Adam(0.05), infer.Trace_ELBO())
    state, step = svi.init(jax.random.key(0), X, Y), jit(svi.update)
    for _ in range(5):
        state, loss = step(state, X, Y)
    return svi.get_params(state), loss


@unchanged
def numpyro_mcmc():
    numpyro, infer = library("numpyro"), library("numpyro.infer")
    kernel = infer.NUTS(_regression(numpyro), step_size=0.01, adapt_step_size=False, max_tree_depth=4)
    mcmc = infer.MCMC(kernel, num_warmup=2, num_samples=4, progress_bar=True)
    mcmc.run(jax.random.key(0), X, Y)
    mcmc.print_summary()
    return mcmc.get_samples()


@pytest.fixture
def decisions(monkeypatch):
    made, decide = [], rewrite.decide
    monkeypatch.setattr(rewrite, "decide", lambda *args: made.append(decide(*args)) or made[-1])
    return made


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, decisions):
    got = PROGRAMS[name](functools.partial(cinnjax.fuse, backend="native"))

    assert decisions and all(decision.code for decision in decisions), "a group was not compiled"
    assert_close(got, PROGRAMS[name](jax.jit), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", UNCHANGED)
def test_unchanged_program(name, decisions):
    with cinnjax.enabled():
        got = UNCHANGED[name]()

    assert any(decision.code for decision in decisions), "no group was compiled"
    assert_close(got, UNCHANGED[name](), rtol=1e-3, atol=1e-4)
