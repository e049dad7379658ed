"""How the steps of a small factorisation are cut into panels, each a loop over the part that is left."""

from __future__ import annotations

import itertools
import math

# So few steps are unrolled, which lets their masks fold away and their matrix stay in registers.
UNROLLED_STEPS = 4

# More panels waste less work on finished rows and columns, but each is a copy of the step's code. One has
# about so many steps, or fewer if they go along so many elements in all.
_PANEL_STEPS, _PANEL_ELEMENTS, _MOST_PANELS = 8, 256, 4

# Each lane picks its row among so few by selects, and among more by a gather.
SELECTED_ROWS = 8


def panels(steps: int, length: int) -> list[range]:
    """Each step works on lines of this `length`."""
    wanted = math.ceil(steps * max(1 / _PANEL_STEPS, length / _PANEL_ELEMENTS))
    count = steps if steps <= UNROLLED_STEPS else min(steps, _MOST_PANELS, wanted)
    return [
        *itertools.starmap(range, itertools.pairwise(steps * n // max(count, 1) for n in range(count + 1)))
    ]
