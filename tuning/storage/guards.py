"""Locking and validation of an output directory before a command writes to it."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...agents.heuscm.policy_file import POLICY_FILE
from ...trainers.core.errors import InputError
from ...trainers.core.fetch import FileFilter, is_any_file
from ...trainers.core.locks import LOCK_FILE, hold_lock
from ...trainers.core.uris import format_location, get_remote_path
from .identity import Changes, ContentDigest, RunIdentity, read_identity
from .migration import find_stored_config, get_initial_format
from .run_directory import SWEEP_FILE, RunDirectory
from .working_copy import open_working_copy


@contextmanager
def lock_directory(
    directory: Path, timeout_seconds: float = 0, select: FileFilter = is_any_file
) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. A `timeout_seconds` of -1 waits indefinitely.

    For a remote directory, download the files that `select` accepts, and upload changes on exit.
    """
    with ExitStack() as stack:
        try:
            if get_remote_path(directory):
                stack.enter_context(open_working_copy(directory, select, timeout_seconds))
                # Write the marker of an earlier format, which the config loader cannot upload.
                get_initial_format(directory)
            else:
                stack.enter_context(hold_lock(directory / LOCK_FILE, timeout_seconds))
        except OSError as error:
            raise InputError(f"{directory}: not writable ({error.strerror})") from error
        yield


def validate_unchanged(directory: Path, changes: Changes) -> None:
    if not changes:
        return
    lines = [
        f"  {old.fingerprint_key}: changed"
        if isinstance(old, ContentDigest)
        else f"  {key}: was {old!r}, is now {new!r}"
        for key, (old, new) in changes.items()
    ]
    is_content = [isinstance(old, ContentDigest) for old, _ in changes.values()]
    difference = "other data, weights or code" if all(is_content) else "another config"
    advice = "No file was modified. Restore these values to resume, or choose another --out."
    if not any(is_content) and (command := format_continue_command(directory)):
        advice += f"\nTo continue with the stored config:\n  {command}"
    raise InputError("\n".join([f"{directory} was started with {difference}:", *lines, advice]))


def format_continue_command(directory: Path) -> str | None:
    """Return the shell command that continues the work in `directory` from the stored config."""
    if not (path := find_stored_config(directory)):
        return None
    command = (
        "sweep" if path.name == SWEEP_FILE else "pretrain" if path.suffix == ".pt" else "train"
    )
    return shlex.join(
        ["squall", command, format_location(path), "--out", format_location(directory)]
    )


def validate_run_directory(directory: RunDirectory, identity: RunIdentity) -> None:
    """Reject a directory with another run, or with user files that this run would overwrite."""
    if stored := read_identity(directory):
        validate_unchanged(directory.path, identity.compute_changes(stored))
    elif (directory.path / SWEEP_FILE).exists():
        raise InputError(f"{directory.path} contains a sweep; choose another --out")
    elif directory.has_checkpoint and not (directory.has_scores and directory.config_file.exists()):
        raise InputError(
            f"{directory.checkpoint_directory} does not belong to this run; choose another --out"
        )
    elif directory.has_scores and directory.is_finished:
        raise InputError(
            f"{directory.path} contains a finished run whose config was not recorded; "
            "choose another --out"
        )
    if not (stored and directory.is_finished):
        directory.register_existing_files()
        policy_files = [POLICY_FILE] if "policy" in identity.config["agent"] else []
        directory.output.validate_writable(*directory.list_output_files(), *policy_files)
        if isinstance(identity.config["guide"], dict):
            guide = RunDirectory(directory.path / "guide")
            guide.output.validate_writable(guide.record_file, guide.model_file, guide.results_file)
