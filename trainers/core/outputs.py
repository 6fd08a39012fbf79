"""Output directories, in which Squall replaces or deletes only the files that it wrote.

A manifest in the directory records each file's digest before the file appears. So a killed process
leaves no unlisted file, a copied directory stays valid, and an edited file is protected.
Names that start with `.squall-` are reserved and need no entry. A remote directory, or a copy of
one, has immutable snapshots of the manifest instead.
"""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from .atomic import open_atomic_file, remove_partial_files, write_text_atomically
from .errors import InputError
from .fingerprints import hash_file
from .settings import compute_digest

MANIFEST_FILE = ".squall-files"
_SNAPSHOT_PATTERN = f"{MANIFEST_FILE}-*"
_STAGING_PREFIX = ".squall-staging-"
_READ_LOCK = threading.Lock()

FileName = str | Path
"""A path relative to the output directory, or an absolute path inside it."""


class OutputDirectory:
    """A directory with a manifest. Instances are thread-safe, and processes may share the path."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._versions: dict[str, tuple[str, ...]] = {}
        self._manifest_offsets: dict[Path, int] = {}

    def can_write(self, name: FileName) -> bool:
        """Return whether `name` is absent, or is a file that Squall wrote and nobody edited."""
        path = self.path / name
        if not os.path.lexists(path):
            return True
        if not (path.is_file() and (versions := self._read_versions(name))):
            return False
        return get_file_stamp(path) in versions or hash_file(path) in versions

    def has_written(self, name: FileName) -> bool:
        """Return whether the manifest has an entry for `name`."""
        return bool(self._read_versions(name))

    def validate_writable(self, *names: FileName) -> None:
        """Raise an `InputError` before any work starts if one of `names` cannot be written."""
        if protected := [self.path / name for name in names if not self.can_write(name)]:
            lines = [f"{path} was not written by Squall, or was edited since" for path in protected]
            raise InputError("\n".join([*lines, "Move it away, or choose another --out."]))

    @contextmanager
    def open_file(self, name: FileName, durable: bool = True) -> Iterator[BinaryIO]:
        """Open `name` for an atomic write. If `durable`, fsync the file and the manifest."""
        self._create_parent_directory(name)
        register = partial(self._register_replacement, name, durable=durable)
        with open_atomic_file(self.path / name, durable, register) as file:
            yield file

    def write_file(self, name: FileName, content: str | bytes, durable: bool = True) -> None:
        with self.open_file(name, durable) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a temporary directory whose files move into `path` if no exception is raised."""
        self._create_parent_directory(MANIFEST_FILE)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=self.path) as directory:
            yield Path(directory)
            files = filter(Path.is_file, Path(directory).rglob("*"))
            staged = {file.relative_to(directory): file for file in files}
            for name, new_path in staged.items():
                self._create_parent_directory(name)
                self._register_replacement(name, new_path, durable=True)
            for name, new_path in staged.items():
                new_path.replace(self.path / name)

    def remove_file(self, name: FileName) -> None:
        """Delete `name`, unless the user wrote or edited it."""
        if self.can_write(name):
            (self.path / name).unlink(missing_ok=True)

    def remove_temporary_files(self) -> None:
        """Delete a killed process's temporary files. The caller must hold the directory lock."""
        for directory in self.path.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(directory, ignore_errors=True)
        remove_partial_files(self.path)

    def register_existing_files(self, names: Iterable[FileName]) -> None:
        """Add manifest entries for `names`, which a release without manifests wrote."""
        for name in names:
            if (self.path / name).is_file() and not self.has_written(name):
                self._append_entry(name, self.path / name, durable=False)

    def _register_replacement(self, name: FileName, new_path: Path, durable: bool) -> None:
        old_path = self.path / name
        # Replacing a file with identical bytes loses nothing.
        is_protected = not self.can_write(name)
        if is_protected and not (old_path.is_file() and hash_file(old_path) == hash_file(new_path)):
            self.validate_writable(name)
        self._append_entry(name, new_path, durable)

    def _create_parent_directory(self, name: FileName) -> None:
        directory = (self.path / name).parent
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"{directory}: cannot be written to ({error.strerror})") from error

    def _get_manifest_key(self, name: FileName) -> str:
        return (self.path / name).relative_to(self.path).as_posix()

    def _append_entry(self, name: FileName, file: Path, durable: bool) -> None:
        """Record `file` as a version of `name`, in a new line of the append-only manifest."""
        entry = self._get_manifest_key(name), get_file_stamp(file), hash_file(file)
        with (self.path / MANIFEST_FILE).open("ab") as manifest:
            # The newline comes first, so that a line truncated by a full disk corrupts no other.
            manifest.write(f"\n{json.dumps(entry)}".encode())
            if durable:
                manifest.flush()
                os.fsync(manifest.fileno())

    def _read_versions(self, name: FileName) -> tuple[str, ...]:
        """Read the new lines of the manifest, and return all stamps and digests of `name`."""
        with _READ_LOCK:
            if not self._manifest_offsets:
                manifests = *self.path.glob(_SNAPSHOT_PATTERN), self.path / MANIFEST_FILE
                self._manifest_offsets = dict.fromkeys(manifests, 0)
            for path in self._manifest_offsets:
                with suppress(FileNotFoundError):
                    self._read_new_entries(path)
        return self._versions.get(self._get_manifest_key(name), ())

    def _read_new_entries(self, path: Path) -> None:
        with path.open("rb") as manifest:
            offset = manifest.seek(self._manifest_offsets[path])
            for line in manifest:
                offset += len(line)
                with suppress(ValueError, TypeError):
                    key, stamp, digest = json.loads(line)
                    self._versions[key] = (*self._versions.get(key, ()), stamp, digest)
                    self._manifest_offsets[path] = offset


def is_manifest(file_name: str) -> bool:
    return file_name.startswith(MANIFEST_FILE)


def write_manifest_snapshot(directory: Path) -> None:
    """Merge the manifest and its snapshots into one snapshot, which is named by its content."""
    previous = sorted(directory.glob(_SNAPSHOT_PATTERN))
    texts = (path.read_text() for path in (*previous, directory / MANIFEST_FILE))
    text = "\n".join(dict.fromkeys("\n".join(texts).splitlines()))
    if (snapshot := directory / f"{MANIFEST_FILE}-{compute_digest(text)}") not in previous:
        write_text_atomically(snapshot, text)
    for path in set(previous) - {snapshot}:
        path.unlink()


def get_file_stamp(file: Path) -> str:
    """Return the size and mtime, which identify an unmodified file without reading it."""
    stat = file.stat()
    return f"{stat.st_size}@{stat.st_mtime_ns}"
