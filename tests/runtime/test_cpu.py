"""From a module to a target that XLA calls."""

import dataclasses
import itertools
import logging
import platform
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from cinnjax import pipeline
from cinnjax.codegen import llvm
from cinnjax.errors import CompileError, Declined
from cinnjax.runtime import cache, handler, linker, machine
from cinnjax.target import Cpu
from tests.runtime import handwritten
from tests.runtime.handwritten import adding, call_adding
from tests.support import VECTOR_BITS, cpu_with, host_with, run_python


def filling(size, results=1):
    """LLVM that sets `size` bytes of each result to 1, after one unused operand."""
    fills = "".join(
        f"""
  %out{n} = call ptr @buffer(ptr %buffers, i64 {n + 1})
  call void @llvm.memset.p0.i64(ptr %out{n}, i8 1, i64 {size}, i1 false)"""
        for n in range(results)
    )
    return f"define void @run(ptr %buffers, ptr %pool) {{{fills}\n  ret void\n}}"


def test_a_kernel_reaches_its_buffers_and_the_c_library():
    text = """
define void @run(ptr %buffers, ptr %pool) {
  %x.at = call ptr @buffer(ptr %buffers, i64 0)
  %length.at = call ptr @buffer(ptr %buffers, i64 1)
  %copy = call ptr @buffer(ptr %buffers, i64 2)
  %remainder.at = call ptr @buffer(ptr %buffers, i64 3)
  %length = load i32, ptr %length.at
  call void @llvm.memcpy.p0.p0.i32(ptr %copy, ptr %x.at, i32 %length, i1 false)
  %x = load float, ptr %x.at
  %remainder = frem float %x, 3.0
  store float %remainder, ptr %remainder.at
  ret void
}"""
    x = np.arange(11, 111, dtype=np.float32)

    copy, remainder = handwritten.function(text, (x.shape, x.dtype), ((), x.dtype))(x, np.int32(x.nbytes))

    np.testing.assert_array_equal(copy, x)
    assert remainder == 2


def test_a_call_shows_the_name_of_its_group():
    assert handwritten.prepare(adding(1), name="<λ> my.fn")[1]["name"] == "cinnjax_my_fn"


def test_equal_groups_compile_once(caplog):
    with caplog.at_level(logging.DEBUG, "cinnjax"):
        calls = [handwritten.prepare(adding(2), name) for name in ("first", "second")]

    assert [call_adding(call, 1) for call in calls] == [3, 3]
    assert re.fullmatch(r"first: compiled in \d+ ms;second: found in memory", ";".join(caplog.messages))


def test_a_refusal_is_remembered_with_its_reason():
    with mock.patch.object(pipeline, "compile", side_effect=Declined("too\nsmall")) as compile:
        for _ in range(2):
            with pytest.raises(Declined, match="too\nsmall"):
                handwritten.target_of("refused")

    assert compile.call_count == 1


def test_every_host_gets_code_of_its_own():
    with mock.patch.object(llvm, "emit_object", wraps=llvm.emit_object) as emit:
        for bits, threads in itertools.product(VECTOR_BITS, (1, 3)):
            with host_with(bits, threads):
                call = handwritten.prepare(adding(3))
            assert call_adding(call, 1) == 4

    assert len({call.args[1] for call in emit.call_args_list if "@run(" in call.args[0]}) == 6


def test_threads_compile_and_call_at_once():
    with (
        mock.patch.object(pipeline, "compile") as compile,
        ThreadPoolExecutor(8) as pool,
    ):
        compile.side_effect = lambda module, *_: handwritten.compiled(
            module.operation.attributes["test.text"].value
        )
        add = lambda amount: call_adding(handwritten.target_of(adding(100 + amount)), -100)
        amounts = [number % 8 for number in range(32)]
        assert list(pool.map(add, amounts)) == amounts

    assert compile.call_count == 8


@pytest.mark.parametrize(
    "amount, owner, step",
    [(11, llvm, "emit_object"), (12, linker, "link"), (13, cache, "store"), (14, zlib, "compress")],
)
def test_an_interrupt_at_any_step_leaves_a_working_process(amount, owner, step):
    with mock.patch.object(owner, step, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        handwritten.prepare(adding(amount))

    assert call_adding(handwritten.prepare(adding(amount)), 0) == amount


@pytest.mark.parametrize(
    "body, cause",
    [("nonsense", "invalid LLVM IR"), ("%x = add i32 %x, 1", "invalid"), ("call void @absent()", "link")],
)
def test_faulty_llvm_raises(body, cause):
    text = f"declare void @absent()\ndefine void @run(ptr %buffers, ptr %pool) {{\n{body}\nret void\n}}"
    with pytest.raises(CompileError, match=cause):
        handwritten.prepare(text)


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_thread_count_names_the_variable(setting, monkeypatch):
    monkeypatch.setenv("CINNJAX_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="CINNJAX_NUM_THREADS must be a whole number"):
        machine.host()


@pytest.mark.parametrize("setting, threads", [("", 4), ("3", 3), ("64", 4)])
def test_the_thread_count_can_only_be_lowered(setting, threads, monkeypatch):
    monkeypatch.setenv("CINNJAX_NUM_THREADS", setting)
    with host_with(threads=4):
        assert machine.host().threads == threads


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    "group, root, system, quotas, cores",
    [
        ("0::/", "/", V2, {".": "400000 100000"}, 4),
        ("0::/", "/", V2, {".": "150000 100000"}, 2),
        ("0::/", "/", V2, {".": "1000 100000"}, 1),
        ("0::/", "/", V2, {".": "max 100000"}, 32),
        ("0::/", "/", V2, {".": "6400000 100000"}, 32),
        ("0::/", "/", V2, {".": "nonsense"}, 32),
        ("0::/", "/", V2, {".": "1 0"}, 32),
        ("0::/a/b/c", "/", V2, {"a": "3 1", "a/b": "max 1", "a/b/c": "8 1", "a/other": "1 1"}, 3),
        ("0::/a/b", "/", V2, {"a": "8 1", "a/b": "5 1"}, 5),
        ("0::/../elsewhere", "/", V2, {".": "2 1"}, 32),
        ("3:cpu,cpuacct:/a/b\n0::/", "/", V1, {".": "-1 100000", "a": "300000 50000", "a/b": "-1 100000"}, 6),
        ("3:cpu,cpuacct:/docker/id/job", "/docker/id", V1, {".": "7 1", "job": "6 1"}, 6),
        ("3:cpu,cpuacct:/elsewhere", "/docker/id", V1, {".": "7 1"}, 32),
        ("4:cpuset:/a\n3:cpu,cpuacct:/", "/", V1, {"a": "2 1"}, 32),
    ],
)
def test_the_tightest_quota_around_the_process_limits_its_cores(group, root, system, quotas, cores, tmp_path):
    point = tmp_path / "control groups"
    escaped = str(point).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(group + "\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/root rw\n37 1 0:33 {root} {escaped} rw,relatime shared:9 - {system}\n"
    )
    for folder, quota in quotas.items():
        (point / folder).mkdir(parents=True, exist_ok=True)
        names = ["cpu.max"] if system == V2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        for name, text in zip(names, quota.split(maxsplit=len(names) - 1), strict=True):
            (point / folder / name).write_text(text + "\n")

    with mock.patch("os.sched_getaffinity", return_value=range(32), create=True):
        assert machine.cores(tmp_path) == cores
        assert machine.cores(tmp_path / "absent") == 32


@pytest.mark.parametrize(
    "triple, features, cause",
    [("riscv64-unknown-linux-gnu", "", "riscv64"), ("x86_64-unknown-linux-gnu", "-avx2,+fma,+f16c", "AVX2")],
)
def test_a_host_that_we_cannot_serve_says_why(triple, features, cause):
    other = dataclasses.replace(cpu_with(), triple=triple, features=features)

    assert machine.unsupported() is None
    with mock.patch.object(machine, "detect", return_value=other):
        assert cause in machine.unsupported()


@pytest.mark.parametrize(
    "triple, model, pause",
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "isb"),
        ("arm64-apple-darwin23.0.0", "apple-m1", "isb"),
        ("x86_64-apple-darwin23.0.0", "haswell", "pause"),
    ],
)
def test_the_runtime_compiles_for_other_hosts(triple, model, pause):
    other = Cpu(triple, model, "", 128, 1 << 16, 1 << 20, 4)

    functions = llvm.emit_assembly(handler.shared_source(other), other)

    assert set(handler.EXPORTS) <= set(functions)
    assert pause in functions["help"]
    assert any("madvise" in body for body in functions.values()) == ("linux" in triple)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_large_result_asks_for_huge_pages():
    size = 48 << 20
    (result,) = handwritten.function(filling(size), ((size // 8, 2), np.float32))(np.int32(0))
    middle = result.unsafe_buffer_pointer() + size // 2

    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )

    (flags,) = [flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's allocator")
def test_results_of_a_few_megabytes_are_not_faulted_in_on_every_call():
    script = """
        import resource, jax, numpy as np
        from tests.runtime import handwritten, test_cpu

        def faults_after(calls):
            for _ in range(calls):
                jax.block_until_ready(fill(zero))
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

        fill = handwritten.function(test_cpu.filling(3 << 20, 3), *[((3 << 20,), np.uint8)] * 3)
        zero = jax.device_put(0)
        before = faults_after(50)
        print((faults_after(100) - before) // 100)
    """
    assert int(run_python(script)) < 230  # A tenth of the results' pages.
