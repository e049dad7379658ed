"""Differential equations, and linear and nonlinear solvers."""

import diffrax
import dynamiqs as dq
import equinox as eqx
import exponax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix

from benchmarks.programs.common import program, scaled


@program
def exponax_navier_stokes(rng, size):
    """Ten pseudo-spectral steps of 2D vorticity on a 128 x 128 grid."""
    n = 2 * scaled(64, size**0.5)
    stepper = exponax.stepper.NavierStokesVorticity(2, 2 * np.pi, n, 0.01, diffusivity=0.01)
    start = exponax.ic.RandomTruncatedFourierSeries(2, cutoff=5, max_one=True)(n, key=jax.random.key(0))
    return exponax.repeat(stepper, 10), (start,)


@program
def optimistix_curve_fits_f64(rng, size):
    """Levenberg-Marquardt fits of a line profile with 5 parameters to 128 spectra of 200 points."""
    x = np.linspace(-5, 5, 200)

    def profile(p, xp=jnp):
        return p[0] * xp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3] + p[4] * x

    def fit(y):
        solver = optimistix.LevenbergMarquardt(rtol=1e-6, atol=1e-6)
        guess = jnp.array([1.5, 0.0, 1.2, 0.0, 0.0])
        return optimistix.least_squares(lambda p, y: profile(p) - y, solver, guess, args=y).value

    truth = np.array([2, 0, 1, 0.5, 0.05]) + rng.normal(0, 0.1, (scaled(128, size), 5))
    return jax.vmap(fit), (np.stack([profile(p, np) + rng.normal(0, 0.02, 200) for p in truth]),)


@program
def optimistix_many_curve_fits_f64(rng, size):
    """Such fits to 1,024 spectra."""
    return optimistix_curve_fits_f64(rng, 8 * size)


@program
def lineax_gmres_f64(rng, size):
    """Matrix-free GMRES for advection and diffusion on a 128 x 128 grid."""

    def stencil(u):
        p = jnp.pad(u, 1)
        return 4.2 * u - 1.1 * p[2:, 1:-1] - 0.9 * p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]

    def fn(source):
        operator = lineax.FunctionLinearOperator(stencil, jax.eval_shape(lambda: source))
        return lineax.linear_solve(operator, source, lineax.GMRES(1e-8, 1e-8)).value

    n = scaled(128, size**0.5)
    return fn, (rng.normal(size=(n, n)),)


@program
def diffrax_stiff_brusselator_f64(rng, size):
    """A 1D Brusselator by the method of lines: 64 unknowns, an implicit solver with dense Jacobians."""
    n = scaled(32, size)

    def field(t, y, b):
        u, v = y
        spread = lambda w, edge: 0.02 * (n + 1) ** 2 * jnp.diff(jnp.pad(w, 1, constant_values=edge), 2)
        return jnp.stack([1 + u * u * v - (b + 1) * u + spread(u, 1.0), b * u - u * u * v + spread(v, 3.0)])

    def solve(start, b):
        controller = diffrax.PIDController(rtol=1e-6, atol=1e-6)
        term, solver = diffrax.ODETerm(field), diffrax.Kvaerno5()
        return diffrax.diffeqsolve(term, solver, 0.0, 10.0, 1e-3, start, b, stepsize_controller=controller).ys

    x = np.arange(1, n + 1) / (n + 1)
    return solve, (np.stack([1 + np.sin(2 * np.pi * x), np.full(n, 3.0)]), np.float64(3))


@program
def diffrax_neural_ode_grad(rng, size):
    """The gradient of a neural ODE's loss: width 64, 32 trajectories, 20 fixed steps."""
    net = eqx.nn.MLP(2, 2, 64, 2, activation=jax.nn.softplus, key=jax.random.key(0))
    weights, rest = eqx.partition(net, eqx.is_array)
    times = np.linspace(0, 2, 10, dtype=np.float32)

    def loss(weights, targets):
        term = diffrax.ODETerm(lambda t, y, net: net(y))
        net = eqx.combine(weights, rest)

        def solve(y0):
            saveat = diffrax.SaveAt(ts=times)
            return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 2.0, 0.1, y0, args=net, saveat=saveat).ys

        return ((jax.vmap(solve)(targets[:, 0]) - targets) ** 2).mean()

    return jax.value_and_grad(loss), (weights, np.float32(rng.standard_normal((scaled(32, size), 10, 2))))


@program
def dynamiqs_lindblad(rng, size):
    """A driven, lossy Kerr oscillator with 32 levels, for 8 drives."""

    def fn(drives):
        a = dq.destroy(32)
        hamiltonian = 0.05 * a.dag() @ a.dag() @ a @ a + drives[:, None, None] * (a + a.dag())
        result = dq.mesolve(
            hamiltonian,
            [0.5 * a],
            dq.coherent(32, 1.0),
            jnp.linspace(0, 2, 21),
            exp_ops=[a.dag() @ a],
            save_states=False,
            progress_meter=False,
        )
        return result.expects.real

    return fn, (np.float32(rng.uniform(0.5, 1, scaled(8, size))),)
