"""The runs in a sweep directory, and their comparability with newly planned runs."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...trainers.core.errors import InputError
from ...trainers.core.settings import compute_digest
from ..storage.comparability import CODE_PREFIX, Fingerprints, validate_comparable
from ..storage.identity import RunIdentity, read_identity
from ..storage.sweep_directory import SweepDirectory

logger = logging.getLogger(__name__)


class StoredRuns:
    def __init__(self, directory: SweepDirectory) -> None:
        self.directory = directory
        listed = directory.manifest.runs
        # A superseded run is no longer listed. It keeps its name, and returns with its inputs.
        on_disk = [path.parent.name for path in directory.path.glob("*/run.json")] if listed else []
        names = dict.fromkeys([*listed, *sorted(on_disk)])
        stored = {name: read_identity(directory.get_run_directory(name)) for name in names}
        self.identities = {name: identity for name, identity in stored.items() if identity}
        self._listed = {name: self.identities[name] for name in listed if name in self.identities}
        self._schedules = {
            compute_digest(listed[name]): identity.config.get("setting_schedule")
            for name, identity in self._listed.items()
        }
        self._names_by_key = {identity.key: name for name, identity in self.identities.items()}
        self._names_by_settings: dict[str, list[str]] = defaultdict(list)
        for name, identity in self.identities.items():
            self._names_by_settings[replace(identity, fingerprints={}).key].append(name)

    @property
    def non_failed_runs(self) -> list[str]:
        """The runs that have not failed. Only the inputs of these runs must stay unchanged."""
        get_directory = self.directory.get_run_directory
        return [name for name in self._listed if get_directory(name).status != "failed"]

    def find_name(self, identity: RunIdentity) -> str | None:
        """Find the stored run of `identity`. Runs of earlier formats lack some fingerprints."""
        if identity.key in self._names_by_key:
            return self._names_by_key[identity.key]
        candidates = self._names_by_settings.get(replace(identity, fingerprints={}).key, ())
        matches = (n for n in candidates if not identity.compute_changes(self.identities[n]))
        return next(matches, None)

    def find_schedule(self, swept_values: Mapping[str, str]) -> list[Any] | None:
        """Find the `setting_schedule` that PBT gave to the run with `swept_values`."""
        return self._schedules.get(compute_digest(swept_values))

    def select_comparable(
        self, planned: Mapping[str, RunIdentity], swept_keys: Sequence[str]
    ) -> list[str]:
        """Return the listed runs, except those that a change of their inputs supersedes.

        These are failed runs, and the runs of an edited class that one of `swept_keys` names.
        Raise `InputError` if any other run has different inputs than the `planned` runs.
        """
        distinct = {compute_digest(run.fingerprints): name for name, run in planned.items()}
        current = {f"now (for {name})": planned[name].fingerprints for name in distinct.values()}
        stored = {name: identity.fingerprints for name, identity in self._listed.items()}
        # A searcher's or a scheduler's decisions depend on the scores of the earlier code.
        if not self.directory.manifest.selects:
            stored = _drop_edited_runs(stored, current.values(), swept_keys)
        comparable = stored.keys() & self.non_failed_runs
        validate_comparable({n: stored[n] for n in sorted(comparable)} | current, swept_keys)
        for name in stored.keys() - comparable:
            with suppress(InputError):
                validate_comparable({name: stored[name]} | current, swept_keys)
                comparable.add(name)
        return [name for name in stored if name in comparable]


def _drop_edited_runs(
    stored: dict[str, Fingerprints], current: Iterable[Fingerprints], swept_keys: Sequence[str]
) -> dict[str, Fingerprints]:
    """Return `stored` without the runs that used other code for a class of a swept key."""
    prefixes = tuple(f"{key.removesuffix('.name')}." for key in swept_keys)
    swept_code = {
        key: fingerprint["content"]
        for fingerprints in current
        for key, fingerprint in fingerprints.items()
        if key.startswith(CODE_PREFIX) and f"{fingerprint['place']}.".startswith(prefixes)
    }
    for key, content in swept_code.items():
        edited = [n for n, run in stored.items() if key in run and run[key]["content"] != content]
        if edited:
            logger.info("%s: changed; superseded runs stay on disk: %s", key, " ".join(edited))
            stored = {name: run for name, run in stored.items() if name not in edited}
    return stored
