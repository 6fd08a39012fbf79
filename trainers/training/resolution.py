"""The last step of config resolution: derive values from the `start` model, then validate.

Runs and the Gymnasium environment share this step, so both derive the same values.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..core.errors import InputError
from ..core.paths import HUB_PREFIX, resolve_paths
from ..core.settings import Settings
from ..data.classes import get_class_set
from ..model import Model
from ..models import MODELS
from ..models.card import ModelCard
from ..models.class_rows import match_class_rows
from .config import TrainerConfig
from .networks import compute_weights_digest

RawConfig = dict[str, Any]
"""A config before validation. Scalars that were read from YAML are still strings."""

_card_cache: dict[tuple[str, str], ModelCard] = {}


def resolve_settings[C: TrainerConfig](
    schema: type[C], raw_config: RawConfig, prefer_model_width: bool = False
) -> C:
    """Add the values that `start` implies to `raw_config`, and validate the result as `schema`.

    With `prefer_model_width`, the image width of `start` overrides that of `raw_config`.
    """
    raw_config = _apply_guide_classes(_apply_initial_model(raw_config, prefer_model_width))
    return validate_settings(schema, raw_config)


def drop_derived_values(raw_config: Mapping[str, Any]) -> RawConfig:
    """Remove the values that `start` or `guide` implied from a dump, to derive them again."""
    result = dict(raw_config)
    if not result.get("source"):
        result.pop("source_free", None)
    skips_source = result.get("start") and result.get("new_classes") in ((), [])
    skips_source = skips_source or not result.get("source")
    if skips_source and _parse_scalar(int, result.get("source_steps")) == 0:
        del result["source_steps"]
    return result


def is_source_free(raw_config: RawConfig) -> bool:
    """Return the value that `source_free` will have after validation."""
    has_model = raw_config.get("start") or raw_config.get("guide")
    has_only_model = has_model and not raw_config.get("source")
    return bool(has_only_model or _parse_scalar(bool, raw_config.get("source_free")))


def _parse_scalar[T](scalar_type: type[T], value: Any) -> T | None:
    """Convert `value` as validation will. Return `None` if validation will reject `value`."""
    try:
        return TypeAdapter(scalar_type).validate_python(value)
    except ValidationError:
        return None


def validate_settings[S: Settings](schema: type[S], values: Any, *key_path: str) -> S:
    """Validate `values`. Raise an `InputError` with one line for each invalid key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(dict.fromkeys(_format_errors(error, key_path)))) from error


def _format_errors(error: ValidationError, key_path: tuple[str, ...]) -> Iterator[str]:
    details = error.errors()
    for detail in details:
        # pydantic also reports a list as too short when all of the list's items are invalid.
        if detail["type"] == "too_short" and len(details) > 1:
            continue
        if detail["type"] == "value_error":
            message = str(detail["ctx"]["error"])
        elif detail["type"] == "missing":
            message = "is required"
        else:
            message = f"{detail['msg'].replace('tuple', 'list')}, not {detail['input']!r:.80}"
        key = ".".join(map(str, (*key_path, *detail["loc"])))
        yield f"{key}: {message}" if key else message


def _apply_initial_model(raw_config: RawConfig, prefer_model_width: bool) -> RawConfig:
    """Take `model` from `start`, and also the classes, image widths and retention if unset."""
    if not isinstance(start := resolve_paths(raw_config.get("start")), str):
        return raw_config | {"new_classes": ()}
    try:
        card = _read_model_card(start, raw_config.get("model"))
        raw_config = {"classes": card.classes} | raw_config
        classes = raw_config["classes"]
        class_set = get_class_set(classes if isinstance(classes, str) else tuple(map(str, classes)))
    except ValueError, TypeError:
        # Validation or training reports the cause, and a finished run no longer needs `start`.
        return raw_config
    model_classes = get_class_set(card.classes).names
    rows = match_class_rows(model_classes, class_set.names, card.classes_assumed)
    new_classes = [name for name, row in zip(class_set.names, rows, strict=True) if row is None]
    # Importing executes code, so a model file must not select a plug-in class.
    if card.retention not in (None, "none") and ":" not in str(card.retention):
        raw_config = {"retention": card.retention} | raw_config
    if card.model.name == "frozen":
        raw_config = {"cache_features": True} | raw_config
    if "image_width" not in raw_config or (prefer_model_width and card.inherited_width):
        raw_config = raw_config | {"image_width": card.inherited_width}
    raw_config = raw_config | {"model": card.model, "new_classes": new_classes}
    return _apply_target_widths(raw_config, card)


def _apply_guide_classes(raw_config: RawConfig) -> RawConfig:
    """Take `classes` from a trained `guide`, if neither the config nor `start` gives them."""
    guide = resolve_paths(raw_config.get("guide"))
    if "classes" in raw_config or not isinstance(guide, str):
        return raw_config
    return raw_config | {"classes": _read_model_card(guide, raw_config.get("guide_model")).classes}


def _apply_target_widths(raw_config: RawConfig, card: ModelCard) -> RawConfig:
    """Restore the per-target image widths of `card`, unless the run changes `image_width`."""
    default_width = _parse_scalar(int, raw_config["image_width"])
    targets = raw_config.get("targets")
    if default_width != card.inherited_width or not isinstance(targets, list):
        return raw_config

    def apply_width(target: Any) -> Any:
        width = isinstance(target, dict) and card.weather_widths.get(str(target.get("name")))
        return {"image_width": width} | target if width and width != default_width else target

    return raw_config | {"targets": [apply_width(target) for target in targets]}


def _read_model_card(start: str, model: Any) -> ModelCard:
    """Read the card of `start` once for all runs of a sweep: an imported file loads in full."""
    expected_model = MODELS.parse_settings(model) if model else None
    content = start if start.startswith(HUB_PREFIX) else compute_weights_digest(start)
    if (cache_key := (content, repr(expected_model))) not in _card_cache:
        _card_cache[cache_key] = Model.load_card(start, expected_model)
    return _card_cache[cache_key]
