"""The directory of a sweep: one subdirectory per run, and the manifest `sweep.json`."""

import json
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ...trainers.core.errors import InputError
from ...trainers.core.outputs import OutputDirectory
from .migration import FORMAT_VERSION
from .run_directory import SWEEP_FILE, RunDirectory, read_json
from .working_copy import publish_changes


@dataclass
class SweepManifest:
    base: dict[str, Any] | None = None
    """The config into which the swept values are merged."""
    identity: dict[str, Any] | None = None
    """`base` with its fingerprints, stored under the key `base`. Format 1 has none."""
    sweep: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] = field(default_factory=dict)
    """`sweep` and `search` are the config sections of the latest command."""
    keys: list[str] = field(default_factory=list)
    objective: str = "label-free"
    selects: bool = False
    """Whether the objective selected or stopped any run."""
    runs: dict[str, dict[str, str]] = field(default_factory=dict)
    """The swept values of each run, keyed by its directory name."""
    samples: list[dict[str, float]] = field(default_factory=list)
    """The samples that Optuna has drawn."""
    rungs: dict[str, dict[str, float]] = field(default_factory=dict)
    """The ASHA objective values, keyed by rung name and run name."""


class SweepDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.output = OutputDirectory(self.path)
        self.manifest_file = self.path / SWEEP_FILE
        self.manifest = self._read_manifest() if self.manifest_file.exists() else SweepManifest()

    def get_run_directory(self, name: str) -> RunDirectory:
        return RunDirectory(self.path / name)

    def save_manifest(self) -> None:
        values = {"format": FORMAT_VERSION, **asdict(self.manifest)}
        values["base"] = values.pop("identity") or values["base"]
        # An unregistered manifest comes from format 1, or from a copy without hidden files.
        self.output.register_existing_files([self.manifest_file])
        text = json.dumps(values, indent=1, ensure_ascii=False, default=str)
        self.output.write_file(self.manifest_file, text + "\n")
        publish_changes(self.manifest_file)

    def _read_manifest(self) -> SweepManifest:
        stored = read_json(self.manifest_file)
        del stored["format"]
        if not {"base", "keys", "runs"} <= stored.keys() <= {f.name for f in fields(SweepManifest)}:
            raise InputError(f"{self.manifest_file}: damaged, or not written by Squall")
        if "fingerprints" in (base := stored["base"] or {}):
            stored |= {"base": base["config"], "identity": base}
        return SweepManifest(**stored)


def format_swept_value(value: Any) -> str:
    """Format a swept value for the name of a run."""
    if isinstance(value, dict):
        prefixes = {key: "" if key == "name" else f"{key}=" for key in value}
        return "+".join(prefixes[key] + format_swept_value(value[key]) for key in value)
    if isinstance(value, list):
        is_nested = any(isinstance(item, list | dict) for item in value)
        return ("~" if is_nested else "+").join(map(format_swept_value, value))
    return "null" if value is None else str(value)


def parse_swept_value(text: str) -> float | str:
    """Parse `text` as a number or a boolean, or return it unchanged."""
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)
