"""What cinnjax leaves in logs, profiles and dumps, and what importing it loads."""

import logging
import re

import jax

import cinnjax
from tests.report.programs import X, on_xla, two_groups
from tests.support import run_python


def test_the_profiler_and_xlas_text_name_each_group(tmp_path):
    fused = cinnjax.fuse(two_groups)
    fused(X).block_until_ready()
    with jax.profiler.trace(tmp_path):
        fused(X).block_until_ready()

    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    events = {e.name.split(".")[0] for plane in profile.planes for line in plane.lines for e in line.events}
    names = ["cinnjax_two_groups_0", "cinnjax_two_groups_1"]
    assert events >= set(names)
    assert re.findall(r"%(\w+)\S* = \S+ custom-call", fused.lower(X).compile().as_text()) == names


def test_the_log_tells_of_compiles_hits_and_refusals(caplog):
    def logged(x):
        return on_xla(jax.nn.softmax(x * 0.123)) + 1

    with caplog.at_level(logging.DEBUG, "cinnjax"):
        for _ in range(2):
            cinnjax.fuse(lambda x: logged(x)).lower(X)

    events = [re.match(r"<lambda>_\d: (compiled|found|left to XLA)", m)[1] for m in caplog.messages]
    assert events == ["compiled", "left to XLA", "found", "left to XLA"]


def test_importing_loads_neither_the_compiler_nor_any_view():
    script = """
        import sys, jax
        before = set(sys.modules)
        import cinnjax
        heavy = "llvmlite", "matplotlib", "pygraphviz", "pygments", "rich", "IPython", "cinnjax.report"
        print([name for name in set(sys.modules) - before if name.startswith(heavy)])
        print(all(hasattr(cinnjax, name) and name in dir(cinnjax) for name in cinnjax.__all__))
        print([name for name in ("matplotlib", "pygraphviz") if name in sys.modules])
    """
    assert run_python(script).splitlines() == ["[]", "True", "[]"]
