"""A size-limited disk cache of backbone features, shared by concurrent runs."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from .cache import ArrayCache

# The directory is scanned, and trimmed by this fraction of the limit, after as many new bytes.
_EVICTION_FRACTION = 0.02


class FeatureCache:
    """Entries are written atomically. Above `max_bytes`, the least recently used are deleted."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory, self.max_bytes = directory, max_bytes
        self._writable_bytes = 0.0

    def fetch_features(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the memory-mapped array for `key`; on a miss, store and return `compute()`."""
        path = self.directory / f"{key}.safetensors"

        def compute_entry() -> dict[str, np.ndarray]:
            features = compute()
            if features.nbytes > self._writable_bytes:
                self._writable_bytes = max(features.nbytes, _EVICTION_FRACTION * self.max_bytes)
                self._evict_entries(self.max_bytes - self._writable_bytes)
            self._writable_bytes -= features.nbytes
            return {"features": features}

        with suppress(OSError):
            os.utime(path)
        return ArrayCache(self.directory).fetch_arrays(key, compute_entry)["features"]

    def _evict_entries(self, retained_bytes: float) -> None:
        """Delete the oldest files, including partial ones that a killed process left behind."""
        entries = []
        for path in self.directory.glob("*"):
            # Another run may delete the file first.
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            retained_bytes -= size
            if retained_bytes < 0:
                path.unlink(missing_ok=True)
