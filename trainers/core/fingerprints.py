"""Content digests of files, cached so that an unchanged file is read only once."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from .atomic import open_atomic_file
from .errors import InputError
from .settings import compute_digest

DIGESTS_FILE = "digests.json"
# File timestamps are coarse: a second write within this interval may not change them.
_MIN_FILE_AGE_NS = 2 * 10**9

_digest_cache: dict[str, str] = {}
"""The content digests, by the key from `_compute_cache_key`."""


def hash_file(path: Path) -> str:
    """Return a truncated SHA-256 of the file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def compute_file_digest(path: Path) -> str:
    """Return `hash_file(path)`, from the cache if the file is unchanged."""
    with _convert_os_errors(path):
        cache_key, is_cacheable = _compute_cache_key(path)
        if cache_key in _digest_cache:
            return _digest_cache[cache_key]
        digest = hash_file(path)
    if is_cacheable:
        _digest_cache[cache_key] = digest
    return digest


def compute_file_digests(paths: Iterable[Path]) -> list[str]:
    """Hash `paths` in parallel. A single `InputError` lists all missing files."""
    paths, digests, error_messages = list(paths), {}, []
    for path in paths:
        try:
            with _convert_os_errors(path):
                digests[path] = _digest_cache.get(_compute_cache_key(path)[0], "")
        except InputError as error:
            error_messages.append(str(error))
    if error_messages:
        raise InputError("\n".join(error_messages))
    uncached = [path for path, digest in digests.items() if not digest]
    with ThreadPoolExecutor(8) as pool:
        digests.update(zip(uncached, pool.map(compute_file_digest, uncached), strict=True))
    return [digests[path] for path in paths]


def compute_path_digest(path: Path) -> str:
    """Hash a file, or the relative names and bytes of a directory's non-hidden files."""
    if not path.is_dir():
        return compute_file_digest(path)
    names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    names = [name for name in names if "/." not in f"/{name}"]
    return compute_digest(names, compute_file_digests(path / name for name in names))


def load_digests(directory: Path) -> None:
    """Load the cache that `save_digests` wrote to `directory`. Ignore a missing or invalid one."""
    with suppress(OSError, ValueError, TypeError):
        _digest_cache.update(json.loads((directory / DIGESTS_FILE).read_bytes()))


def save_digests(directory: Path) -> None:
    """Write the digest cache to `directory`, which Squall must own, for later processes."""
    path, text = directory / DIGESTS_FILE, json.dumps(_digest_cache).encode()
    if _digest_cache and not (path.exists() and path.read_bytes() == text):
        with open_atomic_file(path, durable=False) as file:
            file.write(text)


def _compute_cache_key(path: Path) -> tuple[str, bool]:
    """Return a key that changes with every write, and whether the file is old enough to cache.

    A program can restore a file's size and mtime, but not its ctime.
    """
    stat = path.stat()
    identity = f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    cache_key = hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]
    return cache_key, time.time_ns() - stat.st_ctime_ns > _MIN_FILE_AGE_NS


@contextmanager
def _convert_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
