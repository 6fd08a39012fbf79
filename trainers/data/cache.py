"""A disk cache of decoded frames, so that all runs together decode each file once."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ..core.atomic import open_atomic_file

# Disk space that the cache leaves free for checkpoints.
RESERVED_BYTES = 10 * 2**30
# The cache's fraction of the free space on a nearly full disk. It is not 0, because without a
# cache a guide would label whole frames in every step.
_LOW_DISK_FRACTION = 0.05

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ArrayCache:
    directory: Path | None = None
    """`None` disables caching."""

    @classmethod
    def create_temporary(cls) -> ArrayCache:
        """Create a cache whose directory is deleted when the cache is garbage-collected."""
        cache = cls(directory := Path(tempfile.mkdtemp(prefix="squall-frames-")))
        weakref.finalize(cache, shutil.rmtree, directory, ignore_errors=True)
        return cache

    def fetch_arrays(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the memory-mapped arrays for `key`; on a miss, store and return `compute()`."""
        if self.directory is None:
            return compute()
        path = self.directory / f"{key}.safetensors"
        # safetensors memory-maps a file only for the "pt" framework; for NumPy it copies.
        with suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118
        arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
        self.directory.mkdir(parents=True, exist_ok=True)
        if _has_disk_space(self.directory):
            with open_atomic_file(path, durable=False) as file:
                file.write(safetensors.numpy.save(arrays))
        return arrays

    def fetch_json(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the cached JSON value for `key`, or `compute()`. Tuples are returned as lists."""
        arrays = self.fetch_arrays(
            key, lambda: {"json": np.frombuffer(json.dumps(compute()).encode(), "u1")}
        )
        return json.loads(arrays["json"].tobytes())


def _has_disk_space(directory: Path) -> bool:
    disk = shutil.disk_usage(directory)
    if disk.free > min(RESERVED_BYTES, disk.total / 4):
        return True
    file_sizes = (file.stat().st_size for file in directory.glob("*.safetensors"))
    return all(size < _LOW_DISK_FRACTION * disk.free for size in accumulate(file_sizes, initial=0))
