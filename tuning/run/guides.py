"""The run that trains a `guide` config. All runs with the same guide share one cached run."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...trainers.core.errors import InputError
from ..config import RunConfig
from ..storage.identity import RunIdentity, read_identity
from ..storage.run_directory import RunDirectory


class GuideRun(NamedTuple):
    config: RunConfig
    identity: RunIdentity
    directory: RunDirectory


def plan_guide_run(
    config: RunConfig, identity: RunIdentity, cache_directory: Path
) -> GuideRun | None:
    """Return the run that trains `config.guide` on the hardware of `config`, if one is needed."""
    if not isinstance(config.guide, RunConfig):
        return None
    identity = identity.get_guide_identity(config.guide)
    guide = config.guide.model_copy(update={"device": config.device, "resources": config.resources})
    directory = RunDirectory(cache_directory / "guides" / identity.key)
    # `identity.key` differs between storage formats, so compare the stored identities too. A
    # shared cache can contain guides of other code, whose fingerprints the migration removes.
    for path in [] if directory.contains_run else sorted(directory.path.parent.glob("*")):
        with suppress(InputError):
            stored = read_identity(RunDirectory(path))
            if not stored or identity.compute_changes(stored):
                continue
            if not config.cache or stored.fingerprints.keys() == identity.fingerprints.keys():
                return GuideRun(guide, identity, RunDirectory(path))
    return GuideRun(guide, identity, directory)


def copy_guide(guide: RunDirectory, directory: RunDirectory) -> None:
    """Copy a finished `guide` out of the cache, to the subdirectory `guide` of `directory`."""
    destination = RunDirectory(directory.path / "guide")
    if guide.is_finished and not (destination.is_finished and destination.model_file.exists()):
        with destination.output.stage_files() as staging_directory:
            for path in (guide.record_file, guide.model_file, guide.results_file):
                shutil.copy(path, staging_directory)
