"""Atomic file writes."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def open_atomic_file(
    path: Path, durable: bool = True, before_replace: Callable[[Path], None] = lambda _: None
) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on close. If `durable`, fsync it first.

    `before_replace` receives the temporary path and may raise. Commands use `OutputDirectory`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        before_replace(partial_path)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    for path in directory.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with open_atomic_file(path) as file:
        file.write(text.encode())
