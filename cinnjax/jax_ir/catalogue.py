"""The primitives that cinnjax knows by name. Any other is judged by the StableHLO that it lowers to."""

from __future__ import annotations

from typing import Literal, get_args

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import compat, jaxprs

Kind = Literal["element-wise", "broadcast", "injective", "reduction", "loop"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""From the simplest up. A group has the kind of its least simple equation."""

CHEAP_ARITHMETIC = frozenset(
    """abs add add_any and ceil clamp complex conj convert_element_type eq eq_to floor ge gt imag integer_pow
    is_finite le le_to lt lt_to max min mul ne neg not or real select_n shift_left shift_right_arithmetic
    shift_right_logical sign square sub xor""".split()
)

RESHAPES = frozenset({"reshape", "squeeze", "random_wrap", "random_unwrap", "pvary"})
"""These leave every element where it is in memory."""

PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})

VIEWS = RESHAPES | {"broadcast_in_dim"}

PATTERNS = CHEAP_ARITHMETIC | VIEWS | {"constant", "iota", "transpose"}
"""What masks and counts are made of. They cost next to nothing in another operation's loop."""

_NAMES: dict[Kind, str] = {
    "element-wise": f"""{" ".join(CHEAP_ARITHMETIC)} acos acosh asin asinh atan atan2 atanh cbrt clz constant
        cos cosh digamma div erf erf_inv erfc exp exp2 expm1 lgamma log log1p log2 logistic mulhi nextafter
        population_count pow pvary random_fold_in random_seed random_unwrap random_wrap reduce_precision rem
        round rsqrt sin sinh sqrt tan tanh threefry2x32""",
    "broadcast": "broadcast_in_dim iota random_bits random_split",
    "injective": """bitcast_convert_type concatenate dynamic_slice dynamic_update_slice gather pad reshape rev
        slice split squeeze stack tile transpose unstack""",
    "reduction": """argmax argmin conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum dot_general
        reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window_max reduce_window_min
        reduce_window_sum reduce_xor resize scatter scatter-add scatter-max scatter-min scatter-mul
        scatter-sub select_and_scatter_add sort top_k""",
    "loop": """bcsr_dot_general cholesky cond eigh geqrf householder_product lu lu_pivots_to_permutation ormqr
        qr random_gamma scan svd triangular_solve tridiagonal_solve while""",
}
SUPPORTED: dict[str, Kind] = {name: kind for kind, names in _NAMES.items() for name in names.split()}

ON_COMPLEX = frozenset(
    """abs add add_any broadcast_in_dim cholesky complex concatenate cond conj constant conv_general_dilated
    convert_element_type cos cumprod cumsum div dot_general dynamic_slice dynamic_update_slice eq exp gather
    imag integer_pow iota log log2 lu mul ne neg pad pvary real reduce_prod reduce_sum reduce_window_sum
    reshape rev scan scatter scatter-add scatter-sub select_n sin slice sort split sqrt square squeeze stack
    sub tile transpose triangular_solve tridiagonal_solve unstack while bcsr_dot_general pow""".split()
)
"""Those that are supported on complex numbers too."""

COMPLEX_IN_LAPACK = frozenset("eigh geqrf householder_product qr svd".split())
"""These are supported on complex numbers only on a CPU."""

CALLED_IN_KERNELS = COMPLEX_IN_LAPACK | {"cholesky", "lu", "triangular_solve"}
"""For these, a CPU kernel can call LAPACK itself."""

LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd triangular_solve
    tridiagonal""".split()
)
"""XLA hands these to LAPACK, whose matrices are column-major."""

ROUTINES = LAPACK | {"approx_top_k", "cholesky_update", "fft", "rng_bit_generator", "tridiagonal_solve"}
"""The library calls whose results depend on their operands alone."""

_REFUSED = {
    "a callback": "debug_callback debug_print io_callback pure_callback",
    "a library call": """approx_top_k call_exported cholesky_update custom_partitioning eig ffi_call fft geqp3
        hessenberg pallas_call ragged_dot_general rng_bit_generator rng_uniform schur tridiagonal""",
    "a barrier to optimisation": "optimization_barrier",
    "it places or lays out data": "device_put layout_constraint relayout reshard sharding_constraint",
    "it maps a function over devices": "shard_map",
    "a call with its own shardings, layouts or options": "jit",
}
REFUSED: dict[str, str] = {name: reason for reason, names in _REFUSED.items() for name in names.split()}


def knows(eqn: JaxprEqn) -> bool:
    """Another library may give its primitive one of these names."""
    return compat.own_name(eqn) in SUPPORTED


def kind(eqn: JaxprEqn) -> Kind:
    if known := SUPPORTED.get(eqn.primitive.name):
        return known
    results = {jaxprs.shape(v) for v in eqn.outvars}
    return "element-wise" if len(results | {jaxprs.shape(v) for v in eqn.invars} - {()}) <= 1 else "reduction"
