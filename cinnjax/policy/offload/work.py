"""Counts the work in equations, in the units that `rates.py` prices."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from cinnjax.jax_ir import catalogue, jaxprs
from cinnjax.jax_ir.jaxprs import elements, shape
from cinnjax.policy import contractions
from cinnjax.policy.estimate import Work
from cinnjax.policy.offload import factorisations, sorts

# A loop that ends on its data gets the benefit of the doubt: it counts for this many trips.
OPEN_ENDED_TRIPS = 256

# So much of a program's data is taken to stay in the last cache from one use to the next.
_CACHED_BYTES = 8 << 20

# A side of up to so many elements does not fill the lanes of a vector.
_LANES = 8

_FREE = catalogue.VIEWS | {"constant", "iota"}
_RANDOM = frozenset({"random_bits", "random_fold_in", "random_split", "threefry2x32"})


@dataclass(frozen=True, slots=True)
class Meter:
    """`cache_bytes` is 0 where products are not tiled. `opaque` measures a primitive with no rule here."""

    cache_bytes: int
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
            return self.product(eqn) if name == "dot_general" else self.convolution(eqn)
        if name == "bcsr_dot_general":
            return _sparse_product(eqn)
        if name in factorisations.PRIMITIVES:
            return factorisations.work(eqn)
        return sorts.work(eqn, bool(self.cache_bytes)) if name in ("sort", "top_k") else _pass(eqn)

    def product(self, eqn: JaxprEqn) -> Work:
        contracted, batch = eqn.params["dimension_numbers"]
        extents = [shape(operand) for operand in eqn.invars]
        free = [[d for d in range(len(extents[n])) if d not in (*contracted[n], *batch[n])] for n in (0, 1)]
        m, n = (math.prod(extents[side][d] for d in free[side]) for side in (0, 1))
        k = math.prod(extents[0][d] for d in contracted[0])
        needs_packing = [len(extents[side]) - 1 not in free[side] for side in (0, 1)]
        return self.matrices(eqn, math.prod(extents[0][d] for d in batch[0]), (m, k, n), needs_packing)

    def convolution(self, eqn: JaxprEqn) -> Work:
        """A product of patches by filters, for each group."""
        filters, channels, *window = (
            shape(eqn.invars[1])[d] for d in eqn.params["dimension_numbers"].rhs_spec
        )
        groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
        sides = elements(eqn.outvars[0]) // max(filters, 1), channels * math.prod(window), filters // groups
        work = self.matrices(eqn, groups, sides, [False, False])
        return work | {"grouped_tap" if groups > 1 else "tap": groups * sides[0] * sides[1]}

    def matrices(
        self, eqn: JaxprEqn, items: int, sides: tuple[int, int, int], needs_packing: list[bool]
    ) -> Work:
        (m, k, n), types = sides, [jaxprs.dtype(atom) for atom in (*eqn.invars, *eqn.outvars)]
        # In multiply-adds of float32. A complex one is four real ones.
        words = max(1, *[dtype.itemsize // 4 for dtype in types])
        scale = items * words * (2 if jaxprs.is_complex(eqn.outvars[0]) else 1)
        work: Work = {
            "kernel": 1,
            "matrix": items,
            "matrix_word": words * sum(map(elements, (*eqn.invars, *eqn.outvars))),
        }
        if types[-1].kind in "iu" and types[-1] != "int32":  # XLA has only a plain loop for these.
            work["integer_multiply"] = scale * m * k * n
        elif types[-1] == "int32" and types[0] in ("uint8", "int16"):  # It widens these first.
            work["widened_multiply"] = scale * m * k * n
        if not self.cache_bytes or not contractions.is_tiled(m, k, n):
            is_thin = min(m, k, n) <= _LANES
            return work | {"thin_multiply" if is_thin else "untiled_multiply": scale * m * k * n}
        packed, idle, streamed = contractions.overheads(sides, needs_packing, self.cache_bytes // words)
        packed = packed * scale + sum(elements(x) for x in eqn.invars if jaxprs.dtype(x).itemsize < 4)
        work |= {"multiply": scale * m * k * n, "idle_multiply": scale * idle}
        far = moving(4 * packed)["far_byte"] / 4
        return work | {"packed_word": packed, "far_packed_word": far, "streamed_word": scale * streamed}


def moving(size: float) -> Work:
    """So many bytes, read or written once."""
    return {"byte": size, "far_byte": max(0, size - _CACHED_BYTES)}


def _sparse_product(eqn: JaxprEqn) -> Work:
    entries, (_, contracted) = elements(eqn.invars[0]), eqn.params["dimension_numbers"][0]
    columns = math.prod(n for d, n in enumerate(shape(eqn.invars[3])) if d not in contracted)
    words = max(1, jaxprs.dtype(eqn.outvars[0]).itemsize / 4)
    return {"kernel": 1, "sparse_entry": entries, "sparse_word": entries * columns * words}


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
