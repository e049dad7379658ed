"""Loops and branches, plain, batched and differentiated, and the small linear algebra that sits in them."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import lax
from jax.experimental.ode import odeint

from tests.ops.case import case, grad_of, indices, within
from tests.support import assert_equal, f32, f64, i32, normal
from tests.support import whole_numbers as whole

ROUNDED = within(2e-5, 2e-5)


def _scan(**options):
    def step(carry, x):
        total, peak = carry
        return (total + x, jnp.maximum(peak, total)), (total * x, peak.sum())

    return lambda xs: lax.scan(step, (xs[0] * 2, xs[-1]), xs + 1, **options)


def _halvings(x):
    return lax.while_loop(lambda s: s[0].max() > 1, lambda s: (s[0] // 2, s[1] + 1), (x * x, 0))


def _counted(x):
    return lax.fori_loop(0, x[0].astype(i32), lambda i, total: total + i * x, x)


def _branch(x):
    return lax.cond(x.sum() > 0, lambda: (x * 2, x.max()), lambda: (x[::-1], x.min()))


def _switch(x):
    return lax.switch(x[0].astype(i32), [jnp.cumsum, jnp.negative, lambda x: jnp.roll(x, 1)], x)


def _nested(xs):
    def step(total, x):
        inner = lax.fori_loop(0, 3, lambda i, t: _branch(t + i)[0] % 7, x)
        return total + _halvings(inner)[1], inner

    return lax.scan(step, 0, xs)


def _pendulum(y):
    step = lambda y, _: (y + 0.1 * jnp.stack([y[1], -jnp.sin(y[0])]), y[0])
    return lax.scan(step, y, length=23)[1]


def _loops():
    # Each takes one item of the given shape, and runs alone, in a batch and in a batch of batches.
    programs = {
        "scan": (_scan(), (19, 3)),
        "reverse scan": (_scan(reverse=True), (19,)),
        "unrolled scan": (_scan(unroll=4), (19, 2)),
        "while": (_halvings, (3,)),
        "fori_loop to a traced bound": (_counted, (5,)),
        "cond": (_branch, (5,)),
        "switch": (_switch, (5,)),
        "map": (lambda xs: lax.map(lambda x: x - x.max(), xs), (7, 5)),
        "map in batches": (lambda xs: lax.map(jnp.cumsum, xs, batch_size=3), (7, 5)),
        "nested": (_nested, (5, 3)),
    }
    for name, (fn, shape) in programs.items():
        yield case(name, fn, whole(*shape))
        yield case(f"batched {name}", jax.vmap(fn), whole(131, *shape))
        yield case(f"twice batched {name}", jax.vmap(jax.vmap(fn), -1), whole(3, *shape, 19))
    for seed in range(1, 4):
        yield case(f"other branches {seed}", lambda x: (_branch(x), _switch(x)), whole(5, seed=seed) // 3)
    yield case("a batch for several threads", jax.vmap(_halvings), whole(50_021, 3))
    yield case("a batch that is reduced", lambda x: jax.vmap(_scan())(x)[1][0].sum(0), whole(131, 7))
    coupled = lambda x: lax.while_loop(lambda x: (x < 50).any(), lambda x: x + jnp.roll(abs(x), 1) % 5 + 1, x)
    yield case("items that depend on each other", coupled, whole(131))
    diffuse = lambda x: lax.fori_loop(0, 5, lambda _, x: jnp.roll(x, 1, 0) + x[:, ::-1] - x.max(), x)
    yield case("a loop over large arrays", diffuse, whole(517, 263))


def _carries():
    def shuffle(shelf, spots):
        def step(shelf, at):
            return shelf.at[at].add(shelf[at - 1] % 3).at[at // 2].set(1.0), shelf[at]

        return lax.scan(step, shelf, spots)

    def record(shelf, spots):
        return lax.scan(lambda shelf, at: (shelf.at[at].set(2 * shelf[at - 1]), None), shelf, spots)[0]

    shelf, spots = whole(4099), indices(0, 4099, 263)
    yield case("small writes to a large carry", shuffle, shelf, spots)
    yield case("batched small writes", jax.vmap(shuffle), whole(19, 67), indices(0, 67, 19, 37))
    yield case("gradient of small writes", grad_of(record), shelf, spots)
    rows = lambda x: lax.fori_loop(1, len(x), lambda i, x: x.at[i].add(x[i - 1, ::-1]), x)
    yield case("each row from the last", rows, whole(19, 37))
    yield case("scan gradient", grad_of(_pendulum), normal(2), compare=ROUNDED)
    yield case("batched scan gradient", jax.vmap(grad_of(_pendulum)), normal(67, 2), compare=ROUNDED)
    recomputed = jax.checkpoint(jax.vmap(_pendulum), prevent_cse=False)  # its barrier would be XLA's
    yield case("checkpointed gradient", grad_of(recomputed), normal(19, 2), compare=ROUNDED)
    step = jax.checkpoint(lambda y, _: (y + 0.01 * jnp.sin(y[::-1]), None))
    yield case(
        "checkpointed steps", grad_of(lambda y: lax.scan(step, y, length=37)[0]), normal(19), compare=ROUNDED
    )
    rounded = lambda _, x: lax.optimization_barrier(x[1:] * x[1:]) - x[0]
    near = np.float32([1 + 2**-11, 1 + 2**-12])  # the square of the second rounds to the first
    unfused = lambda x: lax.fori_loop(0, 9, lambda i, c: c + rounded(i, x + c), jnp.zeros(1, x.dtype))
    yield case("a barrier keeps a product from its sum", unfused, near, reference=lambda _: np.zeros(1))
    swing = lambda y: odeint(lambda y, t: jnp.stack([y[1], -jnp.sin(y[0])]), y, jnp.arange(3.0), rtol=1e-6)
    yield case("odeint", jax.vmap(swing), normal(19, 2), compare=within(1e-4, 1e-4))
    chosen = lambda i, x: jnp.where(x[i] > 0, x.at[i + 1].add(x[i]).at[i].set(1), x)
    yield case("a choice of two updates", lambda x: lax.fori_loop(0, 99, chosen, x), whole(100))
    yield case("scan tangent", lambda y: jax.jvp(_pendulum, (y,), (y,)), normal(2), compare=ROUNDED)
    yield case("cond gradient", jax.vmap(grad_of(lambda x: _branch(x)[0] * x)), whole(37, 5))
    gamma = lambda seed, a: jax.random.gamma(jax.random.key(seed), a)
    yield case("a rejection sampler", gamma, i32(3), np.linspace(0.5, 5, 37, dtype=f32), compare=within(1e-4))


def _linear_algebra():
    for batch, n, dtype in [((), 1, f32), ((), 4, f64), ((37,), 2, f32), ((3, 19), 5, f32), ((5,), 16, f64)]:
        noise, b = normal(*batch, n, n, dtype=dtype), normal(*batch, n, 2, seed=1, dtype=dtype)
        dominant = noise + 3 * n * np.eye(n, dtype=dtype)
        # With its rows rotated, a matrix cannot be factored without pivoting.
        general, positive = np.roll(dominant, 1, -2), dominant @ dominant.mT / n**2
        near = ROUNDED if dtype is f32 else within(1e-12, 1e-12)
        triangular = lambda a, b: (
            jsl.solve_triangular(a, b, lower=True),
            jsl.solve_triangular(a, b, trans=1),
        )
        label = f"{batch} x {n} {dtype.__name__}"
        yield case(f"cholesky {label}", jnp.linalg.cholesky, positive, compare=near)
        yield case(f"triangular solve {label}", triangular, dominant, b, compare=near)
        yield case(f"lu {label}", lax.linalg.lu, general, compare=near)
        yield case(f"solve {label}", jnp.linalg.solve, general, b, compare=near)
        yield case(
            f"inv and det {label}", lambda a: (jnp.linalg.inv(a), jnp.linalg.det(a)), general, compare=near
        )
    a = normal(19, 3, 3) + 9 * np.eye(3, dtype=f32)
    yield case("qr", lambda a: tuple(jnp.linalg.qr(a)), normal(19, 7, 5), compare=ROUNDED)
    yield case(
        "spectra",
        lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)),
        normal(19, 4, 4),
        compare=ROUNDED,
    )
    tridiagonal = lambda a: lax.linalg.tridiagonal_solve(a[..., 0], a[..., 1] + 9, a[..., 2], a)
    yield case("tridiagonal solve", tridiagonal, normal(19, 7, 3), compare=ROUNDED)
    yield case("solve gradient", grad_of(jnp.linalg.solve), a, normal(19, 3, 1), compare=ROUNDED)
    iterate = lambda a: lax.scan(lambda x, m: (jnp.linalg.solve(m, x + 1), x), jnp.ones(3), a)
    yield case("solve in a loop", iterate, a, compare=ROUNDED)
    yield case(
        "not positive definite",
        jnp.linalg.cholesky,
        f32([[[4, 2], [2, 2]], [[1, 2], [2, 1]], [[0, 0], [0, 1]]]),
    )
    singular = f32([[1, 2, 0, 1], [2, 4, 0, 2], [0, 0, 1, 0], [0, 0, 0, 2]])
    yield case("singular lu and det", lambda a: (lax.linalg.lu(a), jnp.linalg.det(a)), singular)
    finite_alike = lambda got, want: assert_equal(np.isfinite(got), np.isfinite(want))
    yield case("singular solve", jnp.linalg.solve, singular, f32([1, 1, 1, 1]), compare=finite_alike)


FAMILIES = {"loops": list(_loops()), "carries": list(_carries()), "linalg": list(_linear_algebra())}
