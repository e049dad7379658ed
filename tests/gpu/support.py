"""Compiling for the GPU without running anything."""

import jax
import numpy as np

from cinnjax import api
from cinnjax.pipeline_gpu import compile_gpu
from cinnjax.target import Gpu


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def groups(fn, *args):
    return api.program(api.origin(fn), args, {}, "cuda").partition().groups


def compiled(fn, *args, only_if_faster=False):
    """`fn`, which must be one group, for an H100."""
    (group,) = groups(fn, *args)
    return compile_gpu(group.module(), Gpu(), group.donated, only_if_faster)
