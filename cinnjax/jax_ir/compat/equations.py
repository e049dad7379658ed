"""Jaxprs and their equations.

Up to 0.10 a jaxpr and its constants are two classes; later they are one. Here, `Jaxpr` stands for either.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax._src import config, effects
from jax._src import core as private_core
from jax._src.interpreters import partial_eval
from jax.extend import core

from cinnjax.jax_ir.compat.avals import Aval
from cinnjax.jax_ir.compat.primitives import own_name

Jaxpr: TypeAlias = Any
Atom: TypeAlias = core.Var | core.Literal

_ONE_CLASS = hasattr(core.Jaxpr, "consts")
_ClosedJaxpr: Any = core.Jaxpr if _ONE_CLASS else getattr(private_core, "ClosedJaxpr")  # noqa: B009
_JAXPRS = core.Jaxpr, _ClosedJaxpr


def is_jaxpr(value: object) -> bool:
    return isinstance(value, _JAXPRS)


def jaxprs_in(values: Iterable[object]) -> Iterator[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    for value in values:
        if isinstance(value, tuple):
            yield from jaxprs_in(value)
        elif is_jaxpr(value):
            yield value


def opened(jaxpr: Jaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations and variables of a jaxpr, and the values of its `constvars`."""
    if not isinstance(jaxpr, _ClosedJaxpr):
        return jaxpr, ()
    return jaxpr if _ONE_CLASS else jaxpr.jaxpr, jaxpr.consts


def new_jaxpr(
    invars: Sequence[core.Var],
    outvars: Sequence[Atom],
    eqns: Sequence[core.JaxprEqn],
    constants: Mapping[core.Var, Any] | None = None,
) -> Jaxpr:
    """A closed jaxpr without effects."""
    constants = constants or {}
    info = core.DebugInfo("cinnjax", "group", None, None)
    if _ONE_CLASS:
        return core.Jaxpr(
            list(constants), invars, outvars, eqns, debug_info=info, consts=[*constants.values()]
        )
    return _ClosedJaxpr(
        core.Jaxpr(list(constants), invars, outvars, eqns, debug_info=info), [*constants.values()]
    )


def edited(
    jaxpr: Jaxpr, invars: Sequence[core.Var], outvars: Sequence[Atom], eqns: Sequence[core.JaxprEqn]
) -> Jaxpr:
    """A jaxpr without constants that can stand where `jaxpr` stood."""
    old, _ = opened(jaxpr)
    is_alike = (len(invars), len(outvars)) == (len(old.invars), len(old.outvars))
    info = old.debug_info if is_alike else old.debug_info.with_unknown_names()
    new = core.Jaxpr([], invars, outvars, eqns, old.effects, info)
    return new if old is jaxpr else _ClosedJaxpr(new, [])


def with_equations(jaxpr: Jaxpr, eqns: Sequence[core.JaxprEqn]) -> Jaxpr:
    old, values = opened(jaxpr)
    new = old.replace(eqns=eqns)
    return new if old is jaxpr else _ClosedJaxpr(new, values)


def new_equation(
    like: core.JaxprEqn | None,
    primitive: core.Primitive,
    invars: Sequence[Atom],
    outvars: Sequence[core.Var],
    **params: Any,
) -> core.JaxprEqn:
    """An equation without effects, with the source and context of `like`."""
    where = () if like is None else (like.source_info, like.ctx)
    return core.new_jaxpr_eqn(list(invars), list(outvars), primitive, params, core.no_effects, *where)


def callee(eqn: core.JaxprEqn, platform: str) -> tuple[Jaxpr, Sequence[Atom]] | None:
    """If `eqn` does no more than call a jaxpr once it is lowered: that jaxpr and its arguments."""
    found = _callee(eqn, platform)
    if found is None or not found[0].is_high:
        return found
    # A rule that traces its callee again expands high-level primitives only then. They have no lowering.
    with eqn.ctx.manager:
        return partial_eval.lower_jaxpr2(found[0]), found[1]


def with_callee(eqn: core.JaxprEqn, platform: str, new: Jaxpr) -> core.JaxprEqn:
    """`eqn` with another jaxpr in place of its `callee`."""
    old, _ = _callee(eqn, platform) or (None, ())

    def replaced(value: Any) -> Any:
        if isinstance(value, tuple) and any(item is old for item in value):
            return getattr(value, "_make", tuple)(map(replaced, value))
        return new if value is old else value

    changed: core.JaxprEqn = eqn.replace(params={name: replaced(value) for name, value in eqn.params.items()})
    return changed


def _callee(eqn: core.JaxprEqn, platform: str) -> tuple[Jaxpr, Sequence[Atom]] | None:
    params, operands = eqn.params, eqn.invars
    match own_name(eqn):
        case "jit":
            placed = (*params["in_shardings"], *params["out_shardings"])
            laid_out = (*params["in_layouts"], *params["out_layouts"])
            if any(isinstance(s, jax.sharding.Sharding) for s in placed) or any(
                x is not None for x in laid_out
            ):
                return None
            return params["jaxpr"], operands
        case "call" | "closed_call" | "eval_jaxpr" | "custom_jvp_call" | "custom_vjp_call" | "remat2":
            return params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], operands
        case "custom_vmap_call":
            return params["call"], operands
        case "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            return params["jaxprs"].solve, [
                *operands[start : start + lengths.solve],
                *operands[sum(lengths) :],
            ]
        case "cond" if (choices := params.get("branches_platforms")) is not None:
            for branch, platforms in zip(params["branches"], choices, strict=True):
                if platforms is None or platform in platforms:
                    return branch, operands[1:]
    return None


def barred_operands(eqn: core.JaxprEqn) -> list[int]:
    """The operands that a rematerialised call passes through a barrier, lest XLA undo the recomputation."""
    if eqn.primitive.name != "remat2" or not eqn.params["differentiated"]:
        return []
    barred = eqn.params["prevent_cse"]
    return [i for i in range(len(eqn.invars)) if (barred if isinstance(barred, bool) else barred[i])]


def carries(eqn: core.JaxprEqn, parameter: str) -> range:
    """Which inputs of the jaxpr in `eqn.params[parameter]` are a loop's carries."""
    if eqn.primitive.name == "while":
        return range(eqn.params[parameter.replace("jaxpr", "nconsts")], len(eqn.params[parameter].in_avals))
    if eqn.primitive.name != "scan":
        return range(0)
    # The parameters that count scan's operands differ between versions, but what it slices loses an axis.
    body = eqn.params[parameter]

    def whole(outer: Sequence[Any], inner: Sequence[Aval]) -> int:
        return sum(
            getattr(v.aval, "shape", ()) == getattr(a, "shape", ()) for v, a in zip(outer, inner, strict=True)
        )

    end = whole(eqn.invars, body.in_avals)
    return range(end - whole(eqn.outvars, body.out_avals), end)


def narrowed(eqn: core.JaxprEqn, operands: Sequence[bool], results: Sequence[bool]) -> core.JaxprEqn:
    """`eqn` with only these operands and results, and with parameters that count them. Its bodies stay."""
    params = dict(eqn.params)
    if "ft_in" in params:
        params["ft_in"] = params["ft_in"].filter_with_mask(operands)
        params["ft_out"] = params["ft_out"].filter_with_mask(results)
    start = 0
    for name in ("cond_nconsts", "body_nconsts", "num_consts", "num_carry"):
        if name in params:
            start, params[name] = start + params[name], sum(operands[start : start + params[name]])
    invars, outvars = itertools.compress(eqn.invars, operands), itertools.compress(eqn.outvars, results)
    narrower: core.JaxprEqn = eqn.replace(list(invars), list(outvars), params=params)
    return narrower


def with_loop_constants(loop: core.JaxprEqn, constants: Sequence[Atom]) -> core.JaxprEqn:
    """`loop` with operands for new first inputs of its body."""
    params, start = dict(loop.params), loop.params.get("cond_nconsts", 0)
    if "ft_in" in params:
        flattree = importlib.import_module("jax._src.flattree")
        old, *others = params["ft_in"].unpack()
        params["ft_in"] = flattree.pack((flattree.nones(len(constants) + len(old)), *others))
    else:
        params["body_nconsts" if loop.primitive.name == "while" else "num_consts"] += len(constants)
    wider: core.JaxprEqn = loop.replace(
        [*loop.invars[:start], *constants, *loop.invars[start:]], params=params
    )
    return wider


def new_scan(
    like: core.JaxprEqn, body: Jaxpr, operands: Sequence[Sequence[Atom]], outvars: Sequence[core.Var]
) -> core.JaxprEqn:
    """A scan of as many trips as `like`. Its `operands` are the constants, the carries and the stacks."""
    params, counts = like.params | {"jaxpr": body}, [*map(len, operands)]
    if "ft_in" in params:
        flattree = importlib.import_module("jax._src.flattree")
        for name, parts in ("ft_in", counts), ("ft_out", (counts[1], len(outvars) - counts[1])):
            params[name] = flattree.pack(tuple(map(flattree.nones, parts)))
    else:
        params["num_consts"], params["num_carry"], _ = counts
    scan: core.JaxprEqn = like.replace([*itertools.chain(*operands)], list(outvars), params=params)
    return scan


def has_effects_on_operands(eqn: core.JaxprEqn) -> bool:
    """Such an effect, as a write to a ref is, names its operand, which then has to keep its place."""
    return any(isinstance(effect, effects.JaxprInputEffect) for effect in eqn.effects)


def is_placed(eqn: core.JaxprEqn) -> bool:
    """Whether the user attached `compute_on` or XLA metadata to an equation."""
    return _is_placed(eqn.ctx)


@functools.lru_cache(maxsize=256)
def _is_placed(context: Any) -> bool:
    with context.manager:
        return bool(context.xla_metadata or config.compute_on_context_manager.value)


def is_embedded(constant: core.Var) -> bool:
    """Whether XLA gets a closed-over value as a literal, which it can fold, and not as an argument."""
    settings = jax.config.values
    if not settings.get("jax_use_simplified_jaxpr_constants", True):
        return True
    aval: Aval = constant.aval
    limit = settings.get("jax_embedded_constants_max_bytes", 0)
    return bool(limit < 0 or aval.size * aval.dtype.itemsize <= limit)
