"""How each platform turns a group's module into calls. One that is not listed gets jitted groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from cinnjax.frontend import layouts
from cinnjax.frontend.group import Group
from cinnjax.jax_ir import compat
from cinnjax.options import Options, mark
from cinnjax.runtime import gpu, gpu_selftest, load, machine
from cinnjax.target import Gpu, Target


@dataclass(frozen=True, slots=True)
class Platform:
    """`unsupported` tells why this machine cannot run kernels. Either function may raise `SettingError`."""

    target: Callable[[], Target]
    unsupported: Callable[[], str | None]

    def request(self, group: Group) -> load.Request:
        return load.Request(self.target(), group.donated, group.plan, group.options.backend == "auto")

    def compile(self, group: Group, module: ir.Module) -> compat.Rule:
        """The lowering rule that calls a group's code, or raises `Declined`.

        A GPU's self-test waits for the first group that is taken, so a program with none never pays for it.
        """
        request = self.request(group)
        loaded = load.load(module, group.name, request)
        for device in gpu.devices() if isinstance(request.target, Gpu) else ():
            gpu_selftest.require(device, _natively)
        return Calls.of(group, loaded)


@dataclass(frozen=True, slots=True, eq=False)
class Calls:
    """Lowers to custom calls on one device's arrays, with keys as words. XLA allocates what lies between."""

    loaded: load.Loaded
    by_columns: frozenset[int]  # the numbers of the arrays that are column-major

    @staticmethod
    def of(group: Group, loaded: load.Loaded) -> Calls:
        numbered = *enumerate(group.inputs), *zip(loaded.artifact.outputs, group.outputs, strict=True)
        return Calls(loaded, frozenset(number for number, var in numbered if var in group.by_columns))

    def __call__(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        artifact = self.loaded.artifact
        types = [compat.array_type((size,), jnp.dtype(name)) for name, size in artifact.arrays]
        for number, aval in (*enumerate(ctx.avals_in), *zip(artifact.outputs, ctx.avals_out, strict=True)):
            types[number] = aval
        values = dict(enumerate(args))
        minor_first = {n: layouts.order(types[n].ndim)[::-1] for n in self.by_columns}
        for code, (target, attributes) in zip(artifact.calls, self.loaded.targets, strict=True):
            operands, results = {number: n for n, number in enumerate(code.operands)}, code.results
            aliases = {operands[number]: n for n, number in enumerate(results) if number in operands}
            typed = ctx.replace(avals_in=[types[n] for n in operands], avals_out=[types[n] for n in results])
            rule = jax.ffi.ffi_lowering(
                target,
                operand_layouts=[*map(minor_first.get, operands)],
                result_layouts=[*map(minor_first.get, results)],
                operand_output_aliases=aliases,
            )
            values.update(
                zip(results, rule(typed, *[values[n] for n in operands], **attributes), strict=True)
            )
        # No launch writes an empty result.
        return [
            values[n] if n in values else mlir.ir_constant(np.zeros(types[n].shape, types[n].dtype))
            for n in artifact.outputs
        ]


def _natively(function: Callable[..., Any]) -> Any:
    """`fuse(function, backend="native")`, for a function that is called once and has no other use."""
    function.__name__ = mark(function.__name__, Options("native"))
    return jax.jit(function)


PLATFORMS = {
    "cpu": Platform(lambda: machine.host(), lambda: machine.unsupported()),
    "cuda": Platform(lambda: gpu.TARGET, lambda: gpu.unfit(gpu.devices())),
}
