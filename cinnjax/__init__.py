"""A fusion compiler for JAX: call `cinnjax.enable()`, or write `@cinnjax.fuse` where `@jax.jit` was."""

import contextlib
import importlib
from typing import TYPE_CHECKING

from cinnjax import api as _api
from cinnjax.api import disable, enable, enabled, fuse
from cinnjax.errors import CompileError, FallbackWarning
from cinnjax.runtime import ffi as _ffi

__all__ = [
    "Benchmark",
    "Check",
    "CompileError",
    "FallbackWarning",
    "Profile",
    "Report",
    "Tuning",
    "benchmark",
    "check",
    "disable",
    "enable",
    "enabled",
    "explain",
    "fuse",
    "profile",
    "tune",
]
__version__ = "0.1.0"

# A serialised executable may be loaded before anything is compiled. A fault shows again when a kernel is.
with contextlib.suppress(Exception):
    _ffi.register()
if _api.is_set("CINNJAX_ENABLE"):
    enable()

if TYPE_CHECKING:
    from cinnjax.report.benchmark import Benchmark, benchmark
    from cinnjax.report.check import Check, check
    from cinnjax.report.explain import explain
    from cinnjax.report.model import Report
    from cinnjax.report.profile import Profile, profile
    from cinnjax.report.tune import Tuning, tune
else:
    # The tools load the whole compiler, so each is imported when it is first named.
    _TOOLS = {"Report": "model", "Tuning": "tune"} | {
        name: name.lower() for name in "explain check Check benchmark Benchmark profile Profile tune".split()
    }

    def __getattr__(name):
        if name not in _TOOLS:
            raise AttributeError(f"module 'cinnjax' has no attribute {name!r}")
        return getattr(importlib.import_module(f"cinnjax.report.{_TOOLS[name]}"), name)

    def __dir__():
        return [*globals(), *_TOOLS]
