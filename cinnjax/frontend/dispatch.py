"""Has XLA run a long program on a thread of its own, so that the call returns and a wait yields to Ctrl-C.

XLA keeps a CPU program on the caller's thread if it counts fewer than 1,000 flops, and it counts none for a
custom call. So a long program gets ballast: flops in a branch that is never taken, once, outside every loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from cinnjax.frontend.platforms import Calls
from cinnjax.jax_ir import compat
from cinnjax.jax_ir.primitives import kernel_p
from cinnjax.policy.estimate import LONG_SECONDS
from cinnjax.runtime.ffi import UNREACHED

# The barrier hides which branch is taken, and the call's side effect keeps the other alive.
_BALLAST = """
func.func @main() {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %branch = stablehlo.optimization_barrier %zero : tensor<i32>
  "stablehlo.case"(%branch) ({ stablehlo.return }, {
    %a = stablehlo.broadcast_in_dim %branch, dims = [] : (tensor<i32>) -> tensor<65536xi32>
    %b = stablehlo.iota dim = 0 : tensor<65536xi32>
    %flops = stablehlo.xor %a, %b : tensor<65536xi32>
    %one = stablehlo.dynamic_slice %flops, %branch, sizes = [1]
      : (tensor<65536xi32>, tensor<i32>) -> tensor<1xi32>
    stablehlo.custom_call @TARGET(%one) {api_version = 4 : i32, backend_config = {}, has_side_effect = true}
      : (tensor<1xi32>) -> ()
    stablehlo.return
  }) : (tensor<i32>) -> ()
  return
}
"""


def make_asynchronous_if_long(module: ir.Module, jaxpr: compat.Jaxpr) -> None:
    """Adds the ballast to `module`, which `jaxpr` was lowered to, if our calls in it are long in all."""
    if _seconds(jaxpr, {}) < LONG_SECONDS:
        return
    with module.context, ir.Location.unknown():
        ballast = ir.Module.parse(_BALLAST.replace("TARGET", UNREACHED))
        name = mlir.merge_mlir_modules(module, "ballast", ballast)
        with ir.InsertionPoint.at_block_begin(ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]):
            func.CallOp([], name, [])


def _seconds(jaxpr: compat.Jaxpr, known: dict[compat.Jaxpr, float]) -> float:
    """The time of our calls. Any of it in an open-ended loop is infinite."""

    def terms() -> Iterator[float]:
        for eqn in jaxpr.eqns:
            if eqn.primitive is kernel_p and isinstance((decision := eqn.params["decision"]).code, Calls):
                yield math.inf if decision.estimate.is_open_ended else decision.estimate.ours
            trips = math.inf if eqn.primitive.name == "while" else eqn.params.get("length", 1)
            for inner in compat.jaxprs_in(eqn.params.values()):
                if (seconds := _seconds(inner, known)) and trips:
                    yield trips * seconds

    if jaxpr not in known:
        known[jaxpr] = sum(terms())
    return known[jaxpr]
