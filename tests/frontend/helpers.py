"""Lets the front half be tested apart from the back half."""

import contextlib
import re
from unittest import mock

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

import cinnjax
from cinnjax import api
from cinnjax.frontend import platforms


def partition_of(fn, *args, platform="cpu", **options):
    return api.program(api.origin(cinnjax.fuse(fn, **options)), args, {}, platform).partition()


def reasons(partition):
    return {refusal.primitive: refusal.reason for refusal in partition.refusals}


def calls(lowered):
    """How many groups became calls: to our kernels, or to their stand-ins."""
    return len(re.findall(r"call @cinnjax", lowered.as_text()))


@contextlib.contextmanager
def modules_on_xla():
    """In this block, XLA runs the very module that the back half would get, in place of our kernels."""

    def compile_group(group, module):
        text = str(module)
        assert "custom_call" not in text and "sdy." not in text, text

        def call(ctx, *args):
            context = ctx.module_context
            name = mlir.merge_mlir_modules(
                context.module, "cinnjax_module", ir.Module.parse(text), dst_symtab=context.symbol_table
            )
            return func.CallOp(context.symbol_table[name], list(args)).results

        return call

    with mock.patch.dict(platforms.PLATFORMS, cpu=platforms.Platform(lambda: None, compile_group)):
        yield


BACK_HALVES = {"modules": modules_on_xla, "kernels": contextlib.nullcontext}
