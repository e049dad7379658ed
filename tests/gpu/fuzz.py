"""The fuzzer, with its programs on the emulated GPU. It takes the options of `python -m tests.fuzz`."""

import dataclasses
import sys
from unittest import mock

from tests.fuzz import __main__ as command
from tests.fuzz import generate, program


@dataclasses.dataclass(frozen=True)
class Program(program.Program):
    turn: int

    def source(self):
        start, _, check = super().source().rpartition("outcome =")
        block = f"with variously_emulated({self.turn}):\n    outcome ={check}"
        return f"from tests.gpu.emulated import variously_emulated\n{start}{block}"


def gpu_program(rng, backend="native", guard=0):
    """The emulator checks every access, so there is no need for guard pages."""
    drawn = generate.generate(rng, backend, 0)
    drawn.options["in_lapack"] = None  # A GPU's kernels call no library.
    return Program(**vars(drawn), turn=rng.randrange(1 << 30))


if __name__ == "__main__":
    with mock.patch.object(command, "generate", gpu_program):
        sys.exit(command.main())
