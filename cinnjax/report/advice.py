"""What a user can do about each reason for leaving work to XLA."""

from __future__ import annotations

import re

# The first pattern that a reason matches gives its advice.
_ADVICE = {
    "failed to compile": "This is a fault in cinnjax. Please report it, with this group's StableHLO.",
    "^it holds ": "Move that operation out of the loop or branch, and all of it can become one kernel. "
    "Until then, only the groups in its body are fused.",
    "deny option": "Take it out of deny to fuse it.",
    "allow option": "Add it to allow to fuse it.",
    "a launch has at most|its parameters hold": "Split the work over several calls.",
    "on this machine": "Nothing to do in your code: the results are the same, at XLA's speed.",
    "too long to compile": "Write the repeated part with lax.scan or jax.vmap, so that it is compiled once.",
    "callback|side effects": "To fuse across it, return the value and use it outside. "
    "A library's run-time error check can often be switched off.",
    "chosen algorithm|given tolerance": "Drop that argument, if the default precision will do.",
    "a large ": "Nothing to do: XLA's routine is the faster one.",
    "XLA folds|XLA fuses|XLA writes|XLA moves": "Nothing to do: it costs least there.",
    "sort along a long axis": "If you need only the extreme, use max or argmax, which fuse at any length.",
    "library call": "Nothing to do: XLA calls a tuned library, and the work around it is still fused.",
    "barrier": "It comes from jax.checkpoint or optimization_barrier. Remove that to fuse across it.",
    "types do not show the sharding": "Use jax.shard_map, or give the mesh explicit axes.",
    "across the shards": "Nothing to do, unless the array can be sharded along another axis.",
    "places or lays out|own shardings|compute_on": "Move it to the function's edge to fuse across it.",
    "over devices": "Nothing to do: the groups in its body run on each shard.",
    "symbolic": "Call the function with concrete shapes.",
    "not a dense array": "Read the value into a plain array first, and write the result back last.",
    "the type .* is not supported": "Use booleans, integers, 16 to 64-bit floats, complex or default keys.",
    "on complex numbers": "Write it with the real and imaginary parts, or with exp and log, to fuse it.",
    "no gain": 'Nothing to do. To time our kernel anyway, fuse with backend="native".',
}
_OTHERWISE = "XLA runs it, with the same result. If it is costly, try spelling it with other operations."


def advice(reason: str) -> str:
    return next((text for pattern, text in _ADVICE.items() if re.search(pattern, reason)), _OTHERWISE)
