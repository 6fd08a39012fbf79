"""The identity of a run: its config and the contents of its inputs, but not their paths."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from ...trainers.core.paths import HUB_PREFIX
from ...trainers.core.settings import compute_digest
from ...trainers.core.uris import format_location
from ...trainers.training.resolution import resolve_settings
from ..config import RunConfig
from ..config.key_paths import copy_nodes
from ..config.schema import OPERATIONAL_KEYS, diff_configs, fill_missing_defaults
from .comparability import Fingerprints
from .inputs import GUIDE_SUFFIX, Fingerprinter, collect_path_keys
from .migration import FORMAT_VERSION, is_resolved, migrate_config, migrate_record
from .run_directory import RunDirectory

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each changed dotted key."""


class ContentDigest(NamedTuple):
    """The value that represents the contents of a file or a class in `Changes`."""

    fingerprint_key: str
    digest: str


@dataclass(frozen=True)
class RunIdentity:
    """The config and fingerprints of a run, as plain values that can be sent to workers."""

    config: dict[str, Any]
    schedule: list[list[str]]
    fingerprints: Fingerprints
    paths: dict[str, str]
    """The fingerprint key of each dotted key that contains a path; "" for data paths."""
    has_fingerprints: bool = True
    """False for format 1, which identifies files by their paths."""

    @classmethod
    def from_config(cls, config: RunConfig, fingerprints: Fingerprints | None) -> Self:
        values = config.model_dump(mode="json", exclude={"cache", "resources"})
        # A cache path is valid only on this node.
        values = copy_nodes(values, lambda v: format_location(v) if isinstance(v, str) else v)
        schedule = [list(stage) for stage in config.schedule]
        paths = collect_path_keys(config)
        return cls(values, schedule, fingerprints or {}, paths, fingerprints is not None)

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self:
        """Build an identity from the output of `to_stored`, or from a format-1 config."""
        if is_resolved(values):
            return cls.from_config(resolve_settings(RunConfig, migrate_config(values)), None)
        values = migrate_record(values, fill_missing_defaults)
        return cls(values["config"], values["schedule"], values["fingerprints"], values["paths"])

    def get_guide_identity(self, guide: RunConfig) -> Self:
        """Return the identity of the run that trains `guide`, the guide config of this run."""
        fingerprints = {
            key.removesuffix(GUIDE_SUFFIX): entry | {"place": entry["place"].removeprefix("guide.")}
            for key, entry in self.fingerprints.items()
            if key.endswith(GUIDE_SUFFIX)
        }
        return self.from_config(guide, fingerprints)

    def to_stored(self) -> dict[str, Any]:
        field_names = "config", "schedule", "fingerprints", "paths"
        return {"format": FORMAT_VERSION} | {name: getattr(self, name) for name in field_names}

    @cached_property
    def key(self) -> str:
        """A digest of the identity that is independent of file paths."""
        return self.compute_section_key("")

    def compute_section_key(self, section: str) -> str:
        """Compute `key` for one config `section` such as `model`, or for all if it is empty."""
        settings, entries = self._mask_settings(self.fingerprints), self.fingerprints.items()
        contents = {key: e["content"] for key, e in entries if e["place"].startswith(section)}
        return compute_digest(settings[section] if section else settings, contents)

    def compute_changes(self, old: RunIdentity) -> Changes:
        """Return the settings and input contents that differ from `old`."""
        shared_keys = [key for key in self.fingerprints if key in old.fingerprints]
        verified = shared_keys if self.has_fingerprints and old.has_fingerprints else None
        changes = diff_configs(old._mask_settings(verified), self._mask_settings(verified))
        for key in shared_keys:
            previous, current = old.fingerprints[key]["content"], self.fingerprints[key]["content"]
            if previous != current:
                key_path = f"{self.fingerprints[key]['place']}.{key.partition(' ')[0]}"
                changes[key_path] = ContentDigest(key, previous), ContentDigest(key, current)
        return changes

    def _mask_settings(self, verified_keys: Iterable[str] | None) -> dict[str, Any]:
        """Return the config without operational keys and the paths that `verified_keys` cover."""
        masked_keys = set() if verified_keys is None else {"", *verified_keys}
        masked_paths = {key_path for key_path, key in self.paths.items() if key in masked_keys}

        def mask_paths(node: Any, key_path: str) -> Any:
            if key_path[1:] in masked_paths:
                return "a path"
            if isinstance(node, str) and node.startswith(HUB_PREFIX):
                # Earlier formats did not pin the revision.
                return node.partition("@")[0]
            if isinstance(node, dict):
                keys = [key for key in node if key not in OPERATIONAL_KEYS or not is_resolved(node)]
                return {key: mask_paths(node[key], f"{key_path}.{key}") for key in keys}
            if isinstance(node, list):
                return [mask_paths(item, f"{key_path}.{index}") for index, item in enumerate(node)]
            return node

        return mask_paths(self.config, "") | {"stages": self.schedule}


def compute_identity(config: RunConfig, fingerprinter: Fingerprinter | None = None) -> RunIdentity:
    fingerprinter = fingerprinter or Fingerprinter()
    fingerprints = fingerprinter.compute_fingerprints(config)
    return RunIdentity.from_config(fingerprinter.pin_revisions(config), fingerprints)


def read_identity(directory: RunDirectory) -> RunIdentity | None:
    """Return the identity with which the run in `directory` was started, if there is a run."""
    if not directory.contains_run:
        return None
    return RunIdentity.from_stored(directory.read_record() or directory.read_config())
