"""Runs the loop IR on integers, taking whatever freedom each loop claims, and compares two programs."""

import operator
import random
from dataclasses import dataclass

from cinnjax.ir.cpu import Prefetch
from cinnjax.ir.dtypes import BOOL, INDEX
from cinnjax.ir.gpu import Barrier, Stores
from cinnjax.ir.loops import (
    Alloc,
    Binding,
    Check,
    Dependence,
    Fold,
    For,
    If,
    Program,
    Store,
    While,
    allocated,
)
from cinnjax.ir.verify.loops import verify_loops

_OPERATORS = {name: getattr(operator, name) for name in "add sub mul neg xor eq ne lt le".split()}
_OPERATORS |= {"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": min, "max": max}
_OPERATORS |= {"convert": int, "select": lambda condition, yes, no: yes if condition else no}


class Fault(AssertionError):
    """The program has done what has no meaning."""


@dataclass
class _Frame:
    """What one lane sees. An element that was never written is None."""

    variables: dict
    memory: dict

    def where(self, axis, value):
        return _Frame(self.variables | {axis: value}, dict(self.memory))

    def place(self, load):
        offset = self.value(load.args[0])
        if not 0 <= offset < load.buffer.size:
            raise Fault(f"{load.buffer.name}[{offset}] is out of bounds")
        return self.memory[load.buffer], offset

    def element(self, load):
        array, offset = self.place(load)
        return array[offset]

    def value(self, expr):
        if expr.op == "const":
            return expr.literal
        if expr.op in ("axis", "param"):
            return self.variables[expr]
        if expr.op == "load":
            if (found := self.element(expr)) is None:
                raise Fault(f"{expr.buffer.name} is read where it is unwritten")
            return found
        args = [self.value(arg) for arg in expr.args]
        match expr.op:
            case "linear":
                return sum(map(operator.mul, expr.weights, args), expr.constant)
            case "floordiv" | "mod":
                assert args[0] >= 0, "kernels divide indices without a sign"
                return getattr(operator, expr.op)(args[0], expr.divisor)
            case "clamp":
                return min(max(args[0], expr.low), expr.high)
        result = int(_OPERATORS[expr.op](*args))
        if expr.dtype is INDEX:
            return result
        low, high = (0, 1) if expr.dtype is BOOL else expr.dtype.limits
        return (result - low) % (high - low + 1) + low


@dataclass
class _Machine:
    """Runs each statement for several frames in step. Without `rng`, every loop keeps its order."""

    rng: random.Random | None
    stores: list

    def body(self, body, frames, only_moves=False):
        """Returns the frames that no `Check` has stopped."""
        frames = [_Frame(frame.variables, dict(frame.memory)) for frame in frames]
        for stmt in body if frames else ():
            match stmt:
                case Alloc(buffer):
                    for frame in frames:
                        frame.memory[buffer] = [None] * buffer.size
                case Store(target, value):
                    self.store(frames, [target], [value], only_moves)
                case Stores(places, values):
                    self.store(frames, places, values)
                case Fold(accumulators, _, combiner):
                    for frame in frames:
                        operands = map(frame.value, stmt.operands)
                        step = _Frame(dict(zip(combiner.step.params, operands, strict=True)), {})
                        self.write(frame, accumulators, [*map(step.value, combiner.step.results)])
                case If(condition, then, otherwise):
                    holds = [frame.value(condition) for frame in frames]
                    for arm, wanted in (then, 1), (otherwise, 0):
                        self.body(arm, [x for x, held in zip(frames, holds, strict=True) if held == wanted])
                case For():
                    self.loop(stmt, frames)
                case While(inner):
                    running = frames
                    while running := self.body(inner, running):
                        pass
                case Check(condition):
                    frames = [frame for frame in frames if frame.value(condition)]
                case _:
                    assert isinstance(stmt, Barrier | Prefetch)
        return frames

    def store(self, frames, targets, values, only_moves=False):
        results = [[*map(frame.element if only_moves else frame.value, values)] for frame in frames]
        for frame, result in zip(frames, results, strict=True):
            self.write(frame, targets, result)

    def write(self, frame, targets, values):
        for (array, offset), target, value in zip([*map(frame.place, targets)], targets, values, strict=True):
            array[offset] = value
            self.stores.append((target.buffer, offset))

    def loop(self, loop, frames):
        if not frames:
            return
        (span,) = {range(*map(frame.value, loop.bounds)) for frame in frames}
        if not (0 < len(span) <= loop.trips and span[0] >= 0 and span[-1] < loop.axis.extent):
            raise Fault(f"a loop of {loop.axis.extent} runs over {span}")
        values, is_free = list(span), self.rng and loop.dependence <= Dependence.REDUCTION
        if is_free:
            self.rng.shuffle(values)
        # Lanes that may meet in their writes rely on running in step. Any others must also run apart.
        if loop.binding is Binding.LANES and not (is_free and self.rng.random() < 0.5):
            turns = [values]
        else:
            turns = [[value] for value in values]
        for turn in turns:
            lanes = [frame.where(loop.axis, value) for frame in frames for value in turn]
            self.body(loop.body, lanes, loop.binding is Binding.TRANSPOSE)


def _free_buffers(body):
    local = allocated(body)
    return [*dict.fromkeys(buffer for stmt in body for buffer in stmt.accesses if buffer not in local)]


def as_program(body, temporaries=(), fresh=()):
    """Whatever `body` does not allocate is an input, but for `temporaries` and the `fresh` outputs."""
    outside = [buffer for buffer in _free_buffers(body) if buffer not in temporaries]
    outputs = [buffer for buffer in outside if any(buffer in stmt.writes for stmt in body)]
    return Program(tuple(buffer for buffer in outside if buffer not in fresh), tuple(outputs), (tuple(body),))


def _run(program, rng):
    memory = {buffer: [None] * buffer.size for buffer in _free_buffers(program.body)}
    data = {buffer.name: random.Random(buffer.name) for buffer in program.inputs}
    memory |= {buffer: data[buffer.name].choices(range(-2, 12), k=buffer.size) for buffer in program.inputs}
    machine = _Machine(rng, [])
    machine.body(program.body, [_Frame({}, memory)])
    return [memory[output] for output in program.outputs], machine.stores


def results(program, seed=None):
    """The outputs for some fixed inputs. With a `seed`, loops run in any order that they allow."""
    return _run(program, None if seed is None else random.Random(seed))[0]


def stores(body):
    """The buffer and offset of each element that is written, in order."""
    return _run(as_program(body), None)[1]


def assert_equivalent(before, after, temporaries=(), fresh=()):
    """The verifier accepts both bodies, and `after` gives the same results in whatever order it allows."""
    old = as_program(before, temporaries, fresh)
    new, want = Program(old.inputs, old.outputs, (tuple(after),)), results(old)
    for program in old, new:
        verify_loops(program)
    for seed in range(2):
        assert results(new, seed) == want
