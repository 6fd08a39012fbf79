"""Atomic checkpoints: a crash loses at most the steps since the last one."""

import logging
import pickle
import time
import zipfile
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ...trainers.core.atomic import remove_partial_files
from ...trainers.core.errors import InputError
from ...trainers.core.outputs import OutputDirectory
from ...trainers.core.unpickling import NUMPY_SAFE_GLOBALS
from ..config import RunConfig
from .migration import FORMAT_VERSION
from .run_directory import CHECKPOINT_PATTERN

_RETAINED_COUNT = 2
_SAVES_PER_RUN = 20
_ZIP_DIRECTORY_ATTRIBUTE = 0x10

logger = logging.getLogger(__name__)


class CheckpointStore:
    """The two newest checkpoints in a directory that one process at a time may use."""

    def __init__(self, directory: Path, config: RunConfig) -> None:
        self.directory = directory.absolute()
        self.output = OutputDirectory(directory.parent)
        self.interval_seconds = config.checkpoint_seconds
        # On cached features, a twentieth of a run takes less time than writing the encoder.
        save_count = 1 if config.cache_features else _SAVES_PER_RUN
        self.interval_steps = max(1, config.total_steps // save_count)
        self.reset_interval(0)

    def reset_interval(self, step: int) -> None:
        """Start the next checkpoint interval at `step` and the current time."""
        self._last_step, self._last_time = step, time.monotonic()

    def is_due(self, step: int, next_step: int) -> bool:
        """Return whether waiting until `next_step` would exceed the checkpoint interval."""
        too_many_steps = next_step - self._last_step > self.interval_steps
        return too_many_steps or time.monotonic() - self._last_time >= self.interval_seconds

    def save_state(self, step: int, state: dict[str, Any]) -> None:
        with self.output.open_file(self.directory / f"step-{step:09d}.pt") as file:
            try:
                torch.save({"format": FORMAT_VERSION, **state}, file)
            except RuntimeError as error:
                # Closing the archive after a failed write raises again, masking the `OSError`.
                raise error.__context__ or error from None
            file.flush()
            _validate_loadable(Path(file.name))
        self.prune_files(_RETAINED_COUNT)
        self.reset_interval(step)

    def prune_files(self, retained_count: int) -> None:
        for path in self._list_newest_first()[retained_count:]:
            self.output.remove_file(path)
        remove_partial_files(self.directory)

    def load_latest(self) -> dict[str, Any] | None:
        """Return the newest intact checkpoint, if any, and rename newer damaged files."""
        state, damaged_paths = None, []
        for path in self._list_newest_first():
            if state := _read_checkpoint(path):
                self.output.register_existing_files(self._list_newest_first())
                break
            damaged_paths.append(path)
        for path in damaged_paths:
            if not self.output.has_written(path):
                self.output.validate_writable(path)
            logger.warning("%s is damaged; falling back to the previous checkpoint", path)
            names = (path.with_name(f"damaged-{index}-{path.name}") for index in count(1))
            path.rename(next(name for name in names if not name.exists()))
        return state

    def _list_newest_first(self) -> list[Path]:
        return sorted(self.directory.glob(CHECKPOINT_PATTERN), reverse=True)


def _read_checkpoint(path: Path) -> dict[str, Any] | None:
    """Load the checkpoint at `path`, or return None if the file is damaged."""
    with path.open("rb") as file:
        if not _is_intact_archive(file):
            return None
    try:
        with torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path}: contains objects other than tensors and plain values") from error
    if not (isinstance(state, dict) and isinstance(state.get("format"), int)):
        raise InputError(f"{path}: not a Squall checkpoint; choose another --out")
    if state["format"] > FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer Squall (format {state['format']})")
    return state


def _is_intact_archive(file: BinaryIO) -> bool:
    # `torch.load` ignores the archive's checksums, and would load flipped bits as weights.
    try:
        # PyTorch's reader validates fields of the central directory that `zipfile` skips.
        torch.PyTorchFileReader(file)
        with zipfile.ZipFile(file) as archive:
            # `torch.load` silently skips an entry that has the directory attribute.
            return archive.testzip() is None and all(
                entry.compress_size == entry.file_size
                and not entry.external_attr & _ZIP_DIRECTORY_ATTRIBUTE
                for entry in archive.infolist()
            )
    except MemoryError:
        raise
    except Exception:
        # A damaged central directory can make `zipfile` raise almost any exception type.
        return False


def _validate_loadable(path: Path) -> None:
    """Raise `InputError` at save time if `weights_only` loading would reject the checkpoint."""
    with torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
        if type_names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise InputError(
                f"a state_dict contains {', '.join(sorted(type_names))}, which cannot be restored; "
                "use tensors, NumPy arrays, numbers, strings, and lists and dicts of them"
            )
