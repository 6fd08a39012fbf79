"""Import of a torchvision segmentation checkpoint."""

from pathlib import Path
from typing import get_args

from ...core.errors import InputError
from ..architectures import torchvision
from .files import Tensors, format_keys, load_weights_strictly
from .key_mapping import drop_by_prefix
from .mmseg import ImportedNetwork


def import_torchvision_network(tensors: Tensors, path: Path) -> ImportedNetwork:
    """Detect the architecture from the keys. The auxiliary head is dropped."""
    tensors = drop_by_prefix(tensors, "aux_classifier.")
    backbone = "mobilenet_v3_large"
    if "backbone.conv1.weight" in tensors:
        backbone = "resnet101" if "backbone.layer3.22.conv1.weight" in tensors else "resnet50"
    head, class_rows = "fcn", tensors.get("classifier.4.weight")
    if "classifier.0.project.0.weight" in tensors:
        head = "deeplabv3"
    elif class_rows is None:
        head, class_rows = "lraspp", tensors.get("classifier.low_classifier.weight")
    architecture = f"{head}_{backbone}"
    if class_rows is None or architecture not in get_args(torchvision.Architecture):
        raise InputError(f"{path}: not a known network. Keys: {format_keys(list(tensors))}")
    class_count = len(class_rows)
    model = torchvision.create_torchvision_model(architecture, class_count, False)
    load_weights_strictly(model, tensors, path)
    values = {"name": "torchvision", "architecture": architecture, "pretrained": False}
    settings = torchvision.TorchvisionSettings.model_validate(values)
    network = torchvision.Torchvision(settings, class_count, False, model)
    return ImportedNetwork(values, class_count, network.state_dict())
