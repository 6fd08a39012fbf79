"""Selecting the output directory of a command, and loading the config for that directory."""

import glob
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...trainers.core.errors import InputError
from ...trainers.core.fetch import fetch_input, is_not_weights
from ...trainers.core.uris import relocate_path, resolve_location, strip_uri_options
from ...trainers.training.resolution import RawConfig
from ..config.resolver import ConfigSource, load_raw_config, resolve_config
from .guards import format_continue_command
from .identity import RunIdentity, compute_identity, read_identity
from .migration import FORMAT_VERSION, get_initial_format
from .run_directory import SWEEP_FILE, RunDirectory, load_digest_cache, read_json

logger = logging.getLogger(__name__)


def resolve_config_and_output_directory(
    source: ConfigSource,
    overrides: Sequence[str],
    output_directory: str | Path | None,
    command: str,
) -> tuple[RawConfig, Path]:
    """Load the raw config of `command`, and select a directory if `output_directory` is `None`.

    In a directory that was started in an earlier format, the defaults of that format apply.
    """
    if output_directory is not None:
        path = relocate_path(resolve_location(output_directory), "inputs")
        fetch_input(path, is_not_weights, recursive=False)
        raw_config = load_raw_config(source, overrides, get_initial_format(path))
        return raw_config, relocate_path(path, "outputs")
    name = Path(strip_uri_options(str(source))).stem if isinstance(source, str | Path) else "config"
    directories = sorted(Path("runs").resolve().glob(f"{glob.escape(name)}-{command}-*"))
    unmatched = []
    for directory in directories:
        load_digest_cache(directory)
        with suppress(InputError):
            version = get_initial_format(directory)
            if version < FORMAT_VERSION and _is_unfinished(directory):
                unmatched.append(directory)
                raw_config = load_raw_config(source, overrides, version)
                if _has_identity(directory, compute_identity(resolve_config(raw_config))):
                    return raw_config, directory
    for directory in unmatched:
        message = "%s is unfinished, and has a different config. To continue it instead:\n  %s"
        logger.warning(message, directory, format_continue_command(directory))
    raw_config = load_raw_config(source, overrides)
    identity = compute_identity(resolve_config(raw_config))
    default = Path("runs", f"{name}-{command}-{identity.key[:6]}").resolve()
    # The key in the name changes with the storage format, and if an input file has been deleted.
    matches = (directory for directory in directories if _has_identity(directory, identity))
    return raw_config, default if default.exists() else next(matches, default)


def _is_unfinished(directory: Path) -> bool:
    manifest = directory / SWEEP_FILE
    names = read_json(manifest)["runs"] if manifest.exists() else ["."]
    return any(RunDirectory(directory / name).status in ("waiting", "unfinished") for name in names)


def _has_identity(directory: Path, identity: RunIdentity) -> bool:
    manifest = directory / SWEEP_FILE
    with suppress(InputError):
        base = read_json(manifest)["base"] if manifest.exists() else None
        stored = RunIdentity.from_stored(base) if base else read_identity(RunDirectory(directory))
        return stored is not None and not identity.compute_changes(stored)
    return False
