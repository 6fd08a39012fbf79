"""Exclusive locks between processes, also on a network file system that lacks `flock`."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

from .errors import InputError
from .uris import format_location

LOCK_FILE = ".squall-lock"
LEASE_SECONDS = 30.0
"""The time after which a lease that has not been renewed belongs to a dead process."""
_NO_FLOCK_ERRNOS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP

logger = logging.getLogger(__name__)


@contextmanager
def hold_lock(path: Path, timeout_seconds: float = -1) -> Iterator[None]:
    """Lock the file `path`. A `timeout_seconds` of -1 waits indefinitely."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire_lock(path, timeout_seconds)
    except Timeout as error:
        raise make_in_use_error(path.parent) from error
    try:
        yield
    finally:
        lock.release()


def make_in_use_error(directory: Path) -> InputError:
    return InputError(f"{format_location(directory)} is in use by another Squall process")


def _acquire_lock(path: Path, timeout_seconds: float) -> BaseFileLock:
    # filelock's own fallback never expires the lock of a process that died on another node.
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=timeout_seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
        lock = SoftFileLease(
            f"{path}-lease", lease_duration=LEASE_SECONDS, on_compromise=_exit_process
        )
        lock.acquire(timeout=-1 if timeout_seconds < 0 else timeout_seconds + 1.2 * LEASE_SECONDS)
    return lock


def _exit_process(compromise: LeaseCompromise) -> None:
    """Exit from the heartbeat thread, because another process may now write to the directory."""
    logger.critical("%s: lease lost (%s); exiting", compromise.lock_file, compromise.reason)
    os._exit(1)
