"""Language models, which decode, encode and train."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.programs.common import indices, normal, program
from benchmarks.programs.nets.parts import affine, count, dense, matrix, training, variables


def _norm(rng, n):
    return {"g": 1 + 0.02 * normal(rng, n), "b": 0.02 * normal(rng, n)}


def _layer_norm(p, x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * p["g"] + p["b"]


def _rms_norm(gain, x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def _block(rng, width):
    return {
        "norm1": _norm(rng, width),
        "qkv": dense(rng, width, 3 * width),
        "out": dense(rng, width, width),
        "norm2": _norm(rng, width),
        "up": dense(rng, width, 4 * width),
        "down": dense(rng, 4 * width, width),
    }


@program
def gpt2_decode(rng, size):
    """GPT-2 small, whole: one token against a cache of 256."""
    depth = count(12, size)
    params = {
        "words": 0.02 * normal(rng, 50257, 768),
        "places": 0.02 * normal(rng, 1024, 768),
        "blocks": [_block(rng, 768) for _ in range(depth)],
        "norm": _norm(rng, 768),
    }
    cache = [(normal(rng, 1, 12, 256, 64), normal(rng, 1, 12, 256, 64)) for _ in range(depth)]

    def fn(params, cache, token, position):
        x = params["words"][token] + params["places"][position]
        updated = []
        for p, (keys, values) in zip(params["blocks"], cache, strict=True):
            qkv = affine(p["qkv"], _layer_norm(p["norm1"], x))
            q, k, v = (a.reshape(-1, 12, 1, 64) for a in jnp.split(qkv, 3, -1))
            keys = lax.dynamic_update_slice_in_dim(keys, k, position, 2)
            values = lax.dynamic_update_slice_in_dim(values, v, position, 2)
            scores = jnp.where(jnp.arange(256) <= position, q @ keys.swapaxes(2, 3) / 8, -1e9)
            x = x + affine(p["out"], (jax.nn.softmax(scores) @ values).reshape(x.shape))
            x = x + affine(p["down"], jax.nn.gelu(affine(p["up"], _layer_norm(p["norm2"], x))))
            updated.append((keys, values))
        return _layer_norm(params["norm"], x) @ params["words"].T, updated

    return fn, (params, cache, indices(rng, 50257, 1), np.int32(200))


def _llama(rng, depth, batch, length, dtype, quantised=False):
    """Layers at TinyLlama's widths: 2048 and 5632, with 32 query heads on 4 key heads, and a cache of 512."""

    def weight(n, m):
        if quantised:
            return rng.integers(-127, 128, (n, m), dtype=np.int8), np.full(m, n**-0.5 / 73, dtype)
        return matrix(rng, n, m).astype(dtype)

    def project(x, w):
        return (x @ w[0].astype(x.dtype)) * w[1] if quantised else x @ w

    def rotate(x, places):
        angles = places[:, None, None] * 10000.0 ** (-jnp.arange(32) / 32)
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    shapes = {"q": (2048, 2048), "k": (2048, 256), "v": (2048, 256), "o": (2048, 2048)}
    shapes |= {"gate": (2048, 5632), "up": (2048, 5632), "down": (5632, 2048)}
    layers = [
        {name: weight(*shape) for name, shape in shapes.items()}
        | {"norm1": np.ones(2048, dtype), "norm2": np.ones(2048, dtype)}
        for _ in range(depth)
    ]
    cache = [tuple(normal(rng, batch, 512, 4, 64).astype(dtype) for _ in "kv") for _ in range(depth)]

    def fn(layers, cache, x, start):
        b, t, _ = x.shape
        places, updated = start + jnp.arange(t), []
        for p, (keys, values) in zip(layers, cache, strict=True):
            h = _rms_norm(p["norm1"], x)
            q, k, v = (project(h, p[name]).reshape(b, t, -1, 64) for name in "qkv")
            keys = lax.dynamic_update_slice_in_dim(keys, rotate(k, places), start, 1)
            values = lax.dynamic_update_slice_in_dim(values, v, start, 1)
            scores = jnp.einsum("btgrd,bsgd->bgrts", rotate(q, places).reshape(b, t, 4, 8, 64), keys)
            scores = jnp.where(jnp.arange(512) <= places[:, None], scores.astype(jnp.float32) / 8, -1e9)
            mixed = jnp.einsum("bgrts,bsgd->btgrd", jax.nn.softmax(scores).astype(x.dtype), values)
            x = x + project(mixed.reshape(x.shape), p["o"])
            h = _rms_norm(p["norm2"], x)
            x = x + project(jax.nn.silu(project(h, p["gate"])) * project(h, p["up"]), p["down"])
            updated.append((keys, values))
        return x, updated

    return fn, (layers, cache, normal(rng, batch, length, 2048).astype(dtype), np.int32(300))


@program
def llama_decode_f32(rng, size):
    return _llama(rng, count(3, size), 1, 1, np.float32)


@program
def llama_decode_bf16(rng, size):
    return _llama(rng, count(3, size), 1, 1, jnp.bfloat16)


@program
def llama_decode_int8_batch8(rng, size):
    return _llama(rng, count(3, size), 8, 1, np.float32, quantised=True)


@program
def llama_prefill_bf16(rng, size):
    return _llama(rng, count(2, size), 1, 128, jnp.bfloat16)


@program
def bert_base(rng, size):
    width, depth, batch, length = 768, count(12, size), 1, 128
    params = {
        "words": 0.02 * normal(rng, 30522, width),
        "places": 0.02 * normal(rng, 512, width),
        "norm": _norm(rng, width),
        "blocks": [_block(rng, width) for _ in range(depth)],
    }

    def fn(params, tokens, mask):
        b, t = tokens.shape
        x = _layer_norm(params["norm"], params["words"][tokens] + params["places"][:t])
        for p in params["blocks"]:
            q, k, v = (a.reshape(b, t, 12, -1) for a in jnp.split(affine(p["qkv"], x), 3, -1))
            mixed = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None, :])
            x = _layer_norm(p["norm1"], x + affine(p["out"], mixed.reshape(x.shape)))
            hidden = jax.nn.gelu(affine(p["up"], x), approximate=False)
            x = _layer_norm(p["norm2"], x + affine(p["down"], hidden))
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)

    mask = np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1))
    return fn, (params, indices(rng, 30522, batch, length), mask)


@program
def moe_prefill(rng, size):
    """The best two of eight experts, each with room for 1.25 times its share of the tokens."""

    def fn(p, x):
        room = max(1, len(x) * 5 // 16)
        weights, chosen = lax.top_k(jax.nn.softmax(x @ p["route"]), 2)
        hits = jax.nn.one_hot(chosen.ravel(), 8, dtype=jnp.int32)
        slots = ((hits.cumsum(0) - 1) * hits).sum(1).reshape(-1, 2)
        queues = jnp.zeros((8, room, 768)).at[chosen, slots].set(x[:, None], mode="drop")
        answers = jax.nn.gelu(queues @ p["up"]) @ p["down"]
        return x + (answers.at[chosen, slots].get(mode="fill", fill_value=0) * weights[..., None]).sum(1)

    experts = {
        "route": matrix(rng, 768, 8),
        "up": matrix(rng, 8, 768, 2048),
        "down": matrix(rng, 8, 2048, 768),
    }
    return fn, (experts, normal(rng, count(512, size), 768))


@program
def transformer_train(rng, size):
    """Four layers of width 256 and 8,192 words, with dropout, clipping and AdamW."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            words, drop = nn.Embed(8192, 256), nn.Dropout(0.1, deterministic=False)
            x = words(tokens) + nn.Embed(128, 256)(jnp.arange(tokens.shape[1]))
            for _ in range(4):
                attend = nn.MultiHeadDotProductAttention(4, use_bias=False)
                x = x + drop(attend(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens)))
                x = x + drop(nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x)))))
            return words.attend(nn.LayerNorm()(x))

    def loss(params, tokens, key):
        logits = Net().apply(params, tokens[:, :-1], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tokens = indices(rng, 8192, count(4, size), 129)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-4))
    return training(loss, optimiser, variables(rng, Net(), tokens[:, :-1]), tokens, jax.random.key(1))


@program
def lstm_train(rng, size):

    class Net(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(96, 128)(tokens)
            for _ in range(2):
                x = nn.RNN(nn.OptimizedLSTMCell(256))(x)
            return nn.Dense(96)(x)

    def loss(params, tokens):
        logits = Net().apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tokens = indices(rng, 96, count(32, size), 65)
    return training(loss, optax.adam(1e-3, eps=1e-4), variables(rng, Net(), tokens), tokens)
