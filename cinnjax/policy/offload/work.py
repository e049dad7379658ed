"""Counts the work in equations, in the units that `rates.py` prices."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import catalogue, jaxprs
from cinnjax.jax_ir.jaxprs import elements, shape
from cinnjax.policy.estimate import Work
from cinnjax.policy.offload import factorisations, products, sorts
from cinnjax.target import Cpu

# A loop that ends on its data gets the benefit of the doubt: it counts for this many trips.
OPEN_ENDED_TRIPS = 256

# So much of a program's data is taken to stay in the last cache from one use to the next.
_CACHED_BYTES = 8 << 20

# A dense row of so many elements fills a vector.
_LANES = 8

_FREE = catalogue.VIEWS | {"constant", "iota"}
_RANDOM = frozenset({"random_bits", "random_fold_in", "random_split", "threefry2x32"})


@dataclass(frozen=True, slots=True)
class Meter:
    """`cpu` is None on any other platform. `opaque` measures a primitive with no rule here."""

    cpu: Cpu | None
    opaque: Callable[[JaxprEqn], Work]
    open_ended_trips: int = OPEN_ENDED_TRIPS

    def total(self, eqns: Iterable[JaxprEqn]) -> Work:
        found: Work = defaultdict(float)
        for eqn, times in self.runs(eqns):
            work = self.one(eqn)
            for unit, count in work.items():
                found[unit] += count * times
            if times > 1 or work.get("open_ended"):  # XLA takes each trip's values through memory.
                found["looped_word"] += work.get("cheap_word", 0) * times
            else:  # XLA's runtime starts each kernel by itself, and a join ends a fusion.
                found["dispatch"] += work.get("kernel", 0) + (eqn.primitive.name in ("concatenate", "pad"))
        return found

    def runs(self, eqns: Iterable[JaxprEqn], times: float = 1) -> Iterator[tuple[JaxprEqn, float]]:
        """How often each equation runs, or each loop makes a trip. A branch takes all its arms as often."""
        for eqn in eqns:
            if eqn.primitive.name not in jaxprs.CONTROL_FLOW or not catalogue.knows(eqn):
                yield eqn, times
                continue
            bodies, is_branch = [body for _, body in jaxprs.bodies(eqn)], eqn.primitive.name == "cond"
            trips = times * (1 if is_branch else eqn.params.get("length", self.open_ended_trips))
            yield eqn, trips
            for body in bodies:
                yield from self.runs(body.eqns, trips / len(bodies) if is_branch else trips)

    def one(self, eqn: JaxprEqn) -> Work:
        """Without the bodies of a loop or branch."""
        name = eqn.primitive.name
        if not catalogue.knows(eqn):
            return self.opaque(eqn)
        if name in _FREE:
            return {}
        if name in jaxprs.CONTROL_FLOW:
            return {"branch": 1} if name == "cond" else {"trip": 1, "open_ended": name == "while"}
        if name in catalogue.PRODUCTS:
            return products.work(eqn, self.cpu)
        if name == "bcsr_dot_general":
            return _sparse_product(eqn)
        if name in factorisations.PRIMITIVES:
            return factorisations.work(eqn, self.cpu)
        return sorts.work(eqn, self.cpu is not None) if name in ("sort", "top_k") else _pass(eqn)


def moving(size: float) -> Work:
    """So many bytes, read or written once."""
    return {"byte": size, "far_byte": max(0, size - _CACHED_BYTES)}


def _sparse_product(eqn: JaxprEqn) -> Work:
    entries, (_, contracted) = elements(eqn.invars[0]), eqn.params["dimension_numbers"][0]
    columns = math.prod(n for d, n in enumerate(shape(eqn.invars[3])) if d not in contracted)
    words = max(1, jaxprs.dtype(eqn.outvars[0]).itemsize / 4)
    work: Work = {"kernel": 1, "sparse_entry": entries, "sparse_word": entries * columns * words}
    # XLA's routine is several times slower if a dense row does not fill a vector.
    return work | {"narrow_sparse_entry": entries * (columns < _LANES)}


def _pass(eqn: JaxprEqn) -> Work:
    """An operation that goes over its elements once."""
    name, kind = eqn.primitive.name, catalogue.SUPPORTED[eqn.primitive.name]
    words = max(1, getattr(jaxprs.dtype(eqn.outvars[0]), "itemsize", 4) / 4)
    made = sum(map(elements, eqn.outvars))
    if (written := jaxprs.update(eqn)) is not None:
        places = math.prod(shape(eqn.invars[1])[:-1]) if name in jaxprs.SCATTERS else 1
        return {"kernel": 1, "scattered": places, "moved_word": words * elements(written)}
    if name == "gather":
        return {"equation": 1, "gathered": math.prod(shape(eqn.invars[1])[:-1]), "moved_word": words * made}
    if kind == "element-wise" and name not in _RANDOM:
        return {
            "equation": 1,
            "cheap_word" if name in catalogue.CHEAP_ARITHMETIC else "costly_word": words * made,
        }
    if kind == "injective":
        return {"equation": 1, "moved_word": words * made}
    if kind != "reduction":
        return {
            "kernel": 1,
            "random_word": words * made * (OPEN_ENDED_TRIPS if name == "random_gamma" else 1),
        }
    items = max(elements(eqn.invars[0]), made * math.prod(eqn.params.get("window_dimensions", ())))
    return {"kernel": 1, "scanned_word" if name.startswith("cum") else "reduced_word": words * items}
