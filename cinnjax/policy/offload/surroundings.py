"""What XLA saves by seeing the code around an equation or a group. A call of ours would hide it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import JaxprEqn, Var

from cinnjax.jax_ir import catalogue, compat, jaxprs
from cinnjax.jax_ir.compat import Atom
from cinnjax.jax_ir.jaxprs import elements, variables
from cinnjax.jax_ir.primitives import constant_p
from cinnjax.policy import partition as limits
from cinnjax.policy.estimate import Estimate
from cinnjax.policy.offload import decision
from cinnjax.policy.offload.work import Meter, moving

Reasons = dict[JaxprEqn, str]

_FOLDED_INTO_PRODUCTS = catalogue.RESHAPES | {"transpose", "convert_element_type"}

# A loop that holds one of these runs operation by operation, and pays these units for each.
_CALLS = catalogue.ROUTINES | {"ffi_call", "pure_callback", "sort", "top_k"}
_OVERHEADS = ("branch", "dispatch", "equation", "kernel", "trip")

# So much of XLA's work is hidden behind the Python that follows a call, or that makes the next one, if it
# counts so many flops and therefore changes threads. It counts a loop's body once.
_DISPATCH_SECONDS, _DISPATCHED_FLOPS = 10e-6, 1000

# A call that is made on every trip of a loop gets no benefit of the doubt: its own loops may end at once.
_FEW_TRIPS = 4


@dataclass(frozen=True, slots=True)
class Neighbours:
    """XLA would fuse a group's equations with those around it.

    It would then never store `cut_bytes` of the group's inputs and outputs, and would do only the share of
    the work that is `needed` by the slices that follow. In a loop that `is_compiled_whole`, it has no more
    overhead for an operation than we have. A group that `is_the_program` runs on the caller's thread, where
    XLA's would run beside the caller.
    """

    cut_bytes: int = 0
    needed: float = 1
    is_compiled_whole: bool = False
    is_the_program: bool = False

    def estimate(
        self, eqns: Sequence[JaxprEqn], inputs: Sequence[Atom], outputs: Sequence[Atom], meter: Meter
    ) -> Estimate:
        """The group's estimate in its place. What is cut is written on one side and read on the other."""
        flops = sum(max(map(elements, (*eqn.invars, *eqn.outvars)), default=0) for eqn in jaxprs.walk(eqns))
        saved = _DISPATCH_SECONDS * (self.is_the_program and flops >= _DISPATCHED_FLOPS)
        if self.is_compiled_whole:
            meter = replace(meter, open_ended_trips=_FEW_TRIPS)
            overhead = decision.price({u: count for u, count in meter.total(eqns).items() if u in _OVERHEADS})
            saved = overhead.xla - overhead.ours
        alone = decision.estimate(eqns, inputs, outputs, meter)
        ours = alone.ours + decision.price(moving(2 * self.cut_bytes)).ours
        return replace(alone, ours=ours, xla=max(alone.xla - saved, 0) * self.needed)


def is_fused_into_readers(eqn: JaxprEqn, platform: str) -> bool:
    """Whether XLA computes the elements of the result where they are read."""
    return all(map(_has_no_loop, _inlined(eqn, platform)))


def fuses_operands(eqn: JaxprEqn, platform: str) -> bool:
    """Whether XLA computes the elements of the operands in this equation's own loop."""
    return all(_has_no_loop(inner) or _is_reduction(inner) for inner in _inlined(eqn, platform))


def _has_no_loop(eqn: JaxprEqn) -> bool:
    kind = catalogue.SUPPORTED.get(eqn.primitive.name)
    return kind in ("element-wise", "broadcast", "injective") and jaxprs.update(eqn) is None


def _is_reduction(eqn: JaxprEqn) -> bool:
    return catalogue.SUPPORTED.get(eqn.primitive.name) == "reduction" and "axes" in eqn.params


def _inlined(eqn: JaxprEqn, platform: str) -> Iterator[JaxprEqn]:
    """The equations that XLA gets for one, which may be a call."""
    if (called := compat.callee(eqn, platform)) is None:
        yield eqn
    else:
        for inner in called[0].eqns:
            yield from _inlined(inner, platform)


def is_compiled_whole(loop: JaxprEqn, platform: str) -> bool:
    """Whether XLA may make one function of a loop, which any call in it prevents.

    Up to what size it does differs between versions. Where it does not, a yes forgoes only overheads.
    """

    def makes_call(eqn: JaxprEqn) -> bool:
        inside = (
            e for _, body in jaxprs.bodies(eqn) for outer in body.eqns for e in _inlined(outer, platform)
        )
        return bool(eqn.effects) or eqn.primitive.name in _CALLS or any(map(makes_call, inside))

    return platform == "cpu" and loop.primitive.name in ("scan", "while") and not makes_call(loop)


def free_for_xla(
    eqns: Sequence[JaxprEqn], results: set[Var], refused: Collection[JaxprEqn], fixed: Collection[Var]
) -> Reasons:
    """XLA runs the `refused` equations anyway. In a loop's body, the `fixed` inputs never change."""
    found = beside_products(eqns, results, refused)
    refused = {*refused, *found}
    found |= beside_maps(eqns, refused) | folded_constants(eqns, refused)
    return complex_writes(eqns) | invariants(eqns, fixed) | found


def beside_products(eqns: Sequence[JaxprEqn], results: set[Var], refused: Collection[JaxprEqn]) -> Reasons:
    """Transposes, reshapes and casts that only feed or follow one of XLA's products, which absorbs them."""
    products = {eqn for eqn in refused if eqn.primitive.name in catalogue.PRODUCTS}
    candidates = [e for e in eqns if e.primitive.name in _FOLDED_INTO_PRODUCTS and e not in refused]
    if not products or not candidates:
        return {}
    users: dict[Var, list[JaxprEqn]] = defaultdict(list)
    for eqn in eqns:
        for var in variables(eqn.invars):
            users[var].append(eqn)

    feeding = set(products)
    for eqn in reversed(candidates):
        if eqn.outvars[0] not in results and feeding.issuperset(users[eqn.outvars[0]]):
            feeding.add(eqn)
    following, made = set(), {eqn.outvars[0] for eqn in products}
    for eqn in candidates:
        operand = eqn.invars[0]
        if isinstance(operand, Var) and operand in made and len(users[operand]) == 1 and _is_absorbed(eqn):
            following.add(eqn)
            made.add(eqn.outvars[0])
    reason = "XLA folds it into the matrix product or convolution beside it"
    return dict.fromkeys(feeding - products | following, reason)


def _is_absorbed(eqn: JaxprEqn) -> bool:
    """A product can swap its operands, but any other order of its result costs XLA a copy, and us nothing."""
    order = tuple(eqn.params.get("permutation", ()))
    return order[:-2] == tuple(range(len(order) - 2))


def beside_maps(eqns: Sequence[JaxprEqn], refused: Collection[JaxprEqn]) -> Reasons:
    """Stretches of nothing but cheap arithmetic that touch an element-wise operation of XLA's.

    XLA runs them in that operation's loop, where a group would have to store what crosses over.
    """
    maps = {eqn for eqn in refused if _is_map(eqn) and eqn.primitive is not constant_p}
    if not maps:
        return {}
    neighbours: dict[JaxprEqn, list[JaxprEqn]] = defaultdict(list)
    makers = {var: eqn for eqn in eqns if eqn.primitive is not constant_p for var in eqn.outvars}
    for eqn in eqns:
        for maker in filter(None, map(makers.get, variables(eqn.invars))):
            neighbours[eqn].append(maker)
            neighbours[maker].append(eqn)

    left, seen = [], set(refused)
    for start in (eqn for touched in maps for eqn in neighbours[touched]):
        stretch = [] if start in seen else [start]
        seen.add(start)
        for eqn in stretch:
            stretch += [other for other in dict.fromkeys(neighbours[eqn]) if other not in seen]
            seen.update(neighbours[eqn])
        if all(eqn.primitive.name in catalogue.PATTERNS for eqn in stretch):
            left += stretch
    return dict.fromkeys(left, "XLA fuses it with the element-wise operation beside it")


def _is_map(eqn: JaxprEqn) -> bool:
    return catalogue.SUPPORTED.get(eqn.primitive.name) == "element-wise"


def folded_constants(eqns: Sequence[JaxprEqn], refused: Collection[JaxprEqn]) -> Reasons:
    """Work on large constants alone, which XLA does once, when it compiles, if JAX gives it their values."""
    folded = {}
    constants: set[Var] = set()
    for eqn in eqns:
        operands = variables(eqn.invars)
        if eqn.primitive is constant_p:
            constants.update(filter(compat.is_embedded, eqn.outvars) if limits.is_large_constant(eqn) else ())
        elif operands and constants.issuperset(operands) and eqn not in refused:
            grows = max(map(elements, eqn.outvars)) > max(map(elements, operands))
            if not grows and catalogue.kind(eqn) != "loop":
                constants.update(eqn.outvars)
                folded[eqn] = "it depends on constants alone, which XLA folds"
    return folded


def complex_writes(eqns: Sequence[JaxprEqn]) -> Reasons:
    """We copy a complex array to take its parts apart, and scatter each part by itself."""

    def hardly_changes_one(eqn: JaxprEqn, times: int) -> bool:
        if limits.is_small_write(eqn, times):
            return jaxprs.is_complex(eqn.invars[0])
        bodies = [compat.opened(body)[0] for _, body in jaxprs.bodies(eqn)]
        if eqn.primitive.name == "cond" and times == 1:
            unchanged = (var for body in bodies for var in set(variables(body.outvars)) & set(body.invars))
            if any(elements(var) > limits.LARGE_ARRAY and jaxprs.is_complex(var) for var in unchanged):
                return True
        times *= eqn.params.get("length", 1) if bodies else 1
        return any(hardly_changes_one(inner, times) for body in bodies for inner in body.eqns)

    def is_scatter(eqn: JaxprEqn) -> bool:
        if eqn.primitive.name not in jaxprs.SCATTERS or (written := jaxprs.update(eqn)) is None:
            return False
        return elements(written) > limits.LARGE_ARRAY and jaxprs.is_complex(eqn.invars[0])

    reason = "XLA writes a part of a complex array in place"
    return {eqn: reason for eqn in eqns if is_scatter(eqn) or hardly_changes_one(eqn, 1)}


def invariants(eqns: Sequence[JaxprEqn], fixed: Collection[Var]) -> Reasons:
    """Costly work on values that are `fixed` in XLA's loop. In a group, it would be done on every trip."""
    known = jaxprs.determined_by(eqns, list(fixed))
    same = [eqn for eqn in eqns if not known.isdisjoint(eqn.outvars)]
    left, needed = [], set[Var]()
    for eqn in reversed(same):
        is_cheap = eqn.primitive.name in catalogue.PATTERNS or catalogue.kind(eqn) == "injective"
        if not is_cheap or not needed.isdisjoint(eqn.outvars):
            left.append(eqn)
            needed.update(variables(eqn.invars))
    reason = "XLA moves it out of the loop, as it is the same on every trip"
    return {eqn: reason for eqn in left if eqn.primitive.name not in catalogue.VIEWS}
