"""An exclusive lease on a remote directory, which needs only consistent listings.

pyarrow has no conditional write. So a process writes a claim, and holds the lease if a subsequent
listing shows no other claim. The holder then rewrites only its heartbeat file, so a claim that
another process has deleted as expired never reappears. No clocks are compared.
"""

import platform
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...trainers.core import locks
from ...trainers.core.atomic import write_text_atomically
from ...trainers.core.settings import compute_digest
from ...trainers.core.storage_client import StorageClient, StorageError, transfer_files

_POLLS_PER_LEASE, _HEARTBEATS_PER_LEASE = 30, 6
# Commands take `LOCK_FILE` itself while they hold the lease.
_LOCAL_LOCK_FILE = f"{locks.LOCK_FILE}-copy"
_SUFFIXES = ".claim", ".heartbeat"


class Lease:
    def __init__(self, directory: Path) -> None:
        self._client = StorageClient(directory)
        self._directory = directory / ".squall-leases"
        self._heartbeat_source = self._directory / "heartbeat"

    @contextmanager
    def hold(self, timeout_seconds: float) -> Iterator[None]:
        """Hold the lease. Raise `InputError` if its holder is alive after `timeout_seconds`."""
        with locks.hold_lock(self._directory.parent / _LOCAL_LOCK_FILE, timeout_seconds):
            self._claim = self._directory / f"{self._load_owner_id()}.claim"
            self._acquire(timeout_seconds)
            released = threading.Event()
            heartbeat = threading.Thread(target=self._send_heartbeats, args=[released], daemon=True)
            heartbeat.start()
            try:
                yield
            finally:
                released.set()
                heartbeat.join()
                # A claim that cannot be deleted expires.
                with suppress(OSError):
                    for suffix in _SUFFIXES:
                        self._client.delete_file(self._claim.with_suffix(suffix))

    def validate_held(self) -> None:
        # Otherwise the upload would replace the manifest, and delete every file of the lost copy.
        if not (self._directory / "owner").exists():
            raise StorageError(
                f"{self._client.remote}: the local copy was deleted while it was in use; "
                "rerun the command to resume"
            )
        if not self._client.list_entries(self._claim):
            raise StorageError(
                f"{self._client.remote}: another process took the lease, because this process "
                f"could not renew it for {locks.LEASE_SECONDS:g} s"
            )

    def _load_owner_id(self) -> str:
        """Return an id that only the holder of the local lock uses.

        A process that restarts on the same node therefore reuses its claim without waiting.
        """
        if not (path := self._directory / "owner").exists():
            write_text_atomically(path, uuid.uuid4().hex)
        return compute_digest(platform.node(), path.read_text())

    def _acquire(self, timeout_seconds: float) -> None:
        start, retry = time.monotonic(), self._client.call_with_retries
        previous, unchanged_poll_count = None, 0
        while True:
            if not (others := retry(self._list_other_files)):
                retry(lambda: self._upload_marker(self._claim))
                if not retry(self._list_other_files):
                    return
                retry(lambda: self._client.delete_file(self._claim))
            elif others == previous:
                # Polls are counted instead of seconds, so that an outage expires no lease.
                if (unchanged_poll_count := unchanged_poll_count + 1) >= _POLLS_PER_LEASE:
                    retry(partial(transfer_files, self._client.delete_file, others))
            elif previous and 0 <= timeout_seconds <= time.monotonic() - start:
                raise locks.make_in_use_error(self._directory.parent)
            else:
                unchanged_poll_count = 0
            previous = others
            time.sleep(random.uniform(1, 1.2) * locks.LEASE_SECONDS / _POLLS_PER_LEASE)

    def _list_other_files(self) -> dict[Path, Any]:
        """Return the mtime and size of each claim of another process, and of its heartbeat."""
        entries = self._client.list_entries(self._directory)
        return {
            path: (info.mtime_ns, info.size)
            for path, info in entries.items()
            if path.stem != self._claim.stem and path.with_suffix(".claim") in entries
        }

    def _send_heartbeats(self, released: threading.Event) -> None:
        while not released.wait(locks.LEASE_SECONDS / _HEARTBEATS_PER_LEASE):
            with suppress(OSError):
                self._upload_marker(self._claim.with_suffix(".heartbeat"))

    def _upload_marker(self, path: Path) -> None:
        # The size varies for the file systems that report no mtime.
        self._heartbeat_source.write_text(" " * random.randint(1, 100))
        self._client.upload_file(path, self._heartbeat_source)
