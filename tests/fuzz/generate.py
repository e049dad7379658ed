"""Whole programs: chains of operations, inside and around loops, branches, batches and gradients."""

import contextlib

import jax

from tests import plans
from tests.fuzz import aliasing, compound, linalg  # noqa: F401  (they add operations)
from tests.fuzz.operations import LINEAR, OPERATIONS, operation
from tests.fuzz.program import Program, Statement, function, listed, names_in
from tests.fuzz.scope import SMALL, Rejected, Scope, require
from tests.support import VECTOR_BITS

DTYPES = ("float32", "int32", "bool", "bfloat16", "float16", "int8", "uint8", "int16", "uint16", "uint32")
WIDE_DTYPES = ("float64", "int64", "uint64")
DEEPEST = 3

# What a carry may grow to. It is exact in every float type.
_CARRY_BOUND = 100


def generate(rng, backend="native", guard_percent=50):
    """A program, all of whose choices come from `rng`."""
    scope = Scope(rng, [], [], special_floats=False)
    x64, scope.special_floats = scope.chance(30), scope.chance(25)
    # A few extents and dtypes serve the whole program, so that its arrays often match.
    scope.dtypes = [rng.choice(["float32", "float64"][: 1 + x64]), *rng.sample(DTYPES + WIDE_DTYPES * x64, 2)]
    scope.extents = [_extent(scope) for _ in range(4)]
    with jax.enable_x64(x64):
        for _ in range(rng.randint(1, 2)):
            scope.values.append(scope.input(scope.shape(), scope.choose(scope.dtypes[0], *scope.dtypes)))
        last = _extend(scope, scope.values[-1], rng.randint(2, 10))
    read = set().union(*(names_in(s.text) - {v.name for v in s.results} for s in scope.statements))
    unread = [value for value in scope.values if value.name not in read]
    others = [*unread[-3:], *(scope.choose(*scope.values) for _ in range(scope.choose(0, 0, 1, 2)))]
    donated = [entry.value for entry in scope.inputs if scope.chance(70)] if scope.chance(35) else []
    options = {
        "backend": backend,
        "x64": x64,
        "vector_bits": rng.choice(VECTOR_BITS),
        "threads": scope.choose(2, 1, 3, 8),
        # Small caches make arrays of a modest size take the schedules of large ones.
        "l2_bytes": scope.choose(1 << 20, 1 << 20, 1 << 17, 1 << 14),
        "guard": scope.chance(guard_percent),
        # Short pieces make a small program be cut as a long one is.
        "piece": scope.choose(3, 8, 20) if scope.chance(10) else None,
        # A loop with a barrier in it then stays XLA's, and has groups in its body.
        "deny": ["optimization_barrier"] * scope.chance(50),
        "plan": plans.draw(rng) if scope.chance(60) else None,
        "in_lapack": scope.choose(None, True, False),
    }
    outputs = tuple(dict.fromkeys([last, *others]))
    return Program(tuple(scope.inputs), tuple(scope.statements), outputs, frozenset(donated), options)


def _extent(s):
    if s.chance(2):
        return 0
    if s.chance(4):
        return s.choose(s.rng.randint(5000, 100_000), 16384)
    if s.chance(18):
        return s.choose(s.rng.randint(131, 600), s.rng.randint(600, 5000), 256, 1024)
    return s.choose(s.rng.randint(17, 130), 32, 64) if s.chance(40) else s.choose(3, 1, 2, 4, 5, 7, 8, 16)


def _extend(s, last, count):
    """Adds up to `count` operations, the first of them on `last`, and returns the final result."""
    for attempt in range(4 * count):
        with contextlib.suppress(Rejected):
            operand = last if s.linear or attempt == 0 or not s.chance(30) else s.pick()
            last = s.choose(*(LINEAR if s.linear else OPERATIONS))(s, operand)
            count -= 1
        if not count:
            break
    return last


def _body(s, parameters, repeats=1, linear=False):
    """The scope of an inner function, and what a few operations make of its first parameter."""
    require(s.depth < DEEPEST)
    inner = s.inner(parameters, repeats, linear)
    require(all(parameter.size <= inner.room() for parameter in parameters))
    return inner, _extend(inner, parameters[0], s.rng.randint(1, 4))


def _define(s, parameters, inner, returned):
    name = f"f{s.name()[1:]}"
    return name, function(name, parameters, inner.statements, returned)


def _carries(s, x):
    starts = [s.within(value, _CARRY_BOUND) for value in [x, *[s.pick()] * s.chance(50)]]
    return starts, [s.parameter(start.shape, start.dtype, _CARRY_BOUND) for start in starts]


def _next_carries(inner, carries, last):
    def next_carry(carry, value):
        value = inner.fit(value, carry.shape, carry.dtype)
        if carry.kind != "b" and inner.chance(40):
            value = inner.within(value, _CARRY_BOUND)
            value = inner.let(f"{carry} + {value}", _CARRY_BOUND + value.bound)
        return inner.within(value, _CARRY_BOUND)

    values = [last, *(inner.choose(*carries, inner.pick()) for _ in carries[1:])]
    if inner.chance(25):  # The carries change places.
        values.reverse()
    return list(map(next_carry, carries, values))


def _unpacked(parameters, inner, state):
    """Opens a body by unpacking its parameter `state`."""
    inner.statements.insert(0, Statement(f"{listed(parameters)} = {state}", tuple(parameters)))


@operation(3)
def scan(s, x):
    require(x.rank)
    start = s.operand(x.shape[1:], x.dtype) if s.chance(70) else s.pick()
    starts, carries = _carries(s, start)
    item = s.parameter(x.shape[1:], x.dtype, x.bound)
    inner, last = _body(s, s.choose([item, *carries], [*carries, item]), x.shape[0])
    stacked = inner.choose(last, inner.pick())
    returned = f"{listed(_next_carries(inner, carries, last))}, {stacked}"
    _unpacked(carries, inner, "carry")
    name, definition = _define(s, ["carry", item], inner, returned)
    finals, stack = [s.name() for _ in carries], s.name()
    options = f"reverse={s.chance(30)}, unroll={s.choose(1, 1, 1, 2)}"
    text = f"{definition}\n{listed(finals)}, {stack} = lax.scan({name}, {listed(starts)}, {x}, {options})"
    return s.choose(*s.state(text, dict.fromkeys(finals, _CARRY_BOUND) | {stack: stacked.bound}))


@operation()
def masked_loop(s, x):
    """Carries a mask of the rows that go on, which may or may not follow the loop's condition."""
    require(x.rank and x.size)
    starts, carries = _carries(s, x)
    inner, last = _body(s, carries[:1], 5)
    name, definition = _define(s, carries[:1], inner, str(_next_carries(inner, carries[:1], last)[0]))
    tests = [f"({{0}}.reshape({x.shape[0]}, -1)[:, 0].astype('int32') % {n} != 0)" for n in (4, 4, 4, 3)]
    first, test, following = (s.choose(*tests) for _ in range(3))
    chosen = f"jnp.where(c[1].reshape(-1{', 1' * (x.rank - 1)}), y, c[2])"
    step = f"lambda c: (lambda y: (c[0] + 1, c[1] & {following.format('y')}, {chosen}))({name}(c[2]))"
    condition, result = f"lambda c: {test.format('c[2]')}.any() & (c[0] < 5)", s.name()
    call = f"lax.while_loop({condition}, {step}, (0, {first.format(starts[0])}, {starts[0]}))[2]"
    return s.state(f"{definition}\n{result} = {call}", {result: _CARRY_BOUND})[0]


@operation(2)
def while_loop(s, x):
    starts, carries = _carries(s, x)
    trip, most = s.parameter((), "int32", SMALL), s.choose(3, 0, 1, 7)
    inner, last = _body(s, [*carries, trip], most)
    returned = listed([*_next_carries(inner, carries, last), f"{trip} + 1"])
    _unpacked([*carries, trip], inner, "state")
    name, definition = _define(s, ["state"], inner, returned)
    # In a batch, the second and third give each item a number of trips of its own.
    counted = f"state[-1] < {most}"
    condition = s.choose(
        counted,
        f"state[-1] < {s.operand((), 'int32')} % {most + 1}",
        f"({counted}) & (state[0].astype('int32').sum() % 4 != 0)",
    )
    finals, trips = [s.name() for _ in carries], s.name()
    call = f"lax.while_loop(lambda state: {condition}, {name}, {listed([*starts, 'jnp.int32(0)'])})"
    bounds = dict.fromkeys([*finals, trips], _CARRY_BOUND)
    return s.state(f"{definition}\n{listed([*finals, trips])} = {call}", bounds)[0]


@operation(3)
def sweep(s, x):
    """A loop that reads and writes slices of its carry, at or near its counter."""
    require(x.size)
    axis = s.axis(x)
    (start, *_), (carry, *_) = _carries(s, x)
    trips, before = min(x.shape[axis] + s.choose(0, 0, 1, -1), 300), ":, " * axis
    trip = s.parameter((), "int32", SMALL)
    item = s.parameter(x.shape[:axis] + x.shape[axis + 1 :], x.dtype, _CARRY_BOUND)
    inner, last = _body(s, [item, trip], trips)
    near = lambda: s.choose(
        trip, trip, f"{trip} - 1", f"{trip} + 1", f"{trips - 1} - {trip}", f"{trip} * 3 % 5"
    )
    inner.statements.insert(
        0, Statement(f"{item} = {s.choose(carry, carry, start)}[{before}{near()}]", (item,))
    )
    last = inner.within(inner.fit(last, item.shape, item.dtype), _CARRY_BOUND)
    updated = f"{carry}.at[{before}{near()}].{s.choose('set', 'set', 'max')}({last})"
    if s.chance(25):
        updated += f".at[{before}{near()}].min({item})"
    if s.chance(15):
        updated = f"jnp.where({inner.operand(s.choose((), x.shape[-1:]), 'bool')}, {updated}, {carry})"
    elif s.chance(25):
        which = s.choose(trip, inner.fit(last, (), "int32"))
        updated = f"lax.cond({which} % 3 > 0, lambda: {updated}, lambda: {carry})"
    inner.statements.insert(0, Statement(f"{trip} = jnp.int32(counter)", (trip,)))
    name, definition = _define(s, ["counter", carry], inner, updated)
    result = s.name()
    stop = f"{s.operand((), 'int32')} % {trips + 1}" if s.chance(30) else f"np.int32({trips})"
    call = f"lax.fori_loop(np.int32({s.choose(0, 1)}), {stop}, {name}, {start})"
    return s.state(f"{definition}\n{result} = {call}", {result: _CARRY_BOUND})[0]


@operation(2)
def branch(s, x):
    branches, results = [], []
    for _ in range(s.choose(2, 2, 3)):
        parameter = s.parameter(x.shape, x.dtype, x.bound)
        inner, last = _body(s, [parameter])
        like = results[0] if results else s.choose(last, x)
        results.append(inner.fit(last, like.shape, like.dtype))
        branches.append(_define(s, [parameter], inner, str(results[-1])))
    names, definitions = zip(*branches, strict=True)
    which, result = s.fit(s.choose(x, s.pick()), (), "int32"), s.name()
    functions = ", ".join(names)
    call = (
        f"lax.cond({which} % 2 == 0, {functions}, {x})"
        if len(names) == 2
        else f"lax.switch({which}, [{functions}], {x})"
    )
    return s.state("\n".join([*definitions, f"{result} = {call}"]), {result: max(v.bound for v in results)})[
        0
    ]


@operation(5)
def batch(s, x):
    axis = s.choose(0, s.axis(x))
    extent = x.shape[axis]
    mapped = [x, *(s.operand((extent, *s.shape(ranks=(0, 1)))[:2], "int32") for _ in range(s.choose(0, 1)))]
    axes = (axis, 0)[: len(mapped)]
    items = [
        s.parameter(v.shape[:a] + v.shape[a + 1 :], v.dtype, v.bound)
        for v, a in zip(mapped, axes, strict=True)
    ]
    inner, last = _body(s, items, extent)
    if s.chance(60):  # Batched control flow has schedules of its own.
        with contextlib.suppress(Rejected):
            last = s.choose(scan, while_loop, branch, sweep)(inner, s.choose(last, items[0]))
    name, definition = _define(s, items, inner, str(last))
    result = s.name()
    call = f"jax.vmap({name}, {axes}, {s.choose(0, 0, -1)}){listed(mapped)}"
    return s.state(f"{definition}\n{result} = {call}", {result: last.bound})[0]


@operation(linear=True)
def recurrence(s, x):
    """A loop that stays exact with no bound lowered in its body, so that it can be differentiated."""
    require(x.rank)
    x = s.summable(x, x.shape[0] + 1)
    steps = ["(c + x, c)", "(x - c, x - c)", "(jnp.where(x > 0, c, 0) + x, c)", "(jnp.flip(c) + x, c)"]
    if x.rank > 1 and x.size:
        steps += ["(c.at[0].add(x[-1]), c)", "(lax.cond(x.ravel()[0] > 0, lambda: c + x, lambda: -c), x)"]
    step = s.choose(*steps)
    start = f"jnp.zeros({x.shape[1:]}, {x.dtype!r})"
    text = f"lax.scan(lambda c, x: {step}, {start}, {x}, reverse={s.chance(30)})[{s.choose(1, 0)}]"
    return s.let(text, x.bound * (x.shape[0] + 1))


@operation(2, linear=True)
def lookups(s, x):
    """A loop that reads a little of `x` on each trip. Its gradient is a small write to a large carry."""
    require(x.size)
    axis = s.axis(x)
    at = s.cast(s.indices((s.extent(300),), x.shape[axis]), "int32")
    x, before = s.summable(x, 2 * at.size + 2), ":, " * axis
    read = s.choose(
        f"{x}[{before}i]", f"{x}[{before}i] - {x}[{before}i + 1]", f"{x}.at[{before}i].get(mode='clip')"
    )
    start = f"jnp.zeros({x.shape[:axis] + x.shape[axis + 1 :]}, {x.dtype!r})"
    require(x.size // x.shape[axis] * at.size <= s.room())
    text = f"lax.scan(lambda c, i: ({s.choose('c + ', '')}{read}, c), {start}, {at})[{s.choose(0, 1)}]"
    return s.let(text, x.bound * (2 * at.size + 2))


@operation(2)
def relax(s, x):
    """A loop whose carry becomes a shifted sum of itself, so that it cannot be updated in place."""
    require(x.size and x.kind != "b")
    x, axis = s.within(x, 1), s.axis(x)
    before, trips = ":, " * axis, s.choose(2, 3, 6, 7)
    step = s.choose(
        f"jnp.roll(c, 1, {axis}) - jnp.roll(c, -1, {s.axis(x)})",
        f"jnp.flip(c, {axis}) + {x}",
        f"c.at[{before}1:-1].set(c[{before}:-2] - c[{before}2:])",
    )
    stop = s.choose(trips, f"{s.operand((), 'int32')} % {trips + 1}")
    if s.chance(30):
        step = f"lambda _, pair: (lambda c, old: ({step} - old, c))(*pair)"
        return s.let(f"lax.fori_loop(0, {stop}, {step}, ({x}, {x}))[{s.choose(0, 1)}]", 3**trips)
    return s.let(f"lax.fori_loop(0, {stop}, lambda _, c: {step}, {x})", 2**trips)


@operation(4)
def gradient(s, x):
    x = s.within(s.cast(x, s.dtypes[0]), SMALL)
    parameter = s.parameter(x.shape, x.dtype, x.bound)
    inner, last = _body(s, [parameter], linear=True)
    require(last.kind == "f")
    name, definition = _define(s, [parameter], inner, str(last))
    weights, result = s.within(s.operand(last.shape, last.dtype), 1), s.name()
    # A term of the result is a product of factors that are each at least 1 in the bound, and its derivative
    # has a term for each factor. So this limits the sum of the sizes of all cotangents, at every step.
    bound = last.size * last.bound * 2 ** definition.count(" * ") * 2 ** definition.count("einsum")
    text = f"{definition}\n{result} = jax.grad(lambda x: ({name}(x) * {weights}).sum())({x})"
    return s.state(text, {result: bound})[0]
