"""Elementary functions, written in the scalar IR so that they inline and vectorise on any target.

Each is within 4 ulp over its whole range, whether or not the processor flushes subnormals. A result below the
normal range may be zero.
"""

from __future__ import annotations

from collections.abc import Callable

from cinnjax.codegen.elementary import exponential, logarithm, power, remainder, trigonometric
from cinnjax.ir.dtypes import F32
from cinnjax.ir.expr import Expr, convert

__all__ = ["expand"]

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "tanh": exponential.tanh,
    "logistic": exponential.logistic,
    "erf": exponential.erf,
    "erfc": exponential.erfc,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "pow": power.power,
    "cbrt": power.cbrt,
    "rsqrt": power.rsqrt,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan2": trigonometric.atan2,
    "rem": remainder.remainder,
}
_WITHOUT_SUBNORMALS = _FUNCTIONS | {"log": logarithm.log_without_subnormals}


def expand(expr: Expr, *, flushes: bool = False) -> Expr | None:
    """An elementary function or a float `rem` in primitive operations and `rare`; None for any other node.

    `flushes` promises that the processor reads subnormals as zero. It saves instructions and changes no bits.
    """
    function = (_WITHOUT_SUBNORMALS if flushes else _FUNCTIONS).get(expr.op)
    if function is None or not expr.dtype.is_float:
        return None
    if expr.dtype.is_narrow:
        return convert(function(*[convert(arg, F32) for arg in expr.args]), expr.dtype)
    return function(*expr.args)
