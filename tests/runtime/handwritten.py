"""Runs hand-written LLVM through the real runtime, so that its tests do not depend on the compiler."""

import json
from unittest import mock

import jax
import numpy as np
from jaxlib.mlir import ir

from cinnjax import pipeline
from cinnjax.codegen.calls import Call
from cinnjax.ir.loops import Program
from cinnjax.policy.plan import Plan
from cinnjax.runtime import load, machine

PRELUDE = """
declare void @cinnjax_parallel(ptr, ptr, ptr, i64, i64)

define internal ptr @buffer(ptr %buffers, i64 %position) alwaysinline {
  %at = getelementptr ptr, ptr %buffers, i64 %position
  %buffer = load ptr, ptr %at
  ret ptr %buffer
}
"""


def module_for(text, name="group"):
    """A module whose cache key follows `text`."""
    return ir.Module.parse(f"module @{name} attributes {{test.text = {json.dumps(text)}}} {{}}", ir.Context())


def compiled(text, inputs=(), outputs=(), scratch=()):
    """What the compiler would give, had it written `text`."""
    call = Call("run", PRELUDE + text, inputs, (*outputs, *scratch))
    return pipeline.Compiled({}, Program(inputs, outputs, ()), Plan(), (call,), None)


def target_of(text, name="handwritten"):
    """Loads `text`, with whatever stands in the compiler's place."""
    return load.load(module_for(text), name, load.Request(machine.host())).targets[0]


def prepare(text, name="handwritten"):
    """The target and attributes of the custom call that runs `text`."""
    with mock.patch.object(pipeline, "compile", return_value=compiled(text)):
        return target_of(text, name)


def function(text, *results):
    """A jitted call of `text`, whose results are given as (shape, dtype)."""
    types = [jax.ShapeDtypeStruct(*result) for result in results]
    return jitted(prepare(text), types)


def jitted(call, types):
    target, attributes = call
    return jax.jit(lambda *args: jax.ffi.ffi_call(target, types)(*args, **attributes))


def adding(amount):
    """LLVM that adds `amount` to one int32."""
    return f"""
define void @run(ptr %buffers, ptr %pool) {{
  %in = call ptr @buffer(ptr %buffers, i64 0)
  %out = call ptr @buffer(ptr %buffers, i64 1)
  %x = load i32, ptr %in
  %y = add i32 %x, {amount}
  store i32 %y, ptr %out
  ret void
}}"""


def call_adding(call, x):
    return int(jitted(call, jax.ShapeDtypeStruct((), np.int32))(np.int32(x)))
