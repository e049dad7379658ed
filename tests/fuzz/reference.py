"""Runs a jaxpr on NumPy, in a tenth of the time that XLA takes to compile it.

A primitive with no rule here runs on JAX. A result that differs from this one is put to JAX as well, so a gap
in a rule costs time, and never raises a false alarm.
"""

import functools

import numpy as np
from jax.extend.core import Literal
from jax.lax import GatherScatterMode

from cinnjax.jax_ir import compat
from tests.fuzz.program import kind_of

# A longer one is quicker to compile.
_LONGEST_SCAN = 600


def evaluate(jaxpr, *args):
    """The results of a jaxpr, as a list."""
    inner, constants = compat.opened(jaxpr)
    values = dict(zip((*inner.constvars, *inner.invars), (*constants, *args), strict=True))

    def read(atoms):
        return [np.asarray(a.val, a.aval.dtype) if isinstance(a, Literal) else values[a] for a in atoms]

    for eqn in inner.eqns:
        name = eqn.primitive.name
        if called := compat.callee(eqn, "cpu"):
            results = evaluate(called[0], *read(called[1]))
        elif name in _RULES:
            results = _RULES[name](eqn, *read(eqn.invars))
        else:
            results = eqn.primitive.bind(*read(eqn.invars), **eqn.params)
        results = results if isinstance(results, list | tuple) else [results]
        for var, result in zip(eqn.outvars, results, strict=True):
            values[var] = _typed(result, compat.physical(var.aval))
    return read(inner.outvars)


def _typed(result, aval):
    result = np.asarray(result).astype(aval.dtype, copy=False)
    return result if result.shape == aval.shape else np.broadcast_to(result, aval.shape)


def _shape(eqn):
    return eqn.outvars[0].aval.shape


def _wide(x):
    return x.astype(np.float64) if kind_of(x.dtype) == "f" else x


def _convert(eqn, x):
    dtype = eqn.outvars[0].aval.dtype
    x = x if dtype.kind == "c" else x.real
    if kind_of(x.dtype) != "f" or dtype.kind not in "iu":
        return x
    x, limits = _wide(x), np.iinfo(dtype)
    inside = np.where((limits.min < x) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))


def _remainder(eqn, x, y):
    return np.fmod(x, y) if kind_of(x.dtype) == "f" else np.where(y == 0, x, np.fmod(x, y))


def _divide(eqn, x, y):
    if x.dtype.kind not in "iu":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _padded(x, fill, config):
    shape = [max(0, n + sum(c[:2]) + max(n - 1, 0) * c[2]) for n, c in zip(x.shape, config, strict=True)]
    result, sources, targets = np.full(shape, fill, x.dtype), [], []
    for (low, _, gap), extent, padded in zip(config, x.shape, shape, strict=True):
        places = low + np.arange(extent) * (gap + 1)
        sources.append(np.flatnonzero((places >= 0) & (places < padded)))
        targets.append(places[sources[-1]])
    result[np.ix_(*targets)] = x[np.ix_(*sources)]
    return result


def _block(shape, starts, sizes):
    corner = [
        min(max(int(s), 0), extent - size) for s, extent, size in zip(starts, shape, sizes, strict=True)
    ]
    return tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


def _dynamic_update(eqn, x, update, *starts):
    result = np.array(x)
    result[_block(x.shape, starts, update.shape)] = update
    return result


def _windows(shape, indices, visited, window_dims, dropped, indexed, batched, paired):
    """For each element of an array of shape `visited`: its place in `shape`, and whether its window fits."""
    at = np.indices(visited, sparse=True)
    batch = tuple(i for d, i in enumerate(at) if d not in window_dims)
    kept = [d for d in range(len(shape)) if d not in (*dropped, *batched)]
    place, sizes, fits = [0] * len(shape), [1] * len(shape), True
    for d, window in zip(kept, window_dims, strict=True):
        place[d], sizes[d] = at[window], visited[window]
    for d, partner in zip(batched, paired, strict=True):
        place[d] = batch[partner]
    for component, d in enumerate(indexed):
        start = indices[(*batch, component)].astype(np.float64)
        fits = fits & (start >= 0) & (start <= shape[d] - sizes[d])
        place[d] = place[d] + np.clip(start, 0, shape[d] - sizes[d]).astype(int)
    return [np.broadcast_to(i, visited) for i in place], np.broadcast_to(fits, visited)


def _gather(eqn, x, indices):
    place, fits = _windows(x.shape, indices, _shape(eqn), *eqn.params["dimension_numbers"])
    if eqn.params["mode"] is not GatherScatterMode.FILL_OR_DROP:
        return x[tuple(place)]
    return np.where(fits, x[tuple(place)], np.asarray(eqn.params["fill_value"], x.dtype))


def _scatter(combine):
    def rule(eqn, x, indices, updates):
        place, fits = _windows(x.shape, indices, updates.shape, *eqn.params["dimension_numbers"])
        fits = fits | (eqn.params["mode"] is GatherScatterMode.CLIP)
        result = np.array(_wide(x))
        combine(result, tuple(i[fits] for i in place), _wide(updates)[fits])
        return result

    return rule


def _product(eqn, x, y):
    (summed_x, summed_y), (batch_x, batch_y) = eqn.params["dimension_numbers"]
    shared = dict(zip((*summed_y, *batch_y), (*summed_x, *batch_x), strict=True))
    left, right = list(range(x.ndim)), [shared.get(d, x.ndim + d) for d in range(y.ndim)]
    free = [d for d in (*left, *right) if d not in shared.values()]
    dtype = eqn.outvars[0].aval.dtype
    return np.einsum(_wide(x.astype(dtype)), left, _wide(y.astype(dtype)), right, [*batch_x, *free])


def _cumulative(ufunc):
    def rule(eqn, x):
        flipped = (eqn.params["axis"],) * eqn.params["reverse"]
        return np.flip(ufunc.accumulate(np.flip(_wide(x), flipped), eqn.params["axis"]), flipped)

    return rule


def _shift(shift, signed):
    def rule(eqn, x, count):
        bits = 8 * x.dtype.itemsize
        x, count = x.astype(f"{'int' if signed else 'uint'}{bits}"), count.astype(f"uint{bits}")
        shifted = shift(x, np.minimum(count, bits - 1).astype(x.dtype))
        return shifted if signed else np.where(count < bits, shifted, 0)

    return rule


def _taps(x, fill, eqn, sizes, padding, spreads, dilations):
    """For each position in a window over the last axes of `x`: that position, and what it sees."""
    counts, strides = _shape(eqn), eqn.params["window_strides"]
    if "dimension_numbers" in eqn.params:
        counts = [counts[d] for d in eqn.params["dimension_numbers"].out_spec[2:]]
    config = [(0, 0, 0)] * (x.ndim - len(sizes)) + [
        (*p, s - 1) for p, s in zip(padding, spreads, strict=True)
    ]
    x = _padded(x, fill, config)
    for tap in np.ndindex(*sizes):
        steps = zip(tap, dilations, counts, strides, strict=True)
        yield tap, x[(..., *(slice(t * d, t * d + n * s, s) for t, d, n, s in steps))]


def _pool(ufunc, fill):
    def rule(eqn, x):
        window = (eqn.params[k] for k in ("window_dimensions", "padding", "base_dilation", "window_dilation"))
        return functools.reduce(ufunc, (seen for _, seen in _taps(_wide(x), fill, eqn, *window)))

    return rule


def _sort(eqn, *arrays):
    order = np.lexsort([_wide(x) for x in arrays[: eqn.params["num_keys"]][::-1]], eqn.params["dimension"])
    return [np.take_along_axis(x, order, eqn.params["dimension"]) for x in arrays]


def _convolve(eqn, x, kernel):
    numbers, groups = eqn.params["dimension_numbers"], eqn.params["feature_group_count"]
    if eqn.params["batch_group_count"] > 1 or not x.size:
        return eqn.primitive.bind(x, kernel, **eqn.params)
    x, kernel = (operand.astype(eqn.outvars[0].aval.dtype) for operand in (x, kernel))
    x, kernel = _wide(x.transpose(numbers.lhs_spec)), _wide(kernel.transpose(numbers.rhs_spec))
    x, kernel = x.reshape(len(x), groups, -1, *x.shape[2:]), kernel.reshape(groups, -1, *kernel.shape[1:])
    window = (eqn.params[key] for key in ("padding", "lhs_dilation", "rhs_dilation"))
    taps = _taps(x, 0, eqn, kernel.shape[3:], *window)
    total = sum(np.einsum("ngi...,goi->ngo...", seen, kernel[(..., *tap)]) for tap, seen in taps)
    return total.reshape(len(x), groups * kernel.shape[1], *total.shape[3:]).transpose(
        np.argsort(numbers.out_spec)
    )


def _threefry(key, high, low):
    """Threefry-2x32 with 20 rounds. A key is held as its two words."""
    words = key[..., 0], key[..., 1], key[..., 0] ^ key[..., 1] ^ np.uint32(0x1BD11BDA)
    a, b = high + words[0], low + words[1]
    for block in range(5):
        for turn in ((13, 15, 26, 6), (17, 29, 16, 24))[block % 2]:
            a = a + b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + words[(block + 1) % 3], b + words[(block + 2) % 3] + np.uint32(block + 1)
    return a, b


def _random_bits(eqn, key):
    shape = eqn.params["shape"]
    counts = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    a, b = _threefry(key.reshape(*key.shape[:-1], *[1] * len(shape), 2), np.uint32(0), counts)
    return a.astype(np.uint64) << 32 | b if eqn.params["bit_width"] == 64 else a ^ b


def _scan(eqn, *args):
    if eqn.params["length"] > _LONGEST_SCAN:
        return eqn.primitive.bind(*args, **eqn.params)
    carried, length = compat.carries(eqn, "jaxpr"), eqn.params["length"]
    carries, count = args[carried.start : carried.stop], len(carried)
    stacks = [np.empty(var.aval.shape, var.aval.dtype) for var in eqn.outvars[count:]]
    for trip in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        items = [x[trip, ...] for x in args[carried.stop :]]
        results = evaluate(eqn.params["jaxpr"], *args[: carried.start], *carries, *items)
        carries = results[:count]
        for stack, result in zip(stacks, results[count:], strict=True):
            stack[trip] = result
    return [*carries, *stacks]


def _while(eqn, *args):
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    carries = args[second:]
    # Under vmap each item has a condition of its own.
    while (going := evaluate(eqn.params["cond_jaxpr"], *args[:first], *carries)[0]).any():
        news = evaluate(eqn.params["body_jaxpr"], *args[first:second], *carries)
        carries = [
            np.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)
            for new, old in zip(news, carries, strict=True)
        ]
    return carries


_UFUNCS = """abs add:add add_any:add and:bitwise_and ceil cos eq:equal exp floor ge:greater_equal gt:greater
    is_finite:isfinite le:less_equal log1p lt:less max:maximum min:minimum mul:multiply ne:not_equal
    neg:negative not:invert or:bitwise_or round:rint sign sin sqrt sub:subtract tanh xor:bitwise_xor"""
_FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_FOLDS |= {"and": np.bitwise_and, "or": np.bitwise_or}

_RULES = {
    word.split(":")[0]: lambda eqn, *args, name=word.split(":")[-1]: getattr(np, name)(*args)  # noqa: B008
    for word in _UFUNCS.split()
}
_RULES |= {
    f"reduce_{name}": lambda eqn, x, ufunc=ufunc: ufunc.reduce(_wide(x), tuple(eqn.params["axes"]))
    for name, ufunc in _FOLDS.items()
}
_RULES |= {f"cum{name}": _cumulative(ufunc) for name, ufunc in _FOLDS.items()}
_RULES |= {
    "argmax": lambda eqn, x: _wide(x).argmax(*eqn.params["axes"]),
    "argmin": lambda eqn, x: _wide(x).argmin(*eqn.params["axes"]),
    "broadcast_in_dim": lambda eqn, x: np.expand_dims(
        x, [d for d in range(len(_shape(eqn))) if d not in eqn.params["broadcast_dimensions"]]
    ),
    "concatenate": lambda eqn, *parts: np.concatenate(parts, eqn.params["dimension"]),
    "cond": lambda eqn, which, *args: evaluate(eqn.params["branches"][which], *args),
    "bitcast_convert_type": lambda eqn, x: x.ravel().view(eqn.params["new_dtype"]).reshape(_shape(eqn)),
    "clamp": lambda eqn, low, x, high: np.minimum(np.maximum(x, low), high),
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "div": _divide,
    "dot_general": _product,
    "dynamic_slice": lambda eqn, x, *starts: x[_block(x.shape, starts, _shape(eqn))],
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": lambda eqn: np.indices(_shape(eqn), sparse=True)[eqn.params["dimension"]],
    "optimization_barrier": lambda eqn, *arrays: arrays,
    "pad": lambda eqn, x, fill: _padded(x, fill, eqn.params["padding_config"]),
    "random_bits": _random_bits,
    "random_fold_in": lambda eqn, key, x: np.stack(_threefry(key, np.uint32(0), x.astype(np.uint32)), -1),
    "random_seed": lambda eqn, seed: np.stack([np.zeros_like(seed), seed], -1),
    "reduce_window_max": _pool(np.maximum, -np.inf),
    "reduce_window_sum": _pool(np.add, 0),
    "shift_left": _shift(np.left_shift, signed=False),
    "shift_right_arithmetic": _shift(np.right_shift, signed=True),
    "shift_right_logical": _shift(np.right_shift, signed=False),
    "sort": _sort,
    "rem": _remainder,
    "reshape": lambda eqn, x: x.transpose(eqn.params["dimensions"] or range(x.ndim)).reshape(_shape(eqn)),
    "rev": lambda eqn, x: np.flip(x, eqn.params["dimensions"]),
    "scan": _scan,
    "scatter": _scatter(np.ndarray.__setitem__),
    "scatter-add": _scatter(np.add.at),
    "scatter-max": _scatter(np.maximum.at),
    "scatter-min": _scatter(np.minimum.at),
    "scatter-mul": _scatter(np.multiply.at),
    "select_n": lambda eqn, which, *cases: np.select(
        [which == n for n in range(len(cases))], cases, cases[0]
    ),
    "slice": lambda eqn, x: x[
        tuple(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], _strides(eqn, x)))
    ],
    "split": lambda eqn, x: np.split(x, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"]),
    "squeeze": lambda eqn, x: x.reshape(_shape(eqn)),
    "stack": lambda eqn, *parts: np.stack(parts, eqn.params["axis"]),
    "stop_gradient": lambda eqn, x: x,
    "tile": lambda eqn, x: np.tile(x, eqn.params["reps"]),
    "transpose": lambda eqn, x: x.transpose(eqn.params["permutation"]),
    "unstack": lambda eqn, x: list(np.moveaxis(x, eqn.params["axis"], 0)),
    "while": _while,
}


def _strides(eqn, x):
    return eqn.params["strides"] or (1,) * x.ndim
