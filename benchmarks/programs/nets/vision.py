"""Convolutional networks, in Flax and Keras."""

import os

import flax.linen as nn
import numpy as np
import optax

from benchmarks.programs.common import indices, normal, program
from benchmarks.programs.nets.parts import count, training, variables


@program
def resnet18_batch1(rng, size):

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            def unit(x, channels, side, stride):
                x = nn.Conv(channels, (side, side), stride, side // 2, use_bias=False)(x)
                return nn.BatchNorm(use_running_average=True)(x)

            x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
            for channels in (64, 64, 128, 128, 256, 256, 512, 512):
                stride = channels // x.shape[-1]
                y = unit(nn.relu(unit(x, channels, 3, stride)), channels, 3, 1)
                x = nn.relu(y + (x if stride == 1 else unit(x, channels, 1, stride)))
            return nn.Dense(1000)(x.mean((1, 2)))

    images = normal(rng, count(1, size), 224, 224, 3)
    return Net().apply, (variables(rng, Net(), images), images)


@program
def mobilenet_v2_batch1(rng, size):
    os.environ.setdefault("KERAS_BACKEND", "jax")  # It is read on import.
    import keras

    with keras.StatelessScope(initialize_variables=False):  # Spares a compile for each initialiser.
        model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)

    def fill(v):
        if v.name == "kernel":
            fan_in = np.prod(v.shape[:2] if v.shape[-1] == 1 else v.shape[:-1])
            return normal(rng, *v.shape) * np.float32(fan_in**-0.5)
        if "seed" in v.name or v.name == "count":
            return np.zeros(v.shape, v.dtype)
        return 0.05 * normal(rng, *v.shape) + (v.name in ("gamma", "moving_variance", "variance"))

    def fn(trained, fixed, images):
        return model.stateless_call(trained, fixed, images, training=False)[0]

    trained, fixed = (
        [fill(v) for v in model.trainable_variables],
        [fill(v) for v in model.non_trainable_variables],
    )
    return fn, (trained, fixed, normal(rng, count(1, size), 224, 224, 3))


@program
def cnn_train(rng, size):
    """A six-layer VGG with batch norm on CIFAR-sized images."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for channels in (32, 64, 128):
                for _ in range(2):
                    x = nn.Conv(channels, (3, 3), use_bias=False)(x)
                    x = nn.relu(nn.BatchNorm(use_running_average=False)(x))
                x = nn.max_pool(x, (2, 2), (2, 2))
            return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))

    def loss(params, stats, images, labels):
        logits, _ = Net().apply({"params": params, "batch_stats": stats}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    images = normal(rng, count(32, size), 32, 32, 3)
    v = variables(rng, Net(), images)
    return training(
        loss, optax.sgd(0.05, 0.9), v["params"], v["batch_stats"], images, indices(rng, 10, len(images))
    )
