"""What can go wrong, with the user's faults apart from ours."""


class FallbackWarning(UserWarning):
    """cinnjax could not compile something that it should have, and XLA runs it instead."""


class CompileError(RuntimeError):
    """A fault in cinnjax's compiler. It is raised only under `backend="native"`."""


class Declined(Exception):
    """The back half leaves a group to XLA on purpose. The message is the reason that `explain` shows."""
