"""The copies of a run's checkpoints that other members of a PBT population continue from."""

import shutil
from pathlib import Path

from ...trainers.core.fetch import fetch_input
from ...trainers.core.uris import get_remote_path, relocate_path
from ..storage.identity import RunIdentity
from ..storage.run_directory import CHECKPOINT_PATTERN, RunDirectory, remove_directory
from ..storage.working_copy import publish_changes

_SNAPSHOT_DIRECTORY = "snapshots"
# A donor can reach the next rung before the member that replaces its weights has started.
_RETAINED_COUNT = 2


def save_snapshot(directory: RunDirectory) -> None:
    checkpoint = max(directory.checkpoint_directory.glob(CHECKPOINT_PATTERN))
    _copy_file(checkpoint, directory, directory.path / _SNAPSHOT_DIRECTORY)
    for path in _list_snapshots(directory)[:-_RETAINED_COUNT]:
        directory.output.remove_file(path)


def remove_snapshots(directory: RunDirectory) -> None:
    if get_remote_path(directory.path):
        # The driver has not downloaded the snapshots.
        remove_directory(directory.path / _SNAPSHOT_DIRECTORY)
    for path in _list_snapshots(directory):
        directory.output.remove_file(path)


def restore_from_donor(directory: RunDirectory, identity: RunIdentity, donor: str | None) -> None:
    """Replace the run's state with the snapshot of `donor` if the run's schedule has changed.

    A run that is left without a checkpoint, by a kill or because there is no `donor`, replays
    the new schedule from its start, and reaches the same state.
    """
    schedule = identity.config.get("setting_schedule")
    if not schedule or directory.read_config().get("setting_schedule") == schedule:
        return
    for path in directory.checkpoint_directory.glob(CHECKPOINT_PATTERN):
        directory.output.remove_file(path)
    # Otherwise the new record would be uploaded before the old checkpoints are deleted.
    publish_changes(directory.path)
    directory.write_record(identity.to_stored())
    if donor:
        source = RunDirectory(relocate_path(directory.path.with_name(donor), "inputs"))
        fetch_input(source.preview_directory)
        for path in source.preview_directory.glob("*.png"):
            _copy_file(path, directory, directory.preview_directory)
        step = identity.config["source_steps"] + schedule[-1]["step"]
        fetch_input(path := source.path / _SNAPSHOT_DIRECTORY / f"step-{step:09d}.pt")
        if path.exists():
            _copy_file(path, directory, directory.checkpoint_directory)


def _list_snapshots(directory: RunDirectory) -> list[Path]:
    return sorted((directory.path / _SNAPSHOT_DIRECTORY).glob(CHECKPOINT_PATTERN))


def _copy_file(path: Path, directory: RunDirectory, subdirectory: Path) -> None:
    with path.open("rb") as source, directory.output.open_file(subdirectory / path.name) as file:
        shutil.copyfileobj(source, file)
