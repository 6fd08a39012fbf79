"""Requests to remote storage through `pyarrow.fs`. Files are addressed by their cache paths."""

import logging
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pyarrow import fs

from .atomic import PARTIAL_SUFFIX
from .errors import FailedError, InputError
from .uris import CONNECTIONS, Connection, get_remote_path, sanitize_message

OUTAGE_TIMEOUT_SECONDS = 300
RETRY_INTERVAL_SECONDS = 2.0
_THREAD_COUNT = 16
# Each chunk of a download is one request.
_CHUNK_BYTES = 16 * 2**20
_PERMANENT_ERROR = re.compile(
    "ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|NO_SUCH_BUCKET|Authenticat|Authoriz"
)
_TRANSIENT_ERRNO_TYPES = BlockingIOError, ConnectionError, TimeoutError
# The file systems on which an object appears only when it is complete, and which need no `mkdir`.
_OBJECT_STORES = "s3", "gcs"

_filesystem_cache: dict[str, tuple[Any, str]] = {}

logger = logging.getLogger(__name__)


class StorageError(FailedError):
    """Remote storage was unreachable, or a lease was lost. The run can resume elsewhere."""


class StorageClient:
    """A client for the bucket that contains the cache path `path`."""

    def __init__(self, path: Path) -> None:
        remote = get_remote_path(path)
        assert remote
        self.remote = remote
        self._connection = CONNECTIONS.setdefault(remote.bucket, Connection())
        self._root = (path, *path.parents)[len(Path(remote.key).parts)]
        self._filesystem, self._prefix = self.call_with_retries(self._open_filesystem, False)

    def call_with_retries[T](self, operation: Callable[[], T], is_request: bool = True) -> T:
        """Call the idempotent `operation` until it succeeds or `OUTAGE_TIMEOUT_SECONDS` pass."""
        connection = self._connection
        while True:
            try:
                result = operation()
            except OSError as error:
                if error.errno and not isinstance(error, _TRANSIENT_ERRNO_TYPES):
                    raise
                reason = f"{self.remote}: {sanitize_message(str(error))}"
            else:
                if is_request:
                    connection.is_reachable, connection.outage_start = True, None
                return result
            # Raising outside `except` drops the original message, which can contain a secret.
            connection.is_reachable = bool(connection.is_reachable)
            if not connection.is_reachable or _PERMANENT_ERROR.search(reason):
                raise InputError(reason)
            if connection.outage_start is None:
                connection.outage_start = time.time()
                logger.warning("%s; retrying for up to %d s", reason, OUTAGE_TIMEOUT_SECONDS)
            if time.time() - connection.outage_start > OUTAGE_TIMEOUT_SECONDS:
                raise StorageError(reason)
            time.sleep(RETRY_INTERVAL_SECONDS)

    def list_entries(self, path: Path, recursive: bool = False) -> dict[Path, fs.FileInfo]:
        """List the file `path`, or the directory `path` and its contents; nothing if absent."""
        info = self._filesystem.get_file_info(name := self._get_name(path))
        if info.type != fs.FileType.Directory:
            return {path: info} if info.is_file else {}
        children = self._filesystem.get_file_info(fs.FileSelector(name, True, recursive))
        names = {child.path.removeprefix(name).strip("/"): child for child in children}
        # An object's key may contain `..`, which would lead out of the cache.
        return {path: info} | {path / n: names[n] for n in names if ".." not in n.split("/")}

    def download_file(self, path: Path, destination: Path) -> None:
        name = self._get_name(path)
        with self._filesystem.open_input_file(name) as source, destination.open("wb") as file:
            shutil.copyfileobj(source, file, _CHUNK_BYTES)

    def upload_file(self, path: Path, source: Path | None = None) -> None:
        """Replace the remote `path` atomically by `source`, which defaults to the cached copy."""
        filesystem, name, source = self._filesystem, self._get_name(path), source or path
        if filesystem.type_name in _OBJECT_STORES:
            self._write_object(name, source)
            return
        partial_name = self._get_name(path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"))
        filesystem.create_dir(self._get_name(path.parent))
        self._write_object(partial_name, source)
        filesystem.move(partial_name, name)

    def delete_file(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self._get_name(path))

    def delete_directory(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_dir(self._get_name(path))

    def _write_object(self, name: str, source: Path) -> None:
        # `pyarrow.fs.copy_files` ignores an error in closing the stream, and so can lose a file.
        with source.open("rb") as file, self._filesystem.open_output_stream(name, None) as stream:
            shutil.copyfileobj(file, stream, _CHUNK_BYTES)

    def _get_name(self, path: Path) -> str:
        return "/".join([self._prefix, *path.relative_to(self._root).parts])

    def _open_filesystem(self) -> tuple[Any, str]:
        """Return the file system, and the prefix that it expects before each key."""
        (bucket, key), connection = self.remote, self._connection
        user = f"{connection.credentials}@" if connection.credentials else ""
        # Without this option, even a small file is a multipart upload of three requests.
        options = [connection.query, "allow_delayed_open=true" * bucket.startswith("s3:")]
        query = f"?{'&'.join(filter(None, options))}".removesuffix("?")
        bucket_uri = bucket.replace("://", f"://{user}")
        if (cache_key := bucket_uri + query) not in _filesystem_cache:
            # fsspec does not decode percent escapes.
            path = key if bucket.startswith(("fsspec+", "hf:")) else quote(key)
            try:
                filesystem, name = fs.FileSystem.from_uri(f"{bucket_uri}/{path}{query}")
            except (ImportError, NotImplementedError, ValueError) as error:
                connection.is_reachable = bool(connection.is_reachable)
                raise InputError(f"{self.remote}: {sanitize_message(str(error))}") from None
            _filesystem_cache[cache_key] = filesystem, name.removesuffix(key).rstrip("/")
        return _filesystem_cache[cache_key]


def transfer_files(transfer: Callable[[Path], None], paths: Iterable[Path]) -> None:
    """Call `transfer` for all `paths` concurrently, because each request has a high latency."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(transfer, paths))
