"""The files of a run directory. Reading them imports no plug-in class."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import yaml

from ...agents.heuscm.policy_file import POLICY_FILE
from ...trainers.core.errors import InputError
from ...trainers.core.fingerprints import load_digests, save_digests
from ...trainers.core.outputs import OutputDirectory
from ...trainers.core.storage_client import StorageClient
from ...trainers.core.uris import get_remote_path
from ..config.schema import fill_missing_defaults
from .comparability import CODE_PREFIX, Fingerprints
from .migration import FORMAT_VERSION, is_resolved, migrate_config, migrate_record

RunStatus = Literal["finished", "stopped", "failed", "unfinished", "waiting"]

RESULTS_FORMAT = 1
CACHE_DIRECTORY = ".squall-cache"
SWEEP_FILE = "sweep.json"
CHECKPOINT_PATTERN = f"step-{'[0-9]' * 9}.pt"
_DIGEST_CACHE_DIRECTORY = ".squall-digests"
_PREVIEW_PATTERN = "[0-9]*-*.png"


def remove_directory(directory: Path) -> None:
    if get_remote_path(directory):
        client = StorageClient(directory)
        client.call_with_retries(lambda: client.delete_directory(directory))
    shutil.rmtree(directory, ignore_errors=True)


def load_digest_cache(output_directory: Path) -> None:
    """Load the file digests of an earlier command, so that unchanged files are not read again."""
    load_digests(output_directory / _DIGEST_CACHE_DIRECTORY)


def save_digest_cache(output_directory: Path) -> None:
    with suppress(OSError):
        save_digests(output_directory / _DIGEST_CACHE_DIRECTORY)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.output = OutputDirectory(path)
        self.record_file = path / "run.json"
        self.progress_file = path / "progress.json"
        self.results_file = path / "results.json"
        """The final results. This file is written last, and marks the run as finished."""
        self.failure_file = path / "failure.txt"
        self.stop_file = path / "stopped.txt"
        self.model_file = path / "model.safetensors"
        self.unadapted_file = path / "unadapted.safetensors"
        self.trajectory_file = path / "trajectory.npz"
        self.checkpoint_directory = path / "checkpoints"
        self.tensorboard_directory = path / "tensorboard"
        self.preview_directory = path / "previews"

    @property
    def config_file(self) -> Path:
        """The file from which `load_config` reads the config. Format 1 has no `record_file`."""
        return self.record_file if self.record_file.exists() else self.path / "config.yaml"

    @property
    def contains_run(self) -> bool:
        if self.record_file.exists():
            return True
        artifacts = [self.failure_file, self.stop_file, self.tensorboard_directory]
        artifacts.append(self.path / CACHE_DIRECTORY / "source")
        has_started = self.has_scores or self.has_checkpoint or any(map(Path.exists, artifacts))
        return has_started and is_resolved(self._read_yaml())

    @property
    def has_scores(self) -> bool:
        with suppress(InputError):
            return "miou" in (self.read_results() or {})
        return False

    @property
    def has_checkpoint(self) -> bool:
        return any(self.checkpoint_directory.glob(CHECKPOINT_PATTERN))

    @property
    def is_finished(self) -> bool:
        return self.results_file.exists()

    def get_preview_file(self, domain_index: int, suffix: str) -> Path:
        """Return a preview's path. `suffix` is `image`, `label` or a row index of the scores."""
        return self.preview_directory / f"{domain_index}-{suffix}.png"

    @property
    def status(self) -> RunStatus:
        if self.is_finished:
            return "finished"
        if self.stop_file.exists():
            return "stopped"
        if self.failure_file.exists():
            return "failed"
        return "unfinished" if self.contains_run else "waiting"

    def list_output_files(self) -> list[Path]:
        """List the paths that a run may write or would read as its own output."""
        return [
            *(self.record_file, self.results_file, self.progress_file, self.trajectory_file),
            *(self.failure_file, self.stop_file, self.model_file, self.unadapted_file),
            *(self.path / "verdict.json", *self.preview_directory.glob(_PREVIEW_PATTERN)),
            *self.path.glob("verdict/[0-9]*-*.jpg"),
        ]

    def register_existing_files(self) -> None:
        """Add to the manifest the files of a format-1 run, or of a copy without hidden files."""
        if self.output.has_written(self.record_file) or not (self.contains_run or self.has_scores):
            return
        files = [self.record_file, self.failure_file, self.stop_file]
        files += [self.path / "config.yaml"] * is_resolved(self._read_yaml())
        files += [self.unadapted_file, self.trajectory_file] * self.record_file.exists()
        files += self.checkpoint_directory.glob(CHECKPOINT_PATTERN)
        files += self.preview_directory.glob(_PREVIEW_PATTERN)
        if self.has_scores and (results := self.read_results()):
            files += [self.progress_file, self.results_file]
            if len(results["miou"]) > len(results["stages"]):
                files += [self.model_file, self.path / POLICY_FILE]
        self.output.register_existing_files(files)

    def write_record(self, record: dict[str, Any]) -> None:
        """Write `record_file` and a YAML copy of the config, preserving any user config."""
        self.register_existing_files()
        if stored_record := self.read_record():
            # Keep the initial set of inputs, even if one was deleted or an output file appeared.
            current, stored = record["fingerprints"], stored_record["fingerprints"]
            fingerprints = {key: current.get(key, stored[key]) for key in stored}
            # Migration drops the plug-in fingerprints of format 2.
            fingerprints |= {key: current[key] for key in current if key.startswith(CODE_PREFIX)}
            if (record := record | {"fingerprints": fingerprints}) == stored_record:
                return
        is_user_file = not self.output.can_write("config.yaml")
        name = "resolved-config.yaml" if is_user_file else "config.yaml"
        if self.output.can_write(name):
            text = yaml.safe_dump(record["config"], sort_keys=False, allow_unicode=True)
            self.output.write_file(name, text)
        text = json.dumps(record, ensure_ascii=False, indent=1)
        self.output.write_file(self.record_file, text + "\n")

    def write_results(self, results: dict[str, Any], is_finished: bool) -> None:
        results = {"format": RESULTS_FORMAT, **results}
        text = json.dumps(results, ensure_ascii=False, allow_nan=False) + "\n"
        self.output.write_file(self.results_file if is_finished else self.progress_file, text)
        if is_finished:
            self.output.remove_file(self.progress_file)

    def write_failure(self, reason: str) -> None:
        # If the disk is full, this write must not replace the run's exception.
        with suppress(OSError, InputError):
            self.output.write_file(self.failure_file, reason)

    def read_reason(self) -> str:
        """Return the first line of the reason why the run failed or was stopped."""
        path = {"failed": self.failure_file, "stopped": self.stop_file}.get(self.status)
        return path.read_text("utf-8").partition("\n")[0] if path else ""

    def read_record(self) -> dict[str, Any] | None:
        if not self.record_file.exists():
            return None
        record = read_json(self.record_file)
        if not is_resolved(record.get("config")):
            raise InputError(f"{self.record_file}: damaged, or not written by Squall")
        return migrate_record(record, fill_missing_defaults)

    def read_config(self) -> dict[str, Any]:
        """Return the stored config in the current format, or an empty dict if there is none."""
        if record := self.read_record():
            return record["config"]
        if not is_resolved(stored := self._read_yaml()):
            return {}
        return fill_missing_defaults(migrate_config(stored))

    def read_fingerprints(self) -> Fingerprints:
        """Return the stored fingerprints. A format-1 run has none."""
        return (self.read_record() or {}).get("fingerprints", {})

    def _read_yaml(self) -> Any:
        with suppress(FileNotFoundError, yaml.YAMLError):
            return yaml.load((self.path / "config.yaml").read_bytes(), yaml.CSafeLoader)

    def read_results(self) -> dict[str, Any] | None:
        """Return the final results, else the partial results, else None."""
        path = self.results_file if self.is_finished else self.progress_file
        return read_json(path, RESULTS_FORMAT) if path.exists() else None


def read_json(path: Path, max_format: int = FORMAT_VERSION) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
        version = int(values["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged, or not written by Squall") from error
    if version > max_format:
        raise InputError(f"{path}: written by a newer Squall (format {version})")
    return values
