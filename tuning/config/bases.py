"""Reading a config file or a preset, together with the configs that `base` names."""

from pathlib import Path

from ...trainers.core.errors import InputError, make_unknown_name_error
from ...trainers.core.fetch import fetch_input
from ...trainers.core.paths import ConfigString
from ...trainers.core.uris import resolve_location
from ...trainers.training.resolution import RawConfig, drop_derived_values
from ..storage.migration import is_resolved, migrate_config, read_stored_config
from .key_paths import REGISTRIES, drop_keys
from .merge import DumpedName, merge_configs
from .yaml_parser import MAX_BYTES, parse_yaml

PRESETS_DIRECTORY = Path(__file__).parents[1] / "presets"
PRESETS = {path.stem: path for path in sorted(PRESETS_DIRECTORY.glob("*.yaml"))}
_MAX_BASE_DEPTH = 20


class ConfigReader:
    """A reader for one config, which tracks the files that have been merged."""

    def __init__(self) -> None:
        self._visited: set[Path] = set()

    def read_config(self, source: str) -> RawConfig:
        """Read the preset or file `source`, merged over the bases of that file."""
        return self._read_file(_locate_config(source, Path.cwd()), ())

    def apply_base_configs(
        self, raw_config: RawConfig, ancestors: tuple[Path, ...] = ()
    ) -> RawConfig:
        """Merge `raw_config` over the configs in `base`. The last of `ancestors` is its file."""
        directory = ancestors[-1].parent if ancestors else Path.cwd()
        bases = raw_config.get("base") or []
        merged: RawConfig = {}
        for base in bases if isinstance(bases, list) else [bases]:
            path = _locate_config(str(base), getattr(base, "base_directory", directory))
            # In `[acdc-continual, hrda]`, the shared base must not override `acdc-continual`.
            if not (directory == PRESETS_DIRECTORY and path in self._visited):
                merged = merge_configs(merged, self._read_file(path, ancestors))
        if is_resolved(layer := drop_keys(raw_config, "base")):
            layer = _convert_dump_to_layer(migrate_config(layer))
        return merge_configs(merged, ConfigString.wrap_strings(directory, layer))

    def _read_file(self, path: Path, ancestors: tuple[Path, ...]) -> RawConfig:
        if path in ancestors:
            raise InputError(f"{path}: `base` forms a cycle")
        if len(ancestors) > _MAX_BASE_DEPTH:
            raise InputError(f"{path}: `base` is nested deeper than {_MAX_BASE_DEPTH} levels")
        try:
            with path.open("rb") as file:
                values = read_stored_config(path) or parse_yaml(file.read(MAX_BYTES + 1), str(path))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        if not isinstance(values, dict):
            raise InputError(f"{path}: a config must be a mapping of keys to values")
        self._visited.add(path)
        return self.apply_base_configs(values, (*ancestors, path))


def is_preset_value(value: object) -> bool:
    """Return whether the raw scalar `value` was read from a preset, and so is only a default."""
    return getattr(value, "base_directory", None) == PRESETS_DIRECTORY


def _locate_config(source: str, directory: Path) -> Path:
    path = resolve_location(source) if "://" in source else directory / Path(source).expanduser()
    fetch_input(path, path.__eq__, recursive=False)
    if path.is_file():
        return path.resolve()
    if source in PRESETS:
        return PRESETS[source]
    if Path(source).suffix or Path(source).name != source:
        raise InputError(f"{path}: no such config file")
    raise make_unknown_name_error("preset", source, PRESETS)


def _convert_dump_to_layer(dump: RawConfig) -> RawConfig:
    """Remove the values that resolution derived, so that later layers affect those values again.

    The guide keeps only the keys in which the guide differs from the run, and inherits the rest.
    """
    layer = drop_derived_values(dump)
    if is_resolved(guide := layer.get("guide")):
        # A stored config omits `cache` and `resources`, except in the guide.
        inherited = {key: guide.get(key) for key in ("cache", "resources")} | layer
        layer["guide"] = {
            key: value
            for key, value in drop_derived_values(guide).items()
            if key not in inherited or inherited[key] != value
        }
    for section in REGISTRIES:
        if isinstance(component := layer.get(section), dict) and "name" in component:
            layer[section] = component | {"name": DumpedName(component["name"])}
    return layer
