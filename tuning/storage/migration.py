"""Migration of configs and files from earlier storage formats.

The functions take and return plain values. This module imports nothing from `tuning`, so both the
config resolver and the rest of `storage` can import it.
"""

import json
import pickle
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

import torch
import yaml

from ...trainers.core.errors import InputError
from ...trainers.core.paths import ConfigString
from ...trainers.core.unpickling import NUMPY_SAFE_GLOBALS
from ...trainers.training.resolution import RawConfig, is_source_free

FORMAT_VERSION = 3
FORMAT_KEY = "stored format"
"""The key under which a raw config carries an earlier format, whose defaults then apply."""
RUNS_KEY = "stored runs"
"""The key under which a raw config lists the swept values of each run, instead of a full grid."""

_RLLIB_AGENTS = "rllib-fair", "rllib-ppo"
_OFFSET_AGENTS = "heuscm", "oracle", *_RLLIB_AGENTS
_RUN_DEFAULTS: dict[int, RawConfig] = {
    1: {"compile": False},
    2: {"guide_model": None, "min_loss_weight": 1.0},
}
"""For each format, the values of the keys that the next format added or gave a new default."""
COMPONENT_DEFAULTS: list[tuple[int, str, tuple[str, ...], RawConfig]] = [
    (1, "retention", ("paper",), {"previous_statistics": "stored", "region": (1 / 3, 1 / 2)}),
    (1, "retention", ("squall",), {"own_statistics": 0.5, "soft_routing": False}),
    (1, "agent", _OFFSET_AGENTS, {"offsets": False}),
    (1, "agent", _RLLIB_AGENTS, {"pretrained": False}),
    (2, "agent", (*_OFFSET_AGENTS, "replay", "same-area"), {"offsets": True}),
    (2, "method", ("squall",), {"source_free_mode": "self-training"}),
]
"""The same for components: the format, the section, the component names and the settings."""
_REMOVED_SETTINGS = [("retention", "squall", "upgrade")]
"""The section, component name and key of each setting that no longer exists."""

_FORMAT_1_KEYS = {
    *("classes", "source", "targets", "stages", "score_on", "image_width", "start", "source_free"),
    *("model", "method", "retention", "agent", "source_steps", "steps", "seed", "crop"),
    *("batch_size", "source_batch_size", "optimizer", "source_optimizer", "accumulated_batches"),
    *("batch_norm", "steer_sampling", "precision", "steps_per_decision", "state_decay"),
}
_FORMAT_1_OPTIONAL_KEYS = {
    *("cache", "checkpoint_seconds", "device", "recompute_activations", "resources")
}
_FORMAT_MARKER = ".squall-format-{}"


def is_resolved(values: Any) -> TypeGuard[RawConfig]:
    """Return whether `values` is a dumped config of any format, which lists every key."""
    return isinstance(values, Mapping) and values.keys() >= _FORMAT_1_KEYS


def migrate_config(config: RawConfig) -> RawConfig:
    """Convert a dumped config of any format to the current keys."""
    config = apply_format_defaults(config, _detect_config_format(config))
    if is_resolved(guide := config.get("guide")):
        config["guide"] = migrate_config(guide)
    return config


def migrate_record(
    record: dict[str, Any], fill_defaults: Callable[[RawConfig], RawConfig]
) -> dict[str, Any]:
    """Convert a run record, as in `run.json`, `sweep.json` or a checkpoint, to the current format.

    `fill_defaults` adds the new config keys whose defaults preserve the earlier behaviour.
    """
    if record["format"] >= FORMAT_VERSION:
        return record
    # Format 2 hashed the bytecode of plug-ins, which cannot be compared with a source hash.
    fingerprints = {
        _migrate_fingerprint_key(key, value["place"]): value
        for key, value in record["fingerprints"].items()
        if not key.startswith("code of ")
    }
    config = fill_defaults(migrate_config(record["config"]))
    return record | {"format": FORMAT_VERSION, "config": config, "fingerprints": fingerprints}


def _migrate_fingerprint_key(key: str, key_path: str) -> str:
    """Append " (train)" to the training split of a target whose name ends in " (val)"."""
    if re.fullmatch(r"(guide\.)?targets\.\d+", key_path):
        return re.sub(r" \(val\)(?=(, for the guide)?$)", " (val) (train)", key)
    return key


def infer_stage_starts(
    results: dict[str, Any], config: RawConfig, decision_steps: Collection[int]
) -> list[int]:
    """Compute `stage_starts` for results of format 1, in which all stages have the same length."""
    stage_count = len(results["stages"])
    if config:
        first_step, length = config["source_steps"], config["steps"]
    else:
        # Without a stored config, use the span of the decisions, which are evenly spaced.
        interval = (max(decision_steps) - min(decision_steps)) / max(1, len(decision_steps) - 1)
        length = round(interval * len(decision_steps) / stage_count)
        first_step = results["step"] - stage_count * length
    return [first_step + index * length for index in range(stage_count + 1)]


def migrate_recorder_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that the recorder state of a format-1 checkpoint lacks."""
    curriculum = {"levers": [{} for _ in state["curriculum"]["step"]]} | state["curriculum"]
    return {"compilation": ""} | state | {"curriculum": curriculum}


def migrate_source_cache(directory: Path) -> None:
    """Rename the source training in a single run's cache to `directory`, its current cache key."""
    record = _read_record(directory.parents[2] / "run.json")
    # Without a guide, the cache of a single run contains at most one source training.
    if record and not isinstance(record["config"].get("guide"), dict) and not directory.exists():
        for entry in list(directory.parent.glob("*"))[:1]:
            entry.rename(directory)


def remove_tuner_pickles(sweep_directory: Path) -> None:
    """Delete the files in which format 2 stored the arguments of callbacks, secrets included."""
    for pattern in ("tuner.pkl", "callback-states-*.pkl"):
        for path in sweep_directory.glob(f"tune/????-??-??_??-??-??_*/{pattern}"):
            path.unlink()


def _detect_config_format(config: RawConfig) -> int:
    """Infer the format from the keys, because `config.yaml` has no format number."""
    if config.keys() - _FORMAT_1_OPTIONAL_KEYS == _FORMAT_1_KEYS:
        return 1
    return FORMAT_VERSION if "guide_model" in config else 2


def apply_format_defaults(raw_config: RawConfig, format_version: int) -> RawConfig:
    """Give unset keys their values of `format_version`, and drop the settings removed since."""
    config = dict(raw_config)
    if format_version >= FORMAT_VERSION:
        return config
    for version in range(format_version, FORMAT_VERSION):
        config = _RUN_DEFAULTS[version] | config
    if source_free := is_source_free(config):
        config.setdefault("method", {"name": "squall"})
    for version, section, names, settings in COMPONENT_DEFAULTS:
        # Other runs ignore `source_free_mode`, and must not pass it on when used as a `base`.
        is_used = source_free or "source_free_mode" not in settings
        if version >= format_version and is_used and _has_component(config, section, *names):
            config[section] = settings | config[section]
    for section, name, setting in _REMOVED_SETTINGS:
        if _has_component(config, section, name):
            config[section] = dict(config[section])
            config[section].pop(setting, None)
    return config


def _has_component(config: RawConfig, section: str, *names: str) -> bool:
    """Return whether `section` is a mapping that selects one of `names`, alone or as in `a+b`."""
    component = config.get(section)
    selected = str(component.get("name")).split("+") if isinstance(component, dict) else []
    return any(name.strip() in names for name in selected)


def get_initial_format(directory: Path) -> int:
    """Return the format in which the run, sweep or pre-training in `directory` was started.

    Continuing rewrites the files in the current format, so a marker file records an earlier one.
    """
    for version in range(1, FORMAT_VERSION):
        if (directory / _FORMAT_MARKER.format(version)).exists():
            return version
    if not (path := find_stored_config(directory)):
        return FORMAT_VERSION
    record = _read_record(path)
    version = min(record["format"], FORMAT_VERSION) if record else 1
    if version < FORMAT_VERSION:
        with suppress(OSError):
            (directory / _FORMAT_MARKER.format(version)).touch()
    return version


def find_stored_config(directory: Path) -> Path | None:
    """Return the file with the config of the sweep, run or pre-training in `directory`."""
    for path in (directory / "sweep.json", directory / "run.json"):
        if _read_record(path):
            return path
    # A run of format 1 has no `run.json`.
    with suppress(OSError, yaml.YAMLError):
        values = yaml.load((directory / "config.yaml").read_bytes(), yaml.CSafeLoader)
        if is_resolved(values) and _detect_config_format(values) == 1:
            return directory / "config.yaml"
    checkpoints = sorted(directory.glob("checkpoints/step-*.pt"), reverse=True)
    return next((path for path in checkpoints if _read_record(path)), None)


def read_stored_config(path: Path) -> RawConfig | None:
    """Read the config in a `run.json`, a `sweep.json` or a checkpoint of `squall pretrain`.

    Return `None` for any other file. A sweep's config includes `sweep` and `search`.
    """
    if not (record := _read_record(path)):
        return None
    if record["format"] > FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer Squall (format {record['format']})")
    config = migrate_config(_get_config(record))
    if "runs" not in record:
        return config
    axes, search = record.get("sweep") or {}, record.get("search") or {}
    if (version := get_initial_format(path.parent)) < FORMAT_VERSION:
        config[FORMAT_KEY] = version
    if version == 1:
        # Format 1 stored neither the axes nor `search`, only the values of each run as text.
        runs = [
            {key: _parse_swept_value(key, text) for key, text in values.items()}
            for values in record["runs"].values()
        ]
        config[RUNS_KEY] = ConfigString.wrap_strings(Path.cwd(), runs)
        axes = {key: [run[key] for run in runs if key in run][:1] for key in record["keys"]}
        search = {"objective": record["objective"], "asha": bool(record["rungs"])}
    removed_keys = {f"{section}.{setting}" for section, _, setting in _REMOVED_SETTINGS}
    axes = {key: axis for key, axis in axes.items() if axis and key not in removed_keys}
    # The file that defined the axes is unknown, so their paths start at the working directory.
    return config | {"sweep": ConfigString.wrap_strings(Path.cwd(), axes), "search": search}


def _read_record(path: Path) -> dict[str, Any] | None:
    """Read a JSON file or a checkpoint, if the file contains a format number and a config."""
    record = None
    with suppress(OSError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError):
        if path.suffix == ".json":
            record = json.loads(path.read_bytes())
        elif path.suffix == ".pt":
            with torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
                record = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    is_record = isinstance(record, dict) and isinstance(record.get("format"), int)
    return record if is_record and is_resolved(_get_config(record)) else None


def _get_config(record: Any) -> Any:
    """Return the config in `record`. Since format 2, sweeps and checkpoints nest a run record."""
    while isinstance(record, dict) and not is_resolved(record):
        record = record.get("config") or record.get("base")
    return record


def _parse_swept_value(key: str, text: str) -> Any:
    """Parse a value in a run name of format 1, such as `paper+replay=false` or `fog+rain~night`."""
    if "~" in text and key == "stages":
        return [stage.split("+") for stage in text.split("~")]
    if "=" not in text:
        items = re.split(r"(?<!\de)\+", text)
        return None if text == "null" else items if items[1:] or key == "stages" else text
    entries = (entry.rpartition("=") for entry in re.split(r"\+(?=\w+=)", text))
    return {name or "name": _parse_swept_value(name, value) for name, _, value in entries}
