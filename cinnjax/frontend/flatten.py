"""Inlines calls, so that groups can cross the boundaries of the user's functions and of JAX's.

It edits equations and does not trace them again, so types, effects and contexts survive. In the result,
constants are equations, nothing is dead, and the bodies of loops are flat too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend import foreign
from cinnjax.frontend.decompose import resize
from cinnjax.jax_ir import compat, jaxprs, primitives
from cinnjax.jax_ir.compat import Atom, Jaxpr
from cinnjax.options import Marked, Options, mark, options_in

_IDENTITIES = frozenset({"copy", "name", "stop_gradient"})


def flatten(jaxpr: Jaxpr, options: Options, platform: str) -> Jaxpr:
    """`jaxpr` without calls, but for those with their own shardings, layouts or `fuse` options."""
    return _flatten(jaxpr, options, platform, None)


def _flatten(jaxpr: Jaxpr, options: Options, platform: str, call: Any) -> Jaxpr:
    flat = _Flat(options, platform)
    invars = compat.opened(jaxpr)[0].invars
    outvars = flat.inline(jaxpr, invars, call)
    eqns = resize.with_taps(flat.eqns, flat.resize_products)
    return compat.edited(jaxpr, invars, outvars, jaxprs.live(eqns, outvars))


@dataclass(slots=True)
class _Flat:
    options: Options
    platform: str
    eqns: list[JaxprEqn] = field(default_factory=list)
    constants: dict[tuple[int, Any], Var] = field(default_factory=dict)
    resize_products: list[int] = field(default_factory=list)

    def inline(self, jaxpr: Jaxpr, arguments: Sequence[Atom], call: Any) -> list[Atom]:
        """Appends a copy of `jaxpr` with new variables, and returns its results."""
        inner, values = compat.opened(jaxpr)
        renamed: dict[Var, Atom] = dict(zip(inner.invars, arguments, strict=True))
        renamed.update((v, self.constant(v, value)) for v, value in zip(inner.constvars, values, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [renamed[atom] if isinstance(atom, Var) else atom for atom in atoms]

        for eqn in inner.eqns:
            source = eqn.source_info
            if call is not None:
                source = compat.nested_source(call, source)
            results = self.add(eqn.replace(invars=read(eqn.invars), source_info=source))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(inner.outvars)

    def add(self, eqn: JaxprEqn) -> Sequence[Atom]:
        options = options_in(name := eqn.params.get("name")) or self.options
        if options.tuned and isinstance(name, Marked):
            options = options.for_program(jaxprs.signature(eqn.params["jaxpr"]))
            eqn = eqn.replace(params=eqn.params | {"name": mark(name.function, options, name)})
        if self.options.covers(options) and not compat.is_placed(eqn):
            if _is_identity(eqn):
                return eqn.invars
            if (called := compat.callee(eqn, self.platform)) is not None:
                return self.add_call(eqn, called[0], list(called[1]))
            if (insides := foreign.insides(eqn, options, self.platform)) is not None:
                return self.inline(insides, eqn.invars, eqn.source_info)
        if nested := jaxprs.bodies(eqn):
            flat = [_flatten(body, options, self.platform, eqn.source_info) for _, body in nested]
            eqn = jaxprs.with_bodies(eqn, flat)
        eqn.outvars = [Var(v.aval) for v in eqn.outvars]
        self.eqns.append(eqn)
        return eqn.outvars

    def add_call(self, eqn: JaxprEqn, jaxpr: Jaxpr, arguments: list[Atom]) -> list[Atom]:
        if barred := compat.barred_operands(eqn):
            before = [arguments[i] for i in barred]
            after = [Var(atom.aval) for atom in before]
            self.eqns.append(compat.new_equation(eqn, compat.barrier_primitive(), before, after))
            for i, var in zip(barred, after, strict=True):
                arguments[i] = var
        start = len(self.eqns)
        results = self.inline(jaxpr, arguments, eqn.source_info)
        if resize.is_resize(eqn):
            added = range(start, len(self.eqns))
            self.resize_products += [i for i in added if self.eqns[i].primitive.name == "dot_general"]
        return results

    def constant(self, var: Var, value: Any) -> Var:
        key = id(value), var.aval
        if key not in self.constants:
            self.constants[key] = Var(var.aval)
            self.eqns.append(primitives.constant(self.constants[key], value))
        return self.constants[key]


def _is_identity(eqn: JaxprEqn) -> bool:
    if compat.own_name(eqn) == "device_put":
        return all(device is None for device in eqn.params["devices"])
    if compat.own_name(eqn) == "reshard":  # `grad` adds these even on a mesh of one device
        after: compat.Aval = eqn.outvars[0].aval
        return bool(after.sharding.mesh.size == 1)
    return compat.own_name(eqn) in _IDENTITIES and len(eqn.invars) == len(eqn.outvars) and not eqn.effects
