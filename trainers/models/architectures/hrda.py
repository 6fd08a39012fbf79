"""HRDA (Hoyer et al., 2022): any network on a half-resolution context and on detail crops."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.registry import Choice
from ...core.settings import Fraction
from ..segmenter import Encoding, Output, Segmenter, WeightedLogits, resize_maps, upsample_logits
from ..windows import compute_window_boxes, scale_box, stitch_windows
from .deeplab import DILATIONS, Aspp, LastMap
from .heads import LinearFusion, make_dropout_classifier
from .nesting import NetworkChoice, get_model_registry

_ATTENTION_CHANNELS = 256
# Detail crops are aligned to the grid of the context logits.
_OFFSET_STEP = 8


class HrdaSettings(Choice):
    network: NetworkChoice = Field(default="daformer")  # type: ignore[assignment]
    detail: Annotated[int, Field(ge=32)] = 512
    """The size of a detail crop. `crop` should be twice this, as the inference window is."""
    detail_weight: Fraction = 0.1
    attention: Literal["fusion", "aspp"] = "fusion"
    """The scale-attention head. The public code uses `aspp` with DeepLabV2."""


class Hrda(Segmenter):
    settings: HrdaSettings

    def __init__(self, settings: HrdaSettings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        registry = get_model_registry()
        self.network: Segmenter = registry.build_network(settings.network, class_count, pretrained)
        self.mean, self.std = self.network.mean.clone(), self.network.std.clone()
        self.map_widths, self.feature_width = self.network.map_widths, self.network.feature_width
        self.window = 2 * settings.detail
        if settings.attention == "fusion":
            fusion = LinearFusion(self.map_widths, _ATTENTION_CHANNELS)
            head = fusion, make_dropout_classifier(_ATTENTION_CHANNELS, class_count)
            self.attention = nn.Sequential(*head)
        else:
            dilations = getattr(settings.network, "dilations", DILATIONS)
            aspp = Aspp(self.map_widths[-1], class_count, dilations)
            self.attention = nn.Sequential(LastMap(), aspp)

    @property
    def prediction_scale(self) -> float:  # type: ignore[override]
        return self.network.prediction_scale

    @property
    def encoder(self) -> nn.Module:  # type: ignore[override]
        return self.network.encoder

    @property
    def is_pretrained(self) -> bool:
        return self.network.is_pretrained

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        return self.network.compute_feature_maps(_halve_resolution(images))

    def encode(self, images: Tensor) -> Encoding:
        """Encode the context and one random detail crop, or in eval mode a sliding-window grid.

        The crops are concatenated along the batch axis. `corner` is the random crop's (top, left).
        """
        size, detail = images.shape[2:], self.settings.detail
        if self.training:
            corner = _sample_corner(size, detail)
            crops = _crop_with_wraparound(images, corner, [min(length, detail) for length in size])
        else:
            corner = None
            crops = torch.cat([images[..., *box] for box in compute_window_boxes(size, detail)])
        context = self.network.encode(_halve_resolution(images))
        return Encoding(context.feature_maps, (context, self.network.encode(crops), size, corner))

    def decode(self, encoding: Encoding) -> Output:
        """Compute up((1 − A)·context) + up(A)·detail, where A is zero outside the detail crops."""
        context_encoding, detail_encoding, size, corner = encoding.decoder_state
        context = self.network.decode(context_encoding)
        crop_logits = self.network.decode(detail_encoding).logits
        coarse, crop_size = context.logits.shape[2:], self.settings.detail
        fine = [2 * length for length in coarse]
        with self.autocast():
            attention = resize_maps(self.attention(encoding.feature_maps).float().sigmoid(), coarse)
        if corner is None:
            boxes = [scale_box(box, size, fine) for box in compute_window_boxes(size, crop_size)]
            window_logits = crop_logits.unflatten(0, (len(boxes), -1)).unbind()
            detail = stitch_windows(zip(boxes, window_logits, strict=True), fine)
        else:
            crop_mask = self._paste_detail(attention.new_ones(1, 1, 1, 1), corner, size, coarse)
            attention = attention * crop_mask
            detail = self._paste_detail(crop_logits, corner, size, fine)
        weighted_context = resize_maps((1 - attention) * context.logits, fine)
        fused = weighted_context + resize_maps(attention, fine) * detail
        if corner is None:
            return Output(fused, context.features)
        rows, columns = (
            torch.arange(min(size[axis], crop_size), device=fused.device) + corner[axis]
            for axis in (0, 1)
        )
        weight = self.settings.detail_weight
        detail_term = WeightedLogits(crop_logits, weight, (rows[:, None], columns))
        return Output(fused, context.features, (WeightedLogits(fused, 1 - weight), detail_term))

    def _paste_detail(
        self, logits: Tensor, corner: Tensor, image_size: Sequence[int], grid_size: Sequence[int]
    ) -> Tensor:
        """Resize `logits` to the detail crop's region of `grid_size`, with zeros elsewhere."""
        lengths, shifts = [], []
        for start, pixels, positions in zip(corner.unbind(), image_size, grid_size, strict=True):
            lengths.append(max(1, round(min(pixels, self.settings.detail) * positions / pixels)))
            offset = (start * positions / pixels).round().long()
            shifts.append(-offset.clamp_max(positions - lengths[-1]))
        padding = 0, grid_size[1] - lengths[1], 0, grid_size[0] - lengths[0]
        padded = F.pad(upsample_logits(logits, lengths), padding)
        return _crop_with_wraparound(padded, torch.stack(shifts), grid_size)


def _halve_resolution(images: Tensor) -> Tensor:
    return resize_maps(images, [max(1, length // 2) for length in images.shape[2:]])


def _sample_corner(size: Sequence[int], detail: int) -> Tensor:
    """Sample (top, left) as a tensor, so that one compiled graph handles every position."""
    steps = [torch.randint(max(1, (length - detail) // _OFFSET_STEP), ()) for length in size]
    return _OFFSET_STEP * torch.stack(steps)


def _crop_with_wraparound(tensor: Tensor, corner: Tensor, size: Sequence[int]) -> Tensor:
    """Crop `size` from `tensor` (B, C, H, W) at `corner`, with indices modulo H and W."""
    for axis in (0, 1):
        indices = torch.arange(size[axis], device=tensor.device) + corner[axis]
        tensor = tensor.index_select(2 + axis, indices % tensor.shape[2 + axis])
    return tensor
