"""The disk cache gives back exactly what was stored, or nothing."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cinnjax.runtime import cache
from tests.support import ROOT, output_of, run_python, start_python

KEY = cache.key("a kernel")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CINNJAX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(root):
    return [path for path in root.rglob("*") if path.is_file()]


def test_an_entry_comes_back_and_is_private(root):
    assert cache.load(KEY) is None
    cache.store(KEY, b"code")

    assert cache.load(KEY) == b"code"
    assert [path.stat().st_mode & 0o077 for path in root.rglob("*")] == [0, 0, 0]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data + b"!", lambda data: data[::-1]],
    ids=["empty", "truncated", "extended", "garbage"],
)
def test_a_damaged_entry_is_a_miss_until_it_is_stored_again(root, damage):
    cache.store(KEY, b"code")
    (path,) = entries(root)
    path.write_bytes(damage(path.read_bytes()))

    assert cache.load(KEY) is None
    cache.store(KEY, b"code")
    assert cache.load(KEY) == b"code"


def test_an_entry_under_another_name_is_a_miss(root):
    cache.store(KEY, b"code")
    (path,) = entries(root)
    other = KEY[0] * len(KEY)
    path.rename(path.with_name(other))

    assert cache.load(other) is None


def test_an_entry_that_others_could_write_is_a_miss(root):
    cache.store(KEY, b"code")
    entries(root)[0].chmod(0o666)

    assert cache.load(KEY) is None


def test_a_folder_that_cannot_be_written_is_no_error(root):
    root.write_text("a file, which stops the superuser too")
    cache.store(KEY, b"code")

    assert cache.load(KEY) is None


def test_the_entries_used_longest_ago_make_room(root, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_BYTES", 35_000)
    keys = [f"0{number}" for number in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.store(key, bytes(10_000))
        os.utime(next(root.rglob(key)), (age, age))
    (root / "notes.txt").write_text("not ours")

    cache.load(keys[0])
    cache.store(keys[3], bytes(10_000))

    assert {path.name for path in entries(root)} == {keys[0], keys[2], keys[3], "notes.txt"}


def test_readers_never_see_half_an_entry():
    payloads = [bytes([number]) * 200_000 for number in range(4)]

    def write_and_read(number):
        cache.store(KEY, payloads[number % 4])
        return cache.load(KEY) in payloads

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(100)))


def test_an_edit_to_the_compiler_changes_every_key(tmp_path):
    script = f"""
        import shutil, sys
        shutil.copytree({str(ROOT / "cinnjax")!r}, {str(tmp_path / "cinnjax")!r})
        sys.path.insert(0, {str(tmp_path)!r})
        from cinnjax.runtime import cache
        before = cache.key("a kernel")
        with open({str(tmp_path / "cinnjax" / "pipeline.py")!r}, "a") as source:
            source.write("# edited")
        cache.compiler.cache_clear()
        print(before == cache.key("a kernel"))
    """
    assert run_python(script) == "False"


def test_processes_that_start_together_fill_the_cache_for_the_next():
    script = """
        import logging, sys
        from tests.runtime import handwritten
        logging.getLogger("cinnjax").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("cinnjax").setLevel(logging.INFO)
        print(handwritten.call_adding(handwritten.prepare(handwritten.adding(5)), 1))
    """
    together = [start_python(script) for _ in range(2)]

    assert [output_of(process).splitlines()[-1] for process in together] == ["6", "6"]
    assert run_python(script).splitlines() == ["handwritten: found in the disk cache", "6"]
