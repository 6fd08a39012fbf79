"""The model card: the safetensors metadata that describes a model file's weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..core.errors import ClassNotAllowedError, InputError
from ..core.paths import HUB_PREFIX
from ..core.registry import Choice
from . import MODELS

FORMAT = 3
RETENTION_STATE_PREFIX = "memory/"
"""The key prefix of the tensors that hold the retention state."""
_METADATA_KEY = "squall"


@dataclass(frozen=True)
class ModelCard:
    """The network settings, and the fields of `Model` that are not tensors."""

    model: Choice
    classes: str | tuple[str, ...]
    image_width: int | None = None
    weathers: tuple[str, ...] = ()
    retention: str | None = None
    weather_widths: Mapping[str, int | None] = field(default_factory=dict)
    default_width: int | None = None
    classes_assumed: bool = False
    source_shares: tuple[float, ...] | None = None
    white_levels: tuple[int, ...] = ()
    label_convention: str | None = None
    labelled_checksums: tuple[int, ...] = ()

    @property
    def inherited_width(self) -> int | None:
        """The `image_width` of a run that starts from this model."""
        return self.default_width if self.weather_widths else self.image_width

    def to_metadata(self) -> dict[str, str]:
        """Serialize the card for a safetensors header."""
        model = _drop_local_weights_paths(self.model.model_dump(mode="json"))
        return {_METADATA_KEY: json.dumps({"format": FORMAT, **vars(self), "model": model})}


def read_card(
    metadata: Mapping[str, str], names: list[str], expected_model: Choice | None, path: Path
) -> ModelCard | None:
    """Parse the `metadata` of a file with the tensor `names`; `None` if Squall did not write it."""
    if _METADATA_KEY not in metadata:
        return None
    try:
        values = json.loads(metadata[_METADATA_KEY])
        if (version := values.pop("format")) > FORMAT:
            raise InputError(f"{path}: written by a newer Squall (format {version})")
        if version == 1:
            values["retention"] = _infer_format_1_retention(names)
        values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
        settings = parse_network_settings(values.pop("model"), expected_model, path)
        return ModelCard(settings, **values)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: invalid safetensors metadata: {error!r}") from error


def parse_network_settings(
    stored: dict[str, Any], expected_model: Choice | None, path: Path
) -> Choice:
    """Validate a file's `stored` settings, with missing keys taken from `expected_model`."""
    expected = expected_model.model_dump(mode="json") if expected_model else {}
    # Importing runs code, so a file must not choose what is imported.
    for name in _get_network_names(stored) - _get_network_names(expected):
        if ":" in name:
            raise ClassNotAllowedError(
                f"{path}: needs the custom class '{name}'; allow its import with "
                f"--set model={name}, or for a guide --set guide_model={name}"
            )
    try:
        return MODELS.parse_settings(_merge_settings(stored, expected))
    except ValidationError as error:
        raise InputError(f"{path}: {error.errors()[0]['msg']}") from error


def _infer_format_1_retention(names: list[str]) -> str | None:
    keys = {name.split("/")[1] for name in names if name.startswith(RETENTION_STATE_PREFIX)}
    return "squall" if "experts" in keys else "paper" if "source_prototypes" in keys else None


def _drop_local_weights_paths(model: dict[str, Any]) -> dict[str, Any]:
    """Drop local `weights` paths, which reveal the author's directories and are not portable."""
    return {
        key: _drop_local_weights_paths(value) if isinstance(value, dict) else value
        for key, value in model.items()
        if key != "weights" or not isinstance(value, str) or value.startswith(HUB_PREFIX)
    }


def _merge_settings(stored: Any, expected: Any) -> Any:
    """Fill in `stored` from `expected`, recursively, where both name the same network."""
    if not (isinstance(stored, dict) and isinstance(expected, dict)):
        return stored
    if not _get_network_names(stored) or expected.get("name") != stored.get("name"):
        return stored
    return expected | {key: _merge_settings(stored[key], expected.get(key)) for key in stored}


def _get_network_names(model: Any) -> set[str]:
    if isinstance(model, Mapping):
        return _get_network_names(model.get("name")) | _get_network_names(model.get("network"))
    return {model} if isinstance(model, str) else set()
