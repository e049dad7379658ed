"""Small questions about jaxprs that several passes ask."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from cinnjax.jax_ir import compat
from cinnjax.jax_ir.compat import Atom, Jaxpr

CONTROL_FLOW = frozenset({"scan", "while", "cond"})
SCATTERS = frozenset({"scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"})

# The parameters whose jaxprs are programs in their own right, and so can hold groups.
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "jit": ("jaxpr",),
    "shard_map": ("jaxpr",),
}


def bodies(eqn: JaxprEqn) -> list[tuple[str, Jaxpr]]:
    """The programs nested in `eqn`, each with the name of its parameter."""
    values = [(name, eqn.params[name]) for name in _BODIES.get(compat.own_name(eqn), ())]
    return [
        (name, body) for name, value in values for body in (value if isinstance(value, tuple) else [value])
    ]


def with_bodies(eqn: JaxprEqn, new: Iterable[Jaxpr]) -> JaxprEqn:
    """`eqn` with other programs in place of its `bodies`."""
    params, rest = dict(eqn.params), iter(new)
    for name in _BODIES[eqn.primitive.name]:
        params[name] = (
            tuple(next(rest) for _ in params[name]) if isinstance(params[name], tuple) else next(rest)
        )
    replaced: JaxprEqn = eqn.replace(params=params)
    return replaced


def operand_positions(eqn: JaxprEqn, parameter: str) -> Sequence[int]:
    """For each input of a body of `eqn`, the operand that it comes from."""
    everything = range(len(eqn.invars))
    if eqn.primitive.name != "while":
        return everything[eqn.primitive.name == "cond" :]
    tested, stepped = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    if parameter == "body_jaxpr":
        return everything[tested:]
    return [*everything[:tested], *everything[tested + stepped :]]


def has_batched_condition(eqn: JaxprEqn) -> bool:
    """Whether this is a `while` under `vmap`, each of whose items stops by itself."""
    return compat.own_name(eqn) == "while" and bool(eqn.params["cond_jaxpr"].out_avals[0].shape)


def is_plain(eqn: JaxprEqn) -> bool:
    """Whether only the results of `eqn` matter, and not that or where it runs."""
    return not eqn.effects and not compat.is_placed(eqn)


def is_reshape(eqn: JaxprEqn) -> bool:
    """Whether `eqn` only gives the elements of its operand another shape, in the same order."""
    name = eqn.primitive.name
    if name not in ("broadcast_in_dim", "reshape", "squeeze") or not compat.is_jaxs_own(eqn.primitive):
        return False
    if name == "broadcast_in_dim":
        axes = list(eqn.params["broadcast_dimensions"])
        return axes == sorted(axes) and elements(eqn.invars[0]) == elements(eqn.outvars[0])
    return name == "squeeze" or eqn.params["dimensions"] is None


def walk(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Each equation, followed by those of its bodies."""
    for eqn in eqns:
        yield eqn
        for _, body in bodies(eqn):
            yield from walk(body.eqns)


def count(eqns: Iterable[JaxprEqn]) -> int:
    return sum(1 for _ in walk(eqns))


def signature(jaxpr: Jaxpr) -> str:
    """Tells apart the programs that one function is traced to, by their types and their length."""
    return f"{[*map(str, jaxpr.in_avals)]} {len(jaxpr.eqns)} {[*map(str, jaxpr.out_avals)]}"


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def substituted(atoms: Iterable[Atom], renamed: Mapping[Var, Atom]) -> list[Atom]:
    return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def copied(
    eqns: Iterable[JaxprEqn], inputs: Sequence[Var], arguments: Sequence[Atom], results: Sequence[Atom]
) -> tuple[list[JaxprEqn], list[Atom]]:
    """`eqns` with new variables and with `arguments` for `inputs`, and what `results` are then."""
    renamed, copies = dict(zip(inputs, arguments, strict=True)), []
    for eqn in eqns:
        copies.append(eqn.replace(substituted(eqn.invars, renamed), [Var(var.aval) for var in eqn.outvars]))
        renamed.update(zip(eqn.outvars, copies[-1].outvars, strict=True))
    return copies, substituted(results, renamed)


def determined_by(eqns: Iterable[JaxprEqn], inputs: Sequence[Var]) -> set[Var]:
    """`inputs`, and what is computed from some of them and otherwise only from constants."""
    known, constant = set(inputs), set[Var]()
    for eqn in eqns if known else ():
        if not eqn.effects:
            operands = [var for var in variables(eqn.invars) if var not in constant]
            if known.issuperset(operands):
                (known if operands else constant).update(eqn.outvars)
    return known


def live(eqns: Sequence[JaxprEqn], results: Iterable[Atom]) -> list[JaxprEqn]:
    """The equations that have an effect or contribute to `results`."""
    needed, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            kept.append(eqn)
            needed.update(variables(eqn.invars))
    return kept[::-1]


def ancestors(
    roots: Iterable[Atom], producer: Callable[[Var], int | None], eqns: Sequence[JaxprEqn]
) -> set[int]:
    """The positions of the equations behind `roots`, as far back as `producer` knows them."""
    found: set[int] = set()
    pending = variables(roots)
    while pending:
        position = producer(pending.pop())
        if position is not None and position not in found:
            found.add(position)
            pending += variables(eqns[position].invars)
    return found


def shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", jax.dtypes.float0)


def update(eqn: JaxprEqn) -> Atom | None:
    """What `eqn` writes into a part of its first operand, if it does."""
    position = 2 if eqn.primitive.name in SCATTERS else int(eqn.primitive.name == "dynamic_update_slice")
    return eqn.invars[position] if position and compat.is_jaxs_own(eqn.primitive) else None


def sorted_length(eqn: JaxprEqn) -> int:
    """The axis of a `sort` or `top_k`."""
    axis: int = eqn.params.get("dimension", eqn.params.get("axis", -1))
    return shape(eqn.invars[0])[axis]


def is_complex(atom: Any) -> bool:
    return bool(jnp.issubdtype(dtype(atom), jnp.complexfloating))


def elements(atom: Atom) -> int:
    return math.prod(shape(atom))


def size_in_bytes(atom: Atom) -> int:
    """0 for whatever is not an array of a type that tells its size."""
    return elements(atom) * int(getattr(dtype(atom), "itemsize", 0)) if compat.is_array(atom.aval) else 0
