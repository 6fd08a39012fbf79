"""Fingerprints of the inputs that a config references: data, files and plug-in classes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...trainers.core.code_digest import compute_code_digest
from ...trainers.core.errors import InputError
from ...trainers.core.fetch import fetch_input, is_not_weights
from ...trainers.core.fingerprints import compute_file_digest, compute_path_digest
from ...trainers.core.paths import is_location_field
from ...trainers.core.registry import Choice, import_class
from ...trainers.core.settings import Settings, compute_digest
from ...trainers.data.config import DataConfig
from ...trainers.data.dataset import compute_data_fingerprints
from ...trainers.data.sources.domains import Split
from ...trainers.models.importers.hub import pin_hub_revision
from ...trainers.models.segmenter import PretrainedSettings
from ...trainers.training.networks import compute_weights_digest
from ..config import RunConfig
from ..config.schema import OPERATIONAL_KEYS
from .comparability import CODE_PREFIX, Fingerprint, Fingerprints
from .finished_runs import read_finished_runs
from .run_directory import SWEEP_FILE

# Fingerprint keys are stored in `run.json`, so their spelling must not change.
GUIDE_SUFFIX = ", for the guide"


class ChangedInputError(InputError):
    """An input no longer matches the fingerprint that the command computed when it started."""


class Fingerprinter:
    """A cache of input digests. An input keeps the digest of its first read, even if it changes."""

    def __init__(self) -> None:
        self._cache: dict[str, Any] = {}

    def pin_revisions[S: Settings](self, settings: S) -> S:
        """Return `settings` with each hub location pinned to the revision that is fingerprinted."""
        update: dict[str, Any] = {}
        for key, field in type(settings).model_fields.items():
            if isinstance(value := getattr(settings, key), Settings):
                update[key] = self.pin_revisions(value)
            elif isinstance(value, str) and is_location_field(field):
                with suppress(InputError):
                    update[key] = self._compute_cached(value, pin_hub_revision, value)
        return settings.model_copy(update=update) if update else settings

    def compute_fingerprints(self, config: RunConfig) -> Fingerprints:
        fingerprints = self.fingerprint_data(config) | self.fingerprint_files(config)
        for key_path, name, cls in _iter_plugins(config):
            content = self._compute_cached(name, compute_code_digest, cls)
            fingerprints[CODE_PREFIX + name] = Fingerprint(
                content=content, place=key_path, origin=name
            )
        if isinstance(config.guide, RunConfig):
            for key, entry in self.compute_fingerprints(config.guide).items():
                fingerprints[key + GUIDE_SUFFIX] = entry | {"place": f"guide.{entry['place']}"}
        return fingerprints

    def fingerprint_files(
        self, config: RunConfig, prefixes: tuple[str, ...] = ("",)
    ) -> Fingerprints:
        """Fingerprint the path settings and default weights under the dotted-key `prefixes`."""
        fingerprints: Fingerprints = {}
        for key_path, settings, key in _iter_path_fields(config):
            if key_path.startswith(prefixes) and not isinstance(settings, Split):
                origin = compute_digest(getattr(settings, key))
                cache_key = compute_digest(origin, key, getattr(settings, "follows", None))
                pinned = self.pin_revisions(settings)
                # A missing file is reported by the component that reads it; it may be an output.
                with suppress(InputError):
                    content = self._compute_cached(cache_key, _digest_setting, pinned, key)
                    fingerprint = Fingerprint(content=content, place=key_path, origin=origin)
                    fingerprints[_format_fingerprint_key(key_path)] = fingerprint
        for location in _iter_default_weights(config, prefixes):
            if content := self._compute_cached(f"default {location}", _digest_encoder, location):
                # With a `place` under `model`, stored sweeps would lose their source cache key.
                fingerprint = Fingerprint(content=content, place="default_weights", origin=location)
                fingerprints[_format_fingerprint_key(location)] = fingerprint
        return fingerprints

    def fingerprint_data(self, config: RunConfig) -> Fingerprints:
        data_settings = config.model_dump(include=set(DataConfig.model_fields))
        cache_key = compute_digest(data_settings, config.needs_references)
        contents = self._compute_cached(cache_key, compute_data_fingerprints, config)
        splits, fingerprints = config.list_splits(), {}
        for key, content in contents.items():
            _, split, _, key_path = splits[key.split_id]
            origin = compute_digest(split.model_dump(include=set(Split.model_fields)))
            content = self._cache.setdefault(compute_digest(origin, str(key)), content)
            fingerprints[str(key)] = Fingerprint(content=content, place=key_path, origin=origin)
        return fingerprints

    def _compute_cached(self, key: str, compute: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._cache:
            self._cache[key] = compute(*arguments)
        return self._cache[key]


def validate_fingerprints(actual: Fingerprints, expected: Fingerprints) -> None:
    """Raise `ChangedInputError` if a key of both mappings has different contents."""
    shared_keys = sorted(actual.keys() & expected.keys())
    if changed := [
        key for key in shared_keys if actual[key]["content"] != expected[key]["content"]
    ]:
        raise ChangedInputError(
            f"{', '.join(changed)}: changed since the command started; "
            "restore the input and rerun the command, or choose another --out"
        )


def validate_files(config: RunConfig, expected: Fingerprints, *prefixes: str) -> None:
    """Verify the files under the key `prefixes` after they were read, before results are stored."""
    validate_fingerprints(Fingerprinter().fingerprint_files(config, prefixes), expected)


def collect_plugin_classes(config: RunConfig) -> dict[str, type]:
    """Return the plug-in classes of `config` and its guide, keyed by their config names."""
    guides = collect_plugin_classes(config.guide) if isinstance(config.guide, RunConfig) else {}
    return guides | {name: cls for _, name, cls in _iter_plugins(config)}


def collect_path_keys(config: RunConfig) -> dict[str, str]:
    """Map each dotted key that contains a path to its fingerprint key, or to "" for data paths."""
    guide_keys = collect_path_keys(config.guide) if isinstance(config.guide, RunConfig) else {}
    return {f"guide.{path}": key and key + GUIDE_SUFFIX for path, key in guide_keys.items()} | {
        key_path: "" if isinstance(settings, Split) else _format_fingerprint_key(key_path)
        for key_path, settings, _ in _iter_path_fields(config)
    }


def _format_fingerprint_key(key_path: str) -> str:
    return f"contents of {key_path}"


def _digest_setting(settings: Settings, key: str) -> str:
    def digest_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: digest_value(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [digest_value(item) for item in value]
        if is_location_field(type(settings).model_fields[key]):
            return compute_weights_digest(value, is_encoder=key.endswith("weights"))
        return _digest_path(value, settings, key) if isinstance(value, Path) else value

    return compute_digest(digest_value(getattr(settings, key)))


def _digest_encoder(location: str) -> str | None:
    """Digest the weights at `location`. The network's constructor reports a failed download."""
    with suppress(InputError):
        return compute_weights_digest(location, is_encoder=True)
    return None


def _digest_path(path: Path, settings: Settings, key: str) -> str:
    """Digest `path`. A run or sweep directory grows, so only the files that are read count."""
    fetch_input(path, is_not_weights)
    if not (path / SWEEP_FILE).is_file():
        fetch_input(path)
    if (named_file := path / f"{key}.safetensors").is_file():
        return compute_file_digest(named_file)
    if (path / SWEEP_FILE).is_file():
        agent_name = getattr(settings, "follows", None)
        runs = [run for run in read_finished_runs(path) if agent_name in (None, run.agent)]
        return compute_digest(sorted(map(compute_digest, runs)))
    return compute_path_digest(path)


def _iter_path_fields(config: RunConfig) -> Iterator[tuple[str, Settings, str]]:
    for key_path, settings in _iter_sections(config, ""):
        for key in settings.get_path_keys():
            is_operational = isinstance(settings, RunConfig) and key in OPERATIONAL_KEYS
            value = getattr(settings, key)
            if value and not (is_operational or isinstance(value, Settings)):
                yield f"{key_path}.{key}".lstrip("."), settings, key


def _iter_default_weights(config: RunConfig, prefixes: tuple[str, ...]) -> Iterator[str]:
    """Yield the hub locations that a new network downloads although `config` does not name them."""
    for key_path, settings in _iter_sections(config, ""):
        if isinstance(settings, PretrainedSettings) and key_path.startswith(prefixes):
            uses_default = settings.pretrained and not (settings.weights or config.start)
            if uses_default and (location := settings.get_default_weights()):
                yield location


def _iter_plugins(config: RunConfig) -> Iterator[tuple[str, str, type]]:
    for key_path, settings in _iter_sections(config, ""):
        names = settings.name.split("+") if isinstance(settings, Choice) else ()
        for name in map(str.strip, names):
            if ":" in name:
                with suppress(InputError):
                    yield key_path, name, import_class(name)


def _iter_sections(node: Any, key_path: str) -> Iterator[tuple[str, Settings]]:
    if isinstance(node, Settings):
        yield key_path, node
    children = (
        node if isinstance(node, BaseModel) else enumerate(node) if isinstance(node, tuple) else ()
    )
    for key, child in children:
        if not isinstance(child, RunConfig):
            yield from _iter_sections(child, f"{key_path}.{key}".lstrip("."))
