"""The default schedule of a student that learns only from a guide."""

from typing import Any

from ...trainers.training.config import TrainerConfig
from ...trainers.training.resolution import RawConfig
from .bases import is_preset_value


def apply_distillation_schedule(raw_config: RawConfig) -> RawConfig:
    """Default `steps`, `batch_size` and `optimizer` to those of source training.

    A preset's adaptation schedule fine-tunes a trained network, and is too short for a new head.
    """
    if not raw_config.get("guide") or raw_config.get("source") or raw_config.get("start"):
        return raw_config
    values = dict(raw_config)
    for key in ("steps", "batch_size"):
        if key not in values or is_preset_value(values[key]):
            source_value = values.get(f"source_{key}", 0)
            default = TrainerConfig.model_fields[f"source_{key}"].default
            values[key] = default if str(source_value) == "0" else source_value
    optimizers: list[Any] = [values.get(key, {}) for key in ("optimizer", "source_optimizer")]
    if all(isinstance(optimizer, dict) for optimizer in optimizers):
        explicit = {
            key: value for key, value in optimizers[0].items() if not is_preset_value(value)
        }
        values["optimizer"] = optimizers[1] | explicit
    return values
