"""The networks that only infer, written in PyTorch, and exported from there to onnxruntime.

A peer takes a program's arguments and returns `(forward, inputs)`. It may lay out the weights first, as a
deployed model has them, and that is not timed.
"""

import functools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.torch_peer import layer_norm, to_torch
from cinnjax.runtime import machine


def _filters(kernel, order=(3, 2, 0, 1)):
    return kernel.permute(order).contiguous(memory_format=torch.channels_last)


def _scaled(filters, gain, bias, mean, variance, epsilon):
    """A convolution's filters and bias, with the batch norm after it folded in."""
    scale = gain * (variance + epsilon).rsqrt()
    return filters * scale[:, None, None, None], bias - mean * scale


def resnet18(variables, images):
    params, layers = variables["params"], []
    for n in range(len(variables["batch_stats"])):
        norm, stats = params[f"BatchNorm_{n}"], variables["batch_stats"][f"BatchNorm_{n}"]
        filters = _filters(params[f"Conv_{n}"]["kernel"])
        layers.append(_scaled(filters, norm["scale"], norm["bias"], stats["mean"], stats["var"], 1e-5))

    def forward(images):
        rest = iter(layers)

        def unit(x, stride):
            filters, bias = next(rest)
            return F.conv2d(x, filters, bias, stride, filters.shape[-1] // 2)

        x = F.max_pool2d(unit(images.permute(0, 3, 1, 2), 2).relu_(), 3, 2, 1)
        for stride in (1, 1, 2, 1, 2, 1, 2, 1):
            y = unit(unit(x, stride).relu_(), 1)
            x = (y + (x if stride == 1 else unit(x, stride))).relu_()
        return x.mean((2, 3)) @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]

    return forward, (images,)


def mobilenet_v2(trained, fixed, images):
    layers = []
    for n in range(len(fixed) // 2):
        kernel, gain, bias = trained[3 * n : 3 * n + 3]
        filters = _filters(kernel, (2, 3, 0, 1)) if kernel.shape[-1] == 1 else _filters(kernel)
        layers.append(_scaled(filters, gain, bias, *fixed[2 * n : 2 * n + 2], 1e-3))

    def forward(images):
        rest = iter(layers)

        def unit(x, stride=1, is_linear=False):
            filters, bias = next(rest)
            x, padding = (x, filters.shape[-1] // 2) if stride == 1 else (F.pad(x, (0, 1, 0, 1)), 0)
            y = F.conv2d(x, filters, bias, stride, padding, groups=x.shape[1] // filters.shape[1])
            return y if is_linear else F.relu6(y, inplace=True)

        x = unit(unit(unit(images.permute(0, 3, 1, 2), 2)), is_linear=True)
        for block in range(1, 17):
            y = unit(unit(unit(x), 2 if block in (1, 3, 6, 13) else 1), is_linear=True)
            x = x + y if x.shape == y.shape else y
        return unit(x).mean((2, 3)) @ trained[-2] + trained[-1]

    return forward, (images,)


def _affine(p, x):
    return x @ p["w"] + p["b"]


def _norm(p, x):
    return layer_norm(x, p["g"], p["b"])


def bert(params, tokens, mask):
    def forward(tokens, mask):
        x = _norm(params["norm"], F.embedding(tokens, params["words"]) + params["places"][: tokens.shape[1]])
        for p in params["blocks"]:
            q, k, v = _affine(p["qkv"], x).unflatten(-1, (3, 12, -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
            x = _norm(p["norm1"], x + _affine(p["out"], mixed.transpose(1, 2).flatten(2)))
            x = _norm(p["norm2"], x + _affine(p["down"], F.gelu(_affine(p["up"], x))))
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return forward, (tokens, mask)


def gpt2(params, *inputs):
    def forward(cache, token, position):
        x, updated = params["words"][token] + params["places"][position], []
        seen, place = torch.arange(256)[None] <= position, position.long()[None]
        for p, old in zip(params["blocks"], cache, strict=True):
            q, *new = _affine(p["qkv"], _norm(p["norm1"], x)).reshape(-1, 3, 12, 1, 64).unbind(1)
            updated.append([a.index_copy(2, place, b) for a, b in zip(old, new, strict=True)])
            x = x + _affine(p["out"], F.scaled_dot_product_attention(q, *updated[-1], seen).flatten(1))
            x = x + _affine(p["down"], F.gelu(_affine(p["up"], _norm(p["norm2"], x)), approximate="tanh"))
        return _norm(params["norm"], x) @ params["words"].T, updated

    return forward, inputs


def llama(layers, *inputs):
    def project(x, w):
        return x @ w[0].to(x.dtype) * w[1] if isinstance(w, tuple) else x @ w

    def forward(cache, x, start):
        places, updated = start + torch.arange(x.shape[1]), []
        angles = places[:, None, None] * 10000.0 ** (-torch.arange(32) / 32)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        seen = torch.arange(512) <= places[:, None]

        def rotate(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        for p, (keys, values) in zip(layers, cache, strict=True):
            h = F.rms_norm(x, x.shape[-1:], p["norm1"], 1e-6)
            q, k, v = (project(h, p[name]).unflatten(-1, (-1, 64)) for name in "qkv")
            updated.append((keys.index_copy(1, places, rotate(k)), values.index_copy(1, places, v)))
            heads = (a.transpose(1, 2) for a in (rotate(q), *updated[-1]))
            mixed = F.scaled_dot_product_attention(*heads, seen, enable_gqa=True)
            x = x + project(mixed.transpose(1, 2).flatten(2), p["o"])
            h = F.rms_norm(x, x.shape[-1:], p["norm2"], 1e-6)
            x = x + project(F.silu(project(h, p["gate"])) * project(h, p["up"]), p["down"])
        return x, updated

    return forward, inputs


EXPORTED = {
    "nets/resnet18_batch1": resnet18,
    "nets/mobilenet_v2_batch1": mobilenet_v2,
    "nets/bert_base": bert,
}
PEERS = EXPORTED | {
    "nets/gpt2_decode": gpt2,
    "nets/llama_decode_f32": llama,
    "nets/llama_decode_bf16": llama,
    "nets/llama_decode_int8_batch8": llama,
    "nets/llama_prefill_bf16": llama,
}


def torch_call(name, args):
    """A call of the peer in eager PyTorch, on as many threads as cinnjax has."""
    torch.set_num_threads(machine.host().threads)
    forward, inputs = PEERS[name](*to_torch(args))
    return functools.partial(torch.inference_mode()(forward), *inputs)


def onnxruntime_call(name, args):
    """The same in onnxruntime, with all its optimisations. Its results are NumPy's arrays."""
    import onnxruntime

    module, options = torch.nn.Module().eval(), onnxruntime.SessionOptions()
    module.forward, inputs = EXPORTED[name](*to_torch(args))
    options.intra_op_num_threads = machine.host().threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(module, inputs, path, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    return functools.partial(session.run, None, feeds)
