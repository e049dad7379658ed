"""Keeps compiled code on disk, so that the next process need not compile it.

An entry is code that will be run, so it is trusted only if it is whole and only this user could have written
it. Anything else is a miss, and a cache that cannot be written costs time but never an error.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import stat
import tempfile
from pathlib import Path

import jaxlib.version
import llvmlite
import llvmlite.binding as llvm
import platformdirs

# Entries are spread over 16 shards by their first digit. Each shard is trimmed alone, which bounds the
# cache at 256 MiB while a store lists only a sixteenth of it.
SHARD_BYTES = 16 << 20

_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger("cinnjax")


def key(*parts: object) -> str:
    """Names the code made from `parts`, whose `repr` must be complete, by this very compiler."""
    return hashlib.sha256(repr((compiler(), parts)).encode()).hexdigest()


def load(key: str) -> bytes | None:
    """What was stored under `key`, if it is still there and sound."""
    path = _path(key)
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                _log.info("ignored the cache entry %s, which another user could have written", path)
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read(SHARD_BYTES)
    except OSError:
        return None
    if checksum != _checksum(key, payload):
        _log.info("ignored the damaged cache entry %s", path)
        return None
    with contextlib.suppress(OSError):
        path.touch()  # The entries used longest ago are dropped first.
    return payload


def store(key: str, payload: bytes) -> None:
    """Saves `payload` if it can. Readers see the whole entry or none of it."""
    if _CHECKSUM_BYTES + len(payload) > SHARD_BYTES:
        return
    path = _path(key)
    try:
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A temporary file that an interrupt leaves behind is trimmed like any other entry.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_checksum(key, payload) + payload)
        os.replace(file.name, path)
        _trim(path.parent)
    except OSError as error:
        _log.info("could not write to the kernel cache: %s", error)


def _path(key: str) -> Path:
    root = os.environ.get("CINNJAX_CACHE_DIR") or platformdirs.user_cache_dir("cinnjax")
    # A folder of our own: the root may be shared with other users, or hold files that we must not trim.
    return Path(os.path.expanduser(root), f"kernels-{os.geteuid()}", key[0], key)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _trim(shard: Path) -> None:
    entries = []
    for path in shard.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            status = path.stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > SHARD_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def compiler() -> str:
    """Our sources stand for our version, so that an edit to the compiler never meets a stale kernel."""
    sources = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        sources.update(path.read_bytes())
    sources.update(repr((llvmlite.__version__, llvm.llvm_version_info, jaxlib.version.__version__)).encode())
    return sources.hexdigest()
