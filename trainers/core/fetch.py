"""Downloads into this node's cache. A copy is current if its size and mtime equal the object's."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .atomic import PARTIAL_SUFFIX
from .locks import LOCK_FILE, hold_lock
from .storage_client import StorageClient, transfer_files
from .uris import get_cache_root, get_remote_path, relocate_path

FileFilter = Callable[[Path], bool]

# S3 reports whole seconds, so a second write within this interval may not change the mtime.
_MIN_OBJECT_AGE_NS = 2 * 10**9
# If a file system reports no mtime, each process downloads its objects once.
_DEFAULT_MTIME_NS = time.time_ns() - _MIN_OBJECT_AGE_NS


def is_any_file(path: Path) -> bool:
    return True


def is_not_weights(path: Path) -> bool:
    """Select the files of a run or sweep that a report or a driver reads."""
    return path.suffix not in (".pt", ".safetensors")


def fetch_input(path: Path, select: FileFilter = is_any_file, recursive: bool = True) -> None:
    """Call `fetch_files` if `path` is in the cache area `inputs`. Do nothing for other paths."""
    if get_remote_path(path) and relocate_path(path, "inputs") == path:
        # Of the concurrent processes on a node, only the first downloads.
        with hold_lock(get_cache_root() / "locks" / hashlib.sha256(bytes(path)).hexdigest()):
            fetch_files(path, select, recursive)


def fetch_files(path: Path, select: FileFilter = is_any_file, recursive: bool = True) -> None:
    """Make the files at `path` that `select` accepts equal to the remote ones, deleting others."""
    client = StorageClient(path)
    entries = client.call_with_retries(lambda: client.list_entries(path, recursive))
    entries = {file: entries[file] for file in entries if _is_synchronized(file, path)}
    files = {file: info for file, info in entries.items() if info.is_file}
    for file in list_cached_files(path, recursive):
        if file not in files and select(file):
            file.unlink(missing_ok=True)
    if path in files and path.is_dir():
        shutil.rmtree(path)
    for directory in entries.keys() - files.keys():
        directory.mkdir(parents=True, exist_ok=True)

    def download_outdated_files() -> None:
        outdated = [file for file in files if select(file) and not _is_current(file, files[file])]
        transfer_files(lambda file: _download_file(client, file, files[file]), outdated)

    client.call_with_retries(download_outdated_files)


def list_cached_files(path: Path, recursive: bool = True) -> Iterator[Path]:
    """Yield the file `path`, or the files below `path` that are synchronized with it."""
    if path.is_file():
        yield path
    for parent, directory_names, file_names in path.walk():
        directory_names[:] = [n for n in directory_names if recursive and not _is_reserved(n)]
        files = (parent / name for name in file_names if not _is_temporary(name))
        yield from (file for file in files if not file.is_symlink())


def _is_synchronized(file: Path, root: Path) -> bool:
    directory_names = file.parts[len(root.parts) : -1]
    return not (_is_temporary(file.name) or any(map(_is_reserved, directory_names)))


def _is_reserved(directory_name: str) -> bool:
    """Such a directory is temporary, or has subdirectories that are synchronized separately."""
    return directory_name.startswith(".squall-")


def _is_temporary(file_name: str) -> bool:
    is_partial = file_name.startswith(".") and file_name.endswith(PARTIAL_SUFFIX)
    return is_partial or file_name.startswith(LOCK_FILE)


def _is_current(file: Path, info: Any) -> bool:
    if not file.is_file():
        return False
    stat = file.stat()
    return (stat.st_size, stat.st_mtime_ns) == (info.size, info.mtime_ns or _DEFAULT_MTIME_NS)


def _download_file(client: StorageClient, file: Path, info: Any) -> None:
    partial_file = get_cache_root() / "downloads" / uuid.uuid4().hex
    for directory in (partial_file.parent, file.parent):
        directory.mkdir(parents=True, exist_ok=True)
    mtime_ns = info.mtime_ns or _DEFAULT_MTIME_NS
    is_cacheable = time.time_ns() - mtime_ns > _MIN_OBJECT_AGE_NS
    try:
        client.download_file(file, partial_file)
        if is_cacheable:
            os.utime(partial_file, ns=(mtime_ns, mtime_ns))
        partial_file.replace(file)
    except FileNotFoundError:
        # A running command has deleted the object since it was listed.
        file.unlink(missing_ok=True)
    finally:
        partial_file.unlink(missing_ok=True)
