"""The loop-free programs written in PyTorch, to time `torch.compile` beside jit and fuse."""

import jax
import numpy as np
import torch
import torch.nn.functional as F


def layer_norm(x, gain, bias):
    return F.layer_norm(x, x.shape[-1:], gain, bias)


def adam(params, grads, m, v):
    m = [0.9 * a + 0.1 * g for a, g in zip(m, grads, strict=True)]
    v = [0.999 * a + 0.001 * g * g for a, g in zip(v, grads, strict=True)]
    return [p - 1e-3 * a / (b.sqrt() + 1e-8) for p, a, b in zip(params, m, v, strict=True)], m, v


def causal_softmax(scores):
    index = torch.arange(scores.shape[-1])
    masked = torch.where(index[:, None] >= index, scores.float() * 0.125, -torch.inf)
    return masked.softmax(-1).to(scores.dtype)


def black_scholes(spot, strike, years):
    spread = 0.3 * years.sqrt()
    d1 = ((spot / strike).log() + 0.065 * years) / spread
    discounted = strike * (-0.02 * years).exp()
    call = spot * torch.special.ndtr(d1) - discounted * torch.special.ndtr(d1 - spread)
    return call, call - spot + discounted


def haversine(lat1, lon1, lat2, lon2):
    h = ((lat2 - lat1) / 2).sin() ** 2 + lat1.cos() * lat2.cos() * ((lon2 - lon1) / 2).sin() ** 2
    return 12742.0 * h.sqrt().asin()


def batch_norm(x):
    var, mean = torch.var_mean(x, (0, 1, 2), correction=0)
    return ((x - mean) * (var + 1e-5).rsqrt()).relu(), mean, var


def kmeans(points, centres):
    distances = ((points[:, None] - centres[None]) ** 2).sum(-1)
    return distances.argmin(1), distances.amin(1).sum()


def nbody(position, mass):
    offset = position[None] - position[:, None]
    return (offset * (mass * ((offset**2).sum(-1) + 0.01).rsqrt() ** 3)[..., None]).sum(1)


def mixture(means, log_scales, x):
    z = (x[:, None] - means) * (-log_scales).exp()
    return (-0.5 * z * z - log_scales).sum(-1).logsumexp(1).mean()


def rotary(x):
    angle = torch.arange(x.shape[1])[:, None] * 1e4 ** -(torch.arange(32) / 32)
    cos, sin = angle.cos()[:, None], angle.sin()[:, None]
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).transpose(1, 2).contiguous()


def reaction_diffusion(u, v):
    def laplacian(a):
        return sum(a.roll(shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * a

    reaction = u * v * v
    return u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u), v + 0.08 * laplacian(v) + reaction - 0.1 * v


def message_passing(nodes, senders, receivers, weight):
    messages = (nodes[senders] - nodes[receivers]).relu() * weight[:, None]
    return torch.zeros_like(nodes).index_add(0, receivers, messages)


def resize(images):
    planes = images.float().permute(0, 3, 1, 2)
    resized = F.interpolate(planes, (224, 224), mode="bilinear").permute(0, 2, 3, 1)
    return (resized / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])


def max_pool(x):
    return F.max_pool2d(x.relu().permute(0, 3, 1, 2), 3, 2, ceil_mode=True).permute(0, 2, 3, 1)


def summary(x):
    return x.min(), x.max(), x.argmax(), x.abs().mean(), (x.abs() <= 0.01).sum()


def drawdown(returns):
    wealth = returns.cumsum(1)
    return (wealth.cummax(1).values - wealth).amax(1)


def transformer(x, qkv, out, up, down):
    q, k, v = (layer_norm(x, None, None) @ qkv).reshape(*x.shape[:2], 3, 4, 32).permute(2, 0, 3, 1, 4)
    x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape) @ out
    return x + F.gelu(layer_norm(x, None, None) @ up, approximate="tanh") @ down


def value_and_grad(fn, argnums=0):
    return lambda *args: torch.func.grad_and_value(fn, argnums)(*args)[::-1]


PEERS = {
    "rows/softmax": lambda x: x.softmax(-1),
    "rows/rms_norm": lambda x, gain: x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt() * gain,
    "rows/residual_layer_norm": lambda x, skip, gain, bias: layer_norm(x + skip, gain, bias),
    "rows/layer_norm_backward": lambda x, gain, bias, ct: torch.func.vjp(layer_norm, x, gain, bias)[1](ct),
    "rows/cross_entropy_grad": value_and_grad(lambda logits, labels: F.cross_entropy(logits, labels.long())),
    "rows/causal_softmax_bf16": causal_softmax,
    "pointwise/bias_gelu": lambda x, b: F.gelu(x + b, approximate="tanh"),
    "pointwise/adam_update": adam,
    "pointwise/black_scholes": black_scholes,
    "pointwise/haversine_f64": haversine,
    "reduce/batch_norm": batch_norm,
    "reduce/summary_statistics": summary,
    "reduce/kmeans_assign": kmeans,
    "reduce/nbody_forces": nbody,
    "reduce/mixture_log_likelihood_grad_f64": value_and_grad(mixture, (0, 1)),
    "index/rotary_embedding": rotary,
    "index/reaction_diffusion_step": reaction_diffusion,
    "index/embedding_bag": lambda table, ids: torch.where((ids != 0)[..., None], table[ids], 0).sum(1),
    "index/graph_message_passing": message_passing,
    "index/resize_and_normalise": resize,
    "index/relu_max_pool": max_pool,
    "loops/cumulative_returns": drawdown,
    "models/transformer_block": transformer,
}


def compiled_call(name, args):
    """A call of the compiled peer on `args` that waits for its results, on the device that JAX uses."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda":
        torch.set_default_device(device)
    compiled, tensors = torch.compile(PEERS[name]), to_torch(args, device)

    def call():
        results = compiled(*tensors)
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    return call


def to_torch(arrays, device="cpu"):
    def tensor(array):
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.astype(np.float32)).to(device, torch.bfloat16)
        return torch.from_numpy(np.asarray(array)).to(device)

    return jax.tree.map(tensor, arrays)


def to_numpy(results):
    return jax.tree.map(lambda tensor: tensor.double().cpu().numpy(), results)
