"""A progress bar that shows only once a run has become long, and then clears itself."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from cinnjax.report.markup import tag

PATIENCE_SECONDS = 2.0
_REDRAW_SECONDS = 0.25

Update = Callable[[str, float], None]
"""Takes what is being done, and the share of the work that is finished."""


@contextlib.contextmanager
def progress() -> Iterator[Update]:
    """It draws only when it is updated, as a thread of its own would disturb a timing."""
    due = time.perf_counter() + PATIENCE_SECONDS
    draw: Update | None = None
    with contextlib.ExitStack() as stack:

        def update(label: str, share: float) -> None:
            nonlocal due, draw
            if time.perf_counter() >= due:
                draw = draw or stack.enter_context(
                    _in_notebook() if "ipykernel" in sys.modules else _in_terminal()
                )
                draw(label, share)
                due = time.perf_counter() + _REDRAW_SECONDS

        yield update


@contextlib.contextmanager
def _in_notebook() -> Iterator[Update]:
    display: Any = sys.modules["IPython.display"]
    handle = display.DisplayHandle()
    handle.display(display.HTML(""))
    try:
        yield lambda label, share: handle.update(
            display.HTML(tag("p", tag("progress", value=share), " ", label))
        )
    finally:
        handle.update({"text/html": "", "text/plain": ""}, raw=True)


@contextlib.contextmanager
def _in_terminal() -> Iterator[Update]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    settings: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(console=console, transient=True, disable=not console.is_terminal, **settings) as bar:
        task = bar.add_task("", total=1)
        yield lambda label, share: bar.update(task, description=label, completed=share, refresh=True)
