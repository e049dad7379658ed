"""A call carries its code, which stays loaded just as long as a program holds it."""

import gc
import pickle
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import cinnjax
from cinnjax.runtime import cpu, linker, machine
from tests.runtime import handwritten
from tests.runtime.handwritten import adding, call_adding
from tests.support import normal, run_python


def test_a_serialised_executable_runs_in_a_process_that_has_only_imported_cinnjax(tmp_path):
    x = normal(64, 1024)
    lowered = cinnjax.fuse(jax.nn.softmax, backend="native").lower(x)
    compiled = lowered.compile()
    saved = serialize_executable.serialize(compiled), x, np.asarray(compiled(x))
    (tmp_path / "saved").write_bytes(pickle.dumps(saved))
    script = f"""
        import pickle, cinnjax
        from jax.experimental.serialize_executable import deserialize_and_load
        parts, x, want = pickle.load(open({str(tmp_path / "saved")!r}, "rb"))
        print((deserialize_and_load(*parts)(x) == want).all())
    """

    assert "custom_call @cinnjax" in lowered.as_text()
    assert run_python(script, CINNJAX_CACHE_DIR=str(tmp_path / "empty")) == "True"


@pytest.mark.parametrize(
    "attribute, value, message",
    [
        ("compiler", "older", "another version of cinnjax"),
        ("processor", "riscv64-linux generic", "compiled for riscv64-linux, and this is"),
        ("processor", f"{machine.detect().triple} future avx9", r"another processor \(future\).* lacks avx9"),
        ("code", "eJwrSS0uAQAEXQHC", "damaged"),
    ],
)
def test_code_from_elsewhere_is_refused_with_the_cause(attribute, value, message):
    target, attributes = handwritten.prepare(adding(21))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call_adding((target, attributes | {attribute: value}), 0)


def test_a_call_is_instantiated_where_no_interrupt_is_raised():
    threads, instantiate = [], cpu.instantiate

    def watched(attributes):
        threads.append(threading.get_ident())
        return instantiate(attributes)

    with mock.patch.object(cpu, "instantiate", watched):
        assert call_adding(handwritten.prepare(adding(22)), 0) == 22
    assert threads and threading.main_thread().ident not in threads


@pytest.mark.linux
def test_mappings_do_not_pile_up_and_held_code_stays(monkeypatch):
    monkeypatch.setattr(cpu, "SPARE_LIBRARIES", 2)
    monkeypatch.setattr(linker, "_LIBRARIES_PER_JIT", 7)
    monkeypatch.setattr(cpu, "_sweep_at", 0)
    held = handwritten.function(adding(999), ((), np.int32))
    early = handwritten.prepare(adding(998))

    def mappings_after(amounts):
        for amount in amounts:
            assert call_adding(handwritten.prepare(adding(amount)), 0) == amount
            monkeypatch.setattr(cpu, "_sweep_at", 0)
        gc.collect()
        handwritten.prepare(adding(-amount))
        return len(Path("/proc/self/maps").read_text().splitlines())

    assert held(np.int32(1)) == [1000]
    before = mappings_after(range(1000, 1005))
    assert mappings_after(range(1005, 1045)) < before + 40  # Each would leave two or three.
    assert held(np.int32(2)) == [1001]
    assert call_adding(early, 1) == 999
