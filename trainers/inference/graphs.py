"""The modules that are traced to ONNX."""

import logging
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..models import Segmenter, resize_maps
from .predictor import Predictor, compute_image_logits

_FIXED_POINT_ONE = 2**22


class LogitsGraph(nn.Module):
    """A graph from images (N, 3, H, W) in [0, 1] to logits at the network's output resolution."""

    def __init__(self, network: Segmenter) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return compute_image_logits(self.network, images)


class PixelGraph(LogitsGraph):
    """A `LogitsGraph` for uint8 images (N, H, W, 3)."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.permute(0, 3, 1, 2) / 255)


class ExpertGraph(PixelGraph):
    """One expert with constant weights, which returns labels and logits at the input size."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        logits = resize_maps(super().forward(images), images.shape[1:3])
        return logits.argmax(1).to(torch.uint8), logits


class RoutedGraph(nn.Module):
    """All experts and the router, from one uint8 image (H, W, 3) to labels and logits.

    With the input `expert` (an index, or -1 to route), the routing weights are a third output.
    With a width selector, the network runs at each width and the graph selects one result.
    """

    def __init__(self, predictor: Predictor, expert_widths: Sequence[int | None]) -> None:
        super().__init__()
        self.predictor, self.logits_graph = predictor, LogitsGraph(predictor.network)
        self.widths = predictor.width_selector.widths if predictor.width_selector else (None,)
        self.expert_width_indices = torch.tensor(
            [self.widths.index(width) if width in self.widths else 0 for width in expert_widths]
        )

    def forward(self, image: Tensor, expert: Tensor | None = None) -> tuple[Tensor, ...]:
        selector = self.predictor.width_selector
        inputs = [_scale_image(image, width) for width in self.widths]
        index = selector.compute_index(inputs) if selector else torch.zeros(1, dtype=torch.long)
        weights = _select_tensor(list(map(self.predictor.compute_routing_weights, inputs)), index)
        if expert is not None:
            is_forced = torch.arange(len(weights)) == expert
            weights = torch.where(is_forced.any(), is_forced.float(), weights)
            forced_index = (is_forced.long() * self.expert_width_indices).sum()
            index = torch.where(is_forced.any(), forced_index, index)
        tensors = self.predictor.blend_tensors(dict(enumerate(weights)))
        tensors = {f"network.{name}": tensor for name, tensor in tensors.items()}
        outputs = (torch.func.functional_call(self.logits_graph, tensors, x) for x in inputs)
        upsampled = [resize_maps(output, image.shape[:2])[0] for output in outputs]
        logits = _select_tensor(upsampled, index)
        labels = logits.argmax(0).to(torch.uint8)
        return (labels, logits) if expert is None else (labels, logits, weights)


def trace_graph(graph: nn.Module, example_inputs: tuple[Tensor, ...], **options: Any) -> Any:
    """Export `graph` as a `torch.onnx.ONNXProgram`."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    options["custom_translation_table"] = {
        torch.ops.aten._upsample_bicubic2d_aa.default: _translate_antialiased_resize
    }
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return torch.onnx.export(
            graph.eval(), example_inputs, dynamo=True, verbose=False, **options
        )


def _translate_antialiased_resize(
    inputs: Any, size: Sequence[int], align_corners: bool, *scales: float | None
) -> Any:
    """Emit one matrix product per axis, because OpenVINO ignores `antialias` in ONNX's Resize.

    A vision transformer's position embedding is resized in this way.
    """
    from onnxscript import ir, opset18

    operators: Any = opset18
    vertical, horizontal = (
        F.interpolate(
            torch.eye(old)[None, None], (old, new), None, "bicubic", align_corners, antialias=True
        )[0, 0].numpy()
        for old, new in zip(inputs.shape[2:], size, strict=True)
    )
    left, right = (operators.Constant(value=ir.tensor(m.copy())) for m in (vertical.T, horizontal))
    return operators.MatMul(left, operators.MatMul(inputs, right))


def _scale_image(image: Tensor, width: int | None) -> Tensor:
    """Scale uint8 `image` (H, W, 3) to `width` like Pillow, and return (1, 3, h, w) in [0, 1]."""
    pixels = image.permute(2, 0, 1)[None].long()
    if width and width != image.shape[1]:
        height = max(1, round(image.shape[0] * width / image.shape[1]))
        pixels = _resample_rows(_resample_rows(pixels, width).mT, height).mT
    return pixels / 255


def _resample_rows(pixels: Tensor, length: int) -> Tensor:
    """Resample the last axis to `length` with Pillow's fixed-point bilinear filter.

    ONNX's Resize rounds ties differently, which changes the logits by more than export tolerates.
    """
    scale = pixels.shape[-1] / length
    support = max(scale, 1.0)
    centres = (np.arange(length)[:, None] + 0.5) * scale
    taps = np.floor(centres - support + 0.5).astype(int) + np.arange(2 * math.ceil(support) + 1)
    indices = taps.clip(0, pixels.shape[-1] - 1)
    weights = (1 - np.abs(taps - centres + 0.5) / support).clip(0) * (taps == indices)
    weights = (weights / weights.sum(1, keepdims=True) * _FIXED_POINT_ONE + 0.5).astype(int)
    sums = (pixels[..., torch.tensor(indices)] * torch.tensor(weights)).sum(-1)
    return (sums + _FIXED_POINT_ONE // 2) // _FIXED_POINT_ONE


def _select_tensor(tensors: list[Tensor], index: Tensor) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).index_select(0, index)[0]
