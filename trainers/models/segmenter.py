"""The base class of all networks, and its input and output types."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..core.hardware import Hardware
from ..core.paths import Location
from ..core.registry import Choice

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Box = tuple[slice, slice]
"""The row and column slices of an image region."""
FULL_IMAGE_BOX: Box = slice(None), slice(None)


class WeightedLogits(NamedTuple):
    """Logits for a `box` of the image, and their `weight` in the loss."""

    logits: Tensor
    weight: float
    box: Box | tuple[Tensor, Tensor] = FULL_IMAGE_BOX
    """Slices, or index tensors (h, 1) and (w,), which a compiled graph can return for a crop."""

    @property
    def is_full_image(self) -> bool:
        return isinstance(self.box[0], slice) and self.box == FULL_IMAGE_BOX


class Output(NamedTuple):
    logits: Tensor
    """The float32 logits (B, C, h, w) of the whole image, at a lower resolution."""
    features: Tensor
    """The classifier's input (B, D, h', w')."""
    weighted_logits: tuple[WeightedLogits, ...] = ()
    """The inputs of the loss, for a network with auxiliary outputs. By default, only `logits`."""

    @property
    def loss_inputs(self) -> tuple[WeightedLogits, ...]:
        return self.weighted_logits or (WeightedLogits(self.logits, 1.0),)

    def detach(self) -> Output:
        return Output(self.logits.detach(), self.features.detach())


class Encoding(NamedTuple):
    feature_maps: list[Tensor]
    """The encoder's outputs, finest first."""
    decoder_state: Any = None
    """Additional values that a subclass passes from `encode` to `decode`."""


class PretrainedSettings(Choice):
    pretrained: bool = True
    weights: Location | None = None
    """A file or `hf-hub:owner/name` that replaces the encoder's default pretrained weights."""

    def get_default_weights(self) -> str | None:
        """Return the hub location that the encoder loads if `weights` is not set."""
        return None


class Segmenter(nn.Module):
    """A network. Subclasses set `encoder`, `decoder`, `classifier`, `map_widths`, `feature_width`.

    If `pretrained` is false, stored weights will be loaded, so the constructor must not download.
    """

    settings: Choice
    encoder: nn.Module
    decoder: nn.Module
    classifier: nn.Module
    map_widths: Sequence[int]
    """The channel count of each feature map that the decoder reads."""
    feature_width: int
    window: int | None = None
    """The maximum input height and width at inference. Larger images use sliding windows."""
    prediction_scale = 1.0
    """The upscaling factor for whole images at inference. Training crops are not scaled."""
    is_inference_only = False
    """Whether the network scales its input itself, and can be neither trained nor traced."""
    mean: Tensor
    std: Tensor
    logit_offsets: Tensor
    """The offsets (C, 1, 1) that are added to the logits at inference, but not in training."""

    def __init__(self, settings: Choice, class_count: int, pretrained: bool) -> None:
        super().__init__()
        self.settings = settings
        self.classes = class_count
        self.compute_dtype = torch.float32
        self.uses_checkpointing = False
        self.set_normalization(IMAGENET_MEAN, IMAGENET_STD)
        self.register_buffer("logit_offsets", torch.zeros(class_count, 1, 1), persistent=False)

    @property
    def is_pretrained(self) -> bool:
        return isinstance(self.settings, PretrainedSettings) and self.settings.pretrained

    def set_normalization(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def to_hardware(self, hardware: Hardware) -> Self:
        for module in self.modules():
            if isinstance(module, Segmenter):
                module.compute_dtype = hardware.dtype
            elif hasattr(module, "fused_attn") and hardware.device.type == "cpu":
                # In bfloat16 on a CPU, two matrix products take half the time of the fused kernel.
                module.fused_attn = hardware.dtype != torch.bfloat16  # type: ignore[assignment]
        return self.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def recompute_activations(self) -> None:
        """Enable activation checkpointing in the encoder blocks and the decoder."""
        for module in self.modules():
            if isinstance(module, Segmenter):
                module.uses_checkpointing = True
            elif hasattr(module, "grad_checkpointing"):
                module.grad_checkpointing = True  # type: ignore[assignment]

    def autocast(self) -> torch.autocast:
        is_mixed_precision = self.compute_dtype != torch.float32
        dtype = self.compute_dtype if is_mixed_precision else None
        return torch.autocast(self.mean.device.type, dtype, is_mixed_precision)

    def forward(self, images: Tensor) -> Output:
        """Segment `images` (B, 3, H, W), which are RGB in [0, 1] and of any size."""
        return self.decode(self.encode(images))

    def encode(self, images: Tensor) -> Encoding:
        return Encoding(self.compute_feature_maps(images))

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        normalized = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with self.autocast():
            return self.extract(normalized)

    def extract(self, normalized: Tensor) -> list[Tensor]:
        return self.encoder(normalized)

    def decode(self, encoding: Encoding) -> Output:
        with self.autocast():
            if self.uses_checkpointing and torch.is_grad_enabled():
                features = checkpoint(self.decoder, encoding.feature_maps, use_reentrant=False)
            else:
                features = self.decoder(encoding.feature_maps)
            return Output(self.classifier(features).float(), features)


def resize_maps(inputs: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `inputs` (B, C, H, W) to `size` bilinearly, with `align_corners=False`."""
    if tuple(inputs.shape[2:]) == tuple(size):
        return inputs
    return F.interpolate(inputs, tuple(size), mode="bilinear", align_corners=False)


def upsample_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `logits` in channels-first layout, in which a softmax over few classes is faster."""
    return resize_maps(logits.contiguous(), size)


def compute_class_probabilities(output: Output, reference: Tensor) -> Tensor:
    """Return the softmax (B, C, H, W) of the logits at the resolution of `reference`."""
    return upsample_logits(output.logits, reference.shape[-2:]).softmax(1)


def resize_to_stride_multiple(images: Tensor, stride: int) -> Tensor:
    """Resize to multiples of `stride`, which keeps the pyramid levels aligned.

    The minimum of two positions per axis lets BatchNorm train on a single image.
    """
    size = [max(2, round(length / stride)) * stride for length in images.shape[2:]]
    return resize_maps(images, size)
