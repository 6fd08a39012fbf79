"""The adapter for torchvision's FCN, DeepLabV3 and LR-ASPP."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchvision.models import get_model

from ...core.errors import InputError
from ..segmenter import resize_maps
from .deeplab import LastMap
from .library_adapter import LibrarySegmenter, LibrarySettings

Architecture = Literal[
    "fcn_resnet50",
    "fcn_resnet101",
    "deeplabv3_resnet50",
    "deeplabv3_resnet101",
    "deeplabv3_mobilenet_v3_large",
    "lraspp_mobilenet_v3_large",
]


class TorchvisionSettings(LibrarySettings):
    architecture: Architecture = "lraspp_mobilenet_v3_large"
    pretrained: bool = True
    """Whether a new network's backbone starts from ImageNet weights."""


class Torchvision(LibrarySegmenter):
    settings: TorchvisionSettings

    def __init__(
        self, settings: TorchvisionSettings, class_count: int, pretrained: bool, model: Any = None
    ) -> None:
        super().__init__(settings, class_count, pretrained)
        pretrained = pretrained and settings.pretrained
        model = model or create_torchvision_model(settings.architecture, class_count, pretrained)
        head = model.classifier
        if isinstance(head, nn.Sequential):
            *layers, classifier = head
            assert isinstance(classifier, nn.Conv2d)
            self.set_components(model.backbone, LastMap(*layers), classifier)
        else:
            classifier = _concatenate_classifiers(head.low_classifier, head.high_classifier)
            self.set_components(model.backbone, _LiteAspp(head.cbr, head.scale), classifier)

    def extract(self, normalized: Tensor) -> list[Tensor]:
        return list(self.encoder(normalized).values())


class _LiteAspp(nn.Module):
    """LR-ASPP's decoder. Its sum of two classifiers equals one classifier on the concatenation."""

    def __init__(self, project: nn.Module, gate: nn.Module) -> None:
        super().__init__()
        self.project, self.gate = project, gate

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        low, high = feature_maps
        return torch.cat([low, resize_maps(self.project(high) * self.gate(high), low.shape[2:])], 1)


def _concatenate_classifiers(first: Any, second: Any) -> nn.Conv2d:
    classifier = nn.Conv2d(first.in_channels + second.in_channels, first.out_channels, 1)
    weight = torch.cat([first.weight, second.weight], 1)
    classifier.load_state_dict({"weight": weight, "bias": first.bias + second.bias})
    return classifier


def create_torchvision_model(architecture: str, class_count: int, pretrained: bool) -> Any:
    backbone_weights = "IMAGENET1K_V1" if pretrained else None
    try:
        return get_model(architecture, num_classes=class_count, weights_backbone=backbone_weights)
    except OSError as error:
        raise InputError(f"{architecture}: cannot download the backbone: {error}") from error
