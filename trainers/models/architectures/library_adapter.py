"""The base of the adapters that split a library's model into encoder, decoder and classifier."""

from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.errors import InputError
from ...core.registry import Choice
from ..copies import copy_with_overrides
from ..segmenter import Encoding, Output, Segmenter, resize_maps

# Two positions per axis at stride 32, so that BatchNorm can train on a single image.
_MIN_INPUT_SIZE = 64
_PROBE_SIZE = 128


class LibrarySettings(Choice):
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """`mean` and `std` are for RGB in [0, 1], and override the model's files and its library."""


class LibrarySegmenter(Segmenter):
    """A network whose decoder takes the output of `extract`. Subclasses call `set_components`."""

    settings: LibrarySettings
    size_divisor = 1
    """The divisor of the input height and width. If `window` is set, both must equal `window`."""

    @property
    def is_pretrained(self) -> bool:
        return getattr(self.settings, "pretrained", False)

    def set_components(self, encoder: nn.Module, decoder: nn.Module, classifier: nn.Conv2d) -> None:
        self.encoder, self.decoder, self.classifier = encoder, decoder, classifier
        self.feature_width = classifier.in_channels
        for module in decoder.modules():
            if type(module) is nn.BatchNorm2d:
                module.__class__ = _PoolingAwareNorm
        self.set_normalization(
            self.settings.mean or self.mean.flatten().tolist(),
            self.settings.std or self.std.flatten().tolist(),
        )

    def select_feature_maps(self, encoder_outputs: list[Tensor]) -> list[Tensor]:
        """Return the feature maps among `encoder_outputs`, finest first."""
        return encoder_outputs

    @cached_property
    @torch.no_grad()
    def map_widths(self) -> Sequence[int]:  # type: ignore[override]
        probe = self.mean.new_zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE)
        feature_maps = copy_with_overrides(self, {}).compute_feature_maps(probe)
        return [level.shape[1] for level in feature_maps]

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        return self.encode(images).feature_maps

    def encode(self, images: Tensor) -> Encoding:
        pixels, fractions = self._resize_and_pad((images - self.mean) / self.std)
        with self.autocast():
            outputs = self.extract(pixels.contiguous(memory_format=torch.channels_last))
        levels = [_remove_padding(level, fractions) for level in self.select_feature_maps(outputs)]
        return Encoding(levels, (outputs, fractions))

    def decode(self, encoding: Encoding) -> Output:
        encoder_outputs, fractions = encoding.decoder_state
        logits, features, _ = super().decode(Encoding(encoder_outputs))
        return Output(_remove_padding(logits, fractions), _remove_padding(features, fractions))

    def _resize_and_pad(self, pixels: Tensor) -> tuple[Tensor, tuple[float, float]]:
        """Return the input, and the fractions of its height and width that are not padding.

        Stretching to `window` would give crops and whole images different scales.
        """
        divisor = self.size_divisor
        min_multiple = -(-_MIN_INPUT_SIZE // divisor)
        size = [max(min_multiple, round(length / divisor)) * divisor for length in pixels.shape[2:]]
        if not (window := self.window):
            return resize_maps(pixels, size), (1.0, 1.0)
        height, width = (min(length, window) for length in size)
        resized = resize_maps(pixels, (height, width))
        padded = F.pad(resized, (0, window - width, 0, window - height))
        return padded, (height / window, width / window)


class _PoolingAwareNorm(nn.BatchNorm2d):
    """BatchNorm that uses running statistics on 1×1 inputs, where a small batch has no variance."""

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[2] * features.shape[3] > 1:
            return super().forward(features)
        # A forward pass on a larger input would update the buffers before this backward pass.
        mean, variance = self.running_mean.clone(), self.running_var.clone()  # type: ignore[union-attr]
        return F.batch_norm(features, mean, variance, self.weight, self.bias, eps=self.eps)


def _remove_padding(features: Tensor, fractions: tuple[float, float]) -> Tensor:
    if fractions == (1.0, 1.0):
        return features
    height, width = (max(1, round(features.shape[2 + axis] * fractions[axis])) for axis in (0, 1))
    return features[..., :height, :width]


def import_library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.replace("_", "-")
        raise InputError(f"this model needs the `{extra}` extra: pip install {package}") from error
