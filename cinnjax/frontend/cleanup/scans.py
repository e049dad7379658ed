"""Takes out of each scan what differentiation has put in, and its recurrence does not need.

The forward scan may stack a value that is the same on every trip, such as joined weights. The backward one
adds a thin product to each weight's gradient on every trip, and so reads and writes all of that each time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jax import lax
from jax.extend.core import JaxprEqn, Var

from cinnjax.frontend.cleanup.equality import Keys
from cinnjax.jax_ir import compat, jaxprs
from cinnjax.jax_ir.compat import Atom, Jaxpr
from cinnjax.jax_ir.jaxprs import shape, size_in_bytes, variables
from cinnjax.policy.partition import multiplies_after_loop

_VIEWS = frozenset({"reshape", "slice", "split", "squeeze", "transpose"})


def with_lean_scans(flat: Jaxpr) -> Jaxpr:
    """The same object if nothing changes. What is replaced is left dead, and bodies may share variables."""
    eqns: list[JaxprEqn] = []
    repeated: dict[Var, Atom] = {}
    for eqn in flat.eqns:
        old = [body for _, body in jaxprs.bodies(eqn)]
        if (new := [*map(with_lean_scans, old)]) != old:
            eqn = jaxprs.with_bodies(eqn, new)
        if not _can_change(eqn):
            eqns.append(eqn)
            continue
        scan = _Scan.of(eqn)
        scan.read_once(repeated)
        before, after = scan.stack_nothing_invariant(repeated), scan.multiply_afterwards()
        eqns += [*before, scan.equation(), *after]
    return flat if eqns == flat.eqns else compat.with_equations(flat, eqns)


def _can_change(eqn: JaxprEqn) -> bool:
    if compat.own_name(eqn) != "scan" or not jaxprs.is_plain(eqn):
        return False
    arrays = (
        *eqn.invars,
        *eqn.outvars,
        *(var for inner in eqn.params["jaxpr"].eqns for var in inner.outvars),
    )
    return (
        isinstance(n := eqn.params["length"], int)
        and n > 1
        and all(compat.is_unsharded(x.aval) for x in arrays)
    )


@dataclass(frozen=True, slots=True)
class _Carry:
    first: Atom
    next: Atom
    last: Var


@dataclass(slots=True)
class _Scan:
    """The first three map each input of the body to what it comes from. `stacks` has each result's slices."""

    constants: dict[Var, Atom]
    carries: dict[Var, _Carry]
    slices: dict[Var, Atom]
    stacks: dict[Var, Atom]
    eqns: list[JaxprEqn]
    original: JaxprEqn

    @staticmethod
    def of(eqn: JaxprEqn) -> _Scan:
        body, carried = compat.opened(eqn.params["jaxpr"])[0], compat.carries(eqn, "jaxpr")
        inputs, results = (
            [*zip(body.invars, eqn.invars, strict=True)],
            [*zip(eqn.outvars, body.outvars, strict=True)],
        )
        pairs = zip(inputs[carried.start : carried.stop], results, strict=False)
        carries = {var: _Carry(first, following, last) for (var, first), (last, following) in pairs}
        parts = (
            dict(inputs[: carried.start]),
            carries,
            dict(inputs[carried.stop :]),
            dict(results[len(carried) :]),
        )
        return _Scan(*parts, list(body.eqns), eqn)

    @property
    def results(self) -> list[Atom]:
        return [*(carry.next for carry in self.carries.values()), *self.stacks.values()]

    def equation(self) -> JaxprEqn:
        old, carries = self.original, self.carries.values()
        operands = [*self.constants.values()], [carry.first for carry in carries], [*self.slices.values()]
        outvars = [*(carry.last for carry in carries), *self.stacks]
        if [*operands[0], *operands[1], *operands[2]] == [*old.invars] and outvars == [*old.outvars]:
            return old
        invars, eqns = [*self.constants, *self.carries, *self.slices], jaxprs.live(self.eqns, self.results)
        return compat.new_scan(
            old, compat.edited(old.params["jaxpr"], invars, self.results, eqns), operands, outvars
        )

    def stacked_type(self, atom: Atom) -> compat.Aval:
        return compat.resized(atom.aval, (self.original.params["length"], *shape(atom)))

    def read_once(self, repeated: dict[Var, Atom]) -> None:
        """Slices of a stack that has one value `repeated` become constants."""
        for var, stack in list(self.slices.items()):
            if isinstance(stack, Var) and stack in repeated and repeated[stack].aval == var.aval:
                self.constants[var] = repeated[stack]
                del self.slices[var]

    def stack_nothing_invariant(self, repeated: dict[Var, Atom]) -> list[JaxprEqn]:
        """for t: ys[t] = f(w)    ->    y = f(w); ys = broadcast(y)"""
        known = self.invariants()
        same = {stack: x for stack, x in self.stacks.items() if isinstance(x, Var) and x in known}
        values, inputs = [*same.values()], [*self.constants]
        before, outer = jaxprs.copied(
            jaxprs.live(self.eqns, values), inputs, [*self.constants.values()], values
        )
        for stack, value in zip(same, outer, strict=True):
            axes = tuple(range(1, len(shape(stack))))
            params = {"shape": shape(stack), "broadcast_dimensions": axes, "sharding": None}
            before.append(
                compat.new_equation(self.original, lax.broadcast_in_dim_p, [value], [stack], **params)
            )
            repeated[stack] = value
            del self.stacks[stack]
        moved = {var: (Var(var.aval), x) for var, x in zip(values, outer, strict=True) if var not in inputs}
        self.constants |= dict(moved.values())
        renamed: dict[Var, Atom] = {var: new for var, (new, _) in moved.items()}
        self.eqns = [eqn.replace(jaxprs.substituted(eqn.invars, renamed)) for eqn in self.eqns]
        return before

    def invariants(self) -> set[Var]:
        """Of what the stacks are made from. `rng_uniform` has no effect, yet differs from trip to trip."""
        inputs, keys = [*self.constants], Keys()
        alike = jaxprs.determined_by(self.eqns, inputs).intersection(variables(self.stacks.values()))
        repeatable = [eqn for eqn in jaxprs.live(self.eqns, alike) if keys.equation(eqn) is not None]
        return jaxprs.determined_by(repeatable, inputs)

    def multiply_afterwards(self) -> list[JaxprEqn]:
        """for t: s += a[t] @ b[t]    ->    s += einsum("tik,tkj->ij", a, b)

        The operands' new stacks take no more memory than those which the scan reads anyway.
        """
        sums, after = self.sums(), list[JaxprEqn]()
        room = sum(map(size_in_bytes, self.slices))
        for product in [eqn for eqn in self.eqns if sums and compat.own_name(eqn) == "dot_general"]:
            users = self.only_summed(product, sums)
            known = {*self.slices, *variables(self.stacks.values())}
            needed = sum(size_in_bytes(var) for var in {*variables(product.invars)} - known)
            varies = all(isinstance(x, Var) and x not in self.constants for x in product.invars)
            if users and varies and needed <= room and multiplies_after_loop(product):
                room -= needed
                after += self.summed(product, users, sums)
        return after

    def sums(self) -> dict[JaxprEqn, Var]:
        """The additions that make a carry from itself, where nothing else reads it."""
        uses = Counter(variables([*self.results, *(atom for eqn in self.eqns for atom in eqn.invars)]))
        additions = {e.outvars[0]: e for e in self.eqns if compat.own_name(e) in ("add", "add_any")}
        found = {}
        for var, carry in self.carries.items():
            eqn = additions.get(carry.next) if isinstance(carry.next, Var) else None
            if eqn and var in variables(eqn.invars) and uses[var] == uses[eqn.outvars[0]] == 1:
                found[eqn] = var
        return found

    def only_summed(self, product: JaxprEqn, sums: dict[JaxprEqn, Var]) -> list[JaxprEqn]:
        """The views and `sums` that a product goes through, if it goes nowhere else."""
        reached, users = set(product.outvars), []
        for eqn in self.eqns:
            if not reached.isdisjoint(variables(eqn.invars)):
                if eqn not in sums and compat.own_name(eqn) not in _VIEWS:
                    return []
                users.append(eqn)
                reached.update(() if eqn in sums else eqn.outvars)
        return users if reached.isdisjoint(variables(self.results)) else []

    def summed(
        self, product: JaxprEqn, users: Sequence[JaxprEqn], sums: dict[JaxprEqn, Var]
    ) -> list[JaxprEqn]:
        """The product of the stacks and its `users`, for after the scan, which loses the carries."""
        contracted, batch = (
            [tuple(d + 1 for d in x) for x in pair] for pair in product.params["dimension_numbers"]
        )
        params = product.params | {"dimension_numbers": (tuple((0, *x) for x in contracted), tuple(batch))}
        after = [product.replace([*map(self.stack_of, variables(product.invars))], params=params)]
        for eqn in users:
            if eqn in sums:
                carry = self.carries.pop(sums[eqn])
                eqn = eqn.replace(jaxprs.substituted(eqn.invars, {sums[eqn]: carry.first}), [carry.last])
            after.append(eqn)
        self.eqns = [eqn for eqn in self.eqns if eqn is not product and eqn not in users]
        return after

    def stack_of(self, var: Var) -> Atom:
        if var in self.slices:
            return self.slices[var]
        stack = next((x for x, value in self.stacks.items() if value is var), None)
        stack = stack or Var(self.stacked_type(var))
        self.stacks[stack] = var
        return stack
