"""A compiled group, for any target, in the form in which it is cached."""

from __future__ import annotations

import base64
import json
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from cinnjax.policy.estimate import Estimate
from cinnjax.target import Cpu, Target

if TYPE_CHECKING:
    from cinnjax.pipeline import Compiled


@dataclass(frozen=True, slots=True)
class Code:
    """Object code or PTX. `operands` and `results` number arrays, and one in both is updated in place.

    `imports` names the C functions that it calls. Their addresses differ from process to process.
    """

    symbol: str
    image: bytes
    operands: tuple[int, ...]
    results: tuple[int, ...]
    blocks: int = 1
    threads: int = 1
    imports: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Artifact:
    """`arrays` has each array's type and size, the group's inputs first, and `outputs` numbers its results.

    A GPU's has an `estimate`, which rests on its schedule. That of a declined group has only a `refusal`.
    """

    arrays: tuple[tuple[str, int], ...] = ()
    outputs: tuple[int, ...] = ()
    calls: tuple[Code, ...] = ()
    estimate: Estimate | None = None
    refusal: str = ""

    def to_bytes(self) -> bytes:
        return json.dumps(astuple(self), default=lambda image: base64.b64encode(image).decode()).encode()

    @staticmethod
    def from_bytes(data: bytes) -> Artifact:
        arrays, outputs, calls, estimate, refusal = json.loads(data)
        codes = [
            Code(symbol, base64.b64decode(image), tuple(given), tuple(made), blocks, threads, tuple(imports))
            for symbol, image, given, made, blocks, threads, imports in calls
        ]
        arrays, estimate = tuple(map(tuple, arrays)), estimate and Estimate(*estimate)
        return Artifact(arrays, tuple(outputs), tuple(codes), estimate, refusal)


def assemble(compiled: Compiled, target: Target) -> Artifact:
    from cinnjax.codegen import llvm, ptx
    from cinnjax.runtime import handler

    program, written = compiled.program, [buffer for call in compiled.calls for buffer in call.results]
    numbers = {b: n for n, b in enumerate(dict.fromkeys((*program.inputs, *program.outputs, *written)))}
    codes = []
    for call in compiled.calls:
        if isinstance(target, Cpu):
            image = llvm.emit_object(call.llvm + handler.state_source(target), target)
        else:
            image = ptx.emit_ptx(call.llvm, target).encode()
        sizes = (call.launch.trips, call.launch.threads.trips) if call.launch else (1, 1)
        operands, results = (tuple(numbers[b] for b in side) for side in (call.operands, call.results))
        codes.append(Code(call.symbol, image, operands, results, *sizes, call.imports))
    arrays = tuple((buffer.dtype.numpy.name, buffer.size) for buffer in numbers)
    return Artifact(arrays, tuple(numbers[b] for b in program.outputs), tuple(codes), compiled.estimate)
