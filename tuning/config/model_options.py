"""The `MODEL` argument and the `--set` keys of the commands that use a trained model."""

from dataclasses import replace
from typing import Any

from ...trainers.core.hardware import DeviceName, Precision
from ...trainers.core.settings import Settings
from ...trainers.data.classes import get_class_set
from ...trainers.data.sources.domains import ImageWidth
from ...trainers.model import Model
from ...trainers.training.config import ModelChoice
from ...trainers.training.resolution import validate_settings


class ModelOptions(Settings):
    device: DeviceName = "auto"
    precision: Precision = "auto"
    image_width: ImageWidth | None = None
    classes: str | tuple[str, ...] | None = None
    """The class names of a checkpoint that stores none."""
    model: ModelChoice | None = None


def open_model(uri: str, settings: dict[str, Any]) -> Model:
    options = validate_settings(ModelOptions, settings)
    model = Model.load(uri, options.device, options.precision, options.model)
    if "image_width" in settings:
        model = replace(model, image_width=options.image_width, weather_widths={}, domain_widths={})
    if options.classes:
        model.validate_classes(get_class_set(options.classes))
        model = model.remap_classes(options.classes)
    return model
