"""Signal processing."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.common import normal, program, scaled, uniform


@program
def biquad_filter_bank(rng, size):
    """A second-order recursive filter on each channel."""

    def channel(b, a, signal):
        def step(delays, x):
            y = b[0] * x + delays[0]
            return (b[1] * x - a[0] * y + delays[1], b[2] * x - a[1] * y), y

        return lax.scan(step, (0.0, 0.0), signal)[1]

    n = scaled(93, size)
    radius, angle = uniform(rng, 0.5, 0.9, n), uniform(rng, 0.2, 3, n)
    poles = np.stack([-2 * radius * np.cos(angle), radius**2], 1)
    return jax.vmap(channel), (normal(rng, n, 3), poles, normal(rng, n, 4410))


@program
def fir_decimate(rng, size):
    """Low-pass filtering with 21 taps, keeping every third sample, in decibels."""

    def fn(signals, taps):
        smooth = jax.vmap(lambda signal: jnp.convolve(signal, taps, mode="same"))(signals)
        return 10 * jnp.log10(smooth[:, ::3] ** 2 + 1e-2)

    return fn, (normal(rng, scaled(22, size), 11_025), np.hamming(21).astype(np.float32) / 11)


@program
def frame_features(rng, size):
    """Energy and zero-crossing rate of overlapping, windowed frames."""

    def fn(audio):
        audio = jnp.append(audio[0], audio[1:] - 0.97 * audio[:-1])
        starts = jnp.arange(0, audio.size - 400, 160)
        frames = audio[starts[:, None] + jnp.arange(400)]
        energy = jnp.log(jnp.sum((frames * jnp.hanning(400)) ** 2, axis=1))
        return energy, jnp.mean(jnp.diff(jnp.signbit(frames), axis=1), axis=1)

    return fn, (normal(rng, 600 + scaled(479_401, size)),)


@program
def lomb_scargle_f64(rng, size):
    """The periodogram of unevenly spaced samples."""

    def fn(times, values, frequencies):
        def power(w):
            shift = jnp.arctan2(jnp.sin(2 * w * times).sum(), jnp.cos(2 * w * times).sum()) / (2 * w)
            cos, sin = jnp.cos(w * (times - shift)), jnp.sin(w * (times - shift))
            return 0.5 * ((values @ cos) ** 2 / (cos @ cos) + (values @ sin) ** 2 / (sin @ sin))

        return jax.vmap(power)(frequencies)

    times = np.sort(rng.uniform(0, 100, 331))
    return fn, (times, rng.standard_normal(331), np.linspace(0.1, 9, scaled(701, size)))
