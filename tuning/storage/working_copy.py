"""Remote output directories: a command writes to a copy in the cache, and uploads its changes.

The remote directory is authoritative, so changes that a killed process did not upload are
discarded. Every function does nothing for a local directory.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

from ...trainers.core.errors import FailedError, InputError
from ...trainers.core.fetch import FileFilter, fetch_files, is_any_file, list_cached_files
from ...trainers.core.outputs import (
    MANIFEST_FILE,
    get_file_stamp,
    is_manifest,
    write_manifest_snapshot,
)
from ...trainers.core.storage_client import StorageClient, transfer_files
from ...trainers.core.uris import get_remote_path
from .lease import Lease

# The order of the local writes, on which recovery from a crash relies. Other files have 0.
_MANIFEST_ORDER, _UPLOAD_ORDER = -2, {"run.json": -1, "results.json": 1}

_working_copies: dict[Path, _WorkingCopy] = {}


@contextmanager
def open_working_copy(
    directory: Path, select: FileFilter = is_any_file, timeout_seconds: float = 0
) -> Iterator[None]:
    """Lease `directory`, download the files that `select` accepts, and upload changes on exit."""
    if not get_remote_path(directory):
        yield
        return
    copy = _WorkingCopy(directory, select)
    with copy.lease.hold(timeout_seconds):
        copy.fetch_changes(directory)
        _working_copies[directory] = copy
        try:
            yield
        except BaseException:
            # Upload `failure.txt` and the last events, without replacing the exception.
            with suppress(FailedError, InputError, OSError):
                copy.publish_changes(directory)
            raise
        else:
            copy.publish_changes(directory)
        finally:
            del _working_copies[directory]


def publish_changes(path: Path) -> None:
    """Upload the changes at `path`, a file or a directory in an open working copy."""
    if copy := _find_working_copy(path):
        copy.publish_changes(path)


def fetch_changes(path: Path) -> None:
    """Download what Ray's workers have written at `path`, in an open working copy."""
    if copy := _find_working_copy(path):
        copy.fetch_changes(path)


def evict_working_copy(directory: Path) -> None:
    """Upload the changes in the open working copy `directory`, and free its disk space."""
    if copy := _working_copies.get(directory):
        copy.publish_changes(directory)
        copy.evict_files()


def _find_working_copy(path: Path) -> _WorkingCopy | None:
    return next(filter(None, map(_working_copies.get, (path, *path.parents))), None)


class _WorkingCopy:
    def __init__(self, directory: Path, select: FileFilter) -> None:
        self.lease = Lease(directory)
        self._client = StorageClient(directory)
        self._select = select
        self._stamps: dict[Path, str] = {}
        """The stamp of each file when it was last downloaded or uploaded."""

    def fetch_changes(self, path: Path) -> None:
        fetch_files(path, self._select)
        for file in self._list_stamped_files(path):
            del self._stamps[file]
        self._stamps |= {file: get_file_stamp(file) for file in list_cached_files(path)}

    def publish_changes(self, path: Path) -> None:
        self._client.call_with_retries(lambda: self._upload_changes(path))

    def evict_files(self) -> None:
        while self._stamps:
            self._stamps.popitem()[0].unlink()

    def _upload_changes(self, path: Path) -> None:
        stamps = self._read_stamps(path)
        for file in stamps:
            # A manifest is never overwritten remotely: another writer's entries would be lost, and
            # a request that timed out can still replace a newer version.
            if file.name == MANIFEST_FILE and stamps[file] != self._stamps.get(file):
                write_manifest_snapshot(file.parent)
                self._stamps[file] = stamps[file]
        stamps = self._read_stamps(path)
        changed = [file for file in stamps if stamps[file] != self._stamps.get(file)]

        def upload_file(file: Path) -> None:
            self._client.upload_file(file)
            self._stamps[file] = stamps[file]

        def delete_file(file: Path) -> None:
            self._client.delete_file(file)
            del self._stamps[file]

        for _, batch in groupby(sorted(changed, key=_get_upload_order), _get_upload_order):
            self.lease.validate_held()
            transfer_files(upload_file, batch)
        if deleted := [file for file in self._list_stamped_files(path) if file not in stamps]:
            self.lease.validate_held()
            transfer_files(delete_file, deleted)

    def _read_stamps(self, path: Path) -> dict[Path, str]:
        manifests = path.parent.glob(f"{MANIFEST_FILE}*") if path.is_file() else ()
        return {file: get_file_stamp(file) for file in (*list_cached_files(path), *manifests)}

    def _list_stamped_files(self, path: Path) -> list[Path]:
        prefix = f"{path}{os.sep}"
        return [file for file in self._stamps if f"{file}{os.sep}".startswith(prefix)]


def _get_upload_order(file: Path) -> int:
    return _MANIFEST_ORDER if is_manifest(file.name) else _UPLOAD_ORDER.get(file.name, 0)
