"""The lines of code that made an equation."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from jax._src import source_info_util, traceback_util
from jax.extend import core

from cinnjax.jax_ir.compat.equations import Jaxpr, opened

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def source_line(eqn: core.JaxprEqn) -> tuple[str, int, str] | None:
    """The file, line and function that made `eqn`: in the user's own code, or failing that in a library's."""
    frame = _frame(eqn.source_info.traceback)
    return None if frame is None else (frame.file_name, frame.start_line, frame.function_name)


def library_line(eqn: core.JaxprEqn) -> tuple[str, int, str] | None:
    """The same, if an installed library other than JAX made `eqn` itself."""
    frame: Any = next(_frames(eqn.source_info.traceback), None)
    return (frame.file_name, frame.start_line, frame.function_name) if _closeness(frame) == 1 else None


def add_scope(eqn: core.JaxprEqn, name: str) -> None:
    """As `jax.named_scope` would have."""
    eqn.source_info = eqn.source_info.replace(name_stack=eqn.source_info.name_stack.extend(name))


def hide_frames(*files: str) -> None:
    """Keeps these files of ours out of JAX's tracebacks and source lines, as JAX does with its own."""
    for file in files:
        source_info_util.register_exclusion(_OURS + file)
        traceback_util.register_exclusion(_OURS + file)


def defining_file(jaxpr: Jaxpr) -> str:
    return opened(jaxpr)[0].debug_info.func_filename or ""


def is_eager_operation(jaxpr: Jaxpr) -> bool:
    """Whether JAX jitted it by itself: a primitive, or a function of its own that is not public and plain."""
    file, sources = defining_file(jaxpr), os.path.dirname(source_info_util.__file__)
    if not file.startswith(sources + os.sep):
        return False
    module = sys.modules.get("jax._src" + file[len(sources) :].removesuffix(".py").replace(os.sep, "."))
    name = opened(jaxpr)[0].debug_info.func_name
    return name.startswith("_") or not inspect.isfunction(getattr(module, name, None))


def nested_source(call: Any, inner: Any) -> Any:
    """The source information of an equation once its call is inlined. JAX's tracebacks end at the call."""
    parts = [traceback for traceback in (inner.traceback, call.traceback) if traceback is not None]
    whole = functools.reduce(operator.add, parts) if parts else None
    return source_info_util.SourceInfo(whole, call.name_stack + inner.name_stack)


def _frames(traceback: Any) -> Iterator[Any]:
    return (f for f in source_info_util.user_frames(traceback) if not f.file_name.startswith(_OURS))


@functools.lru_cache(maxsize=256)
def _frame(traceback: Any) -> Any:
    return max(_frames(traceback), key=_closeness, default=None)


def _closeness(frame: Any) -> int:
    return 0 if frame is None else 1 if re.search(r"(site|dist)-packages", frame.file_name) else 2
