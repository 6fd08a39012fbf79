"""Changes of optimizer, method and agent settings during a run, such as those that PBT selects."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt

from ...trainers.core.errors import InputError
from ...trainers.core.settings import Settings
from ...trainers.training.resolution import validate_settings

_SECTIONS = "optimizer", "method", "agent"


class SettingChange(Settings):
    step: NonNegativeInt
    """The number of completed adaptation steps, over all stages, after which `values` apply."""
    values: dict[str, float]
    """The new value of each dotted key."""


def apply_values[S: Settings](config: S, values: Mapping[str, float]) -> S:
    sections: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        settings: Any = sections.get(section) or getattr(config, section, None)
        # Other types select the structure of the state, which must stay loadable.
        if section not in _SECTIONS or not isinstance(getattr(settings, name, None), float):
            raise InputError(
                f"{key} cannot change during a run; only a real-valued setting of "
                "`optimizer`, `method` or `agent` can"
            )
        changed = settings.model_dump() | {name: value}
        sections[section] = validate_settings(type(settings), changed, section)
    return config.model_copy(update=sections) if sections else config
