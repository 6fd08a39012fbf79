"""Import of a segmentation-models-pytorch checkpoint."""

from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.registry import Choice
from ..architectures.smp import Smp, SmpSettings, create_smp_model
from . import sidecars
from .files import Tensors, load_weights_strictly
from .key_mapping import drop_by_prefix
from .mmseg import ImportedNetwork

_NON_OPTION_KEYS = "encoder_name", "encoder_weights", "classes", "activation", "aux_params"


def import_smp_network(
    tensors: Tensors, path: Path, expected_model: Choice | None
) -> ImportedNetwork:
    """Import a `save_pretrained` directory, or a state dict that `expected_model` describes."""
    config = sidecars.read_sidecar(path, sidecars.CONFIG_FILE)
    values: dict[str, Any] = {"name": "smp", "pretrained": False}
    if "_model_class" in config:
        option_keys = [key for key in config if key not in _NON_OPTION_KEYS and key[0] != "_"]
        values["architecture"] = config["_model_class"].lower()
        values["encoder"] = config.get("encoder_name", "resnet34")
        values["options"] = {key: config[key] for key in option_keys}
    elif isinstance(expected_model, SmpSettings):
        values = expected_model.model_dump(mode="json") | values
    else:
        raise InputError(
            f"{path}: a segmentation-models-pytorch state dict does not name its architecture. Add"
            " `model: {name: smp, architecture: unet, encoder: resnet34}` with your values"
            " (to a command: --set 'model={...}'), or save the model with `save_pretrained`"
        )
    settings = SmpSettings.model_validate(values)
    tensors = drop_by_prefix(tensors, "classification_head.")
    class_count = len(tensors[max(key for key in tensors if key.startswith("segmentation_head."))])
    load_weights_strictly(model := create_smp_model(settings, class_count, False), tensors, path)
    weights = Smp(settings, class_count, False, model).state_dict()
    normalization = sidecars.read_albumentations_normalization(path)
    return ImportedNetwork(values, class_count, weights | normalization)
