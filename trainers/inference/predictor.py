"""Whole-image inference, from pixels to logits and labels."""

import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.errors import make_unknown_name_error
from ..data.batches import to_image_tensor
from ..models import Segmenter, resize_maps
from ..models.copies import copy_for_inference, copy_with_overrides
from ..models.windows import compute_window_boxes, stitch_windows
from .width_selection import WidthSelector

_STRIP_ELEMENT_COUNT = 2**18
_NETWORK_CACHE_SIZE = 2
_NETWORK_CACHE_LOCK = threading.Lock()
GENERAL_EXPERT = 0
"""The index of the expert for unseen domains, from which further training starts."""

RoutingWeights = tuple[float, ...]
"""The weight of each expert for one image. The weights sum to 1."""


class Predictor:
    """A network together with the state that its retention requires at inference time.

    This class has one expert. A subclass with several sets `expert_names` and `expert_domains`,
    and overrides `compute_routing_weights` and `blend_tensors`.
    """

    expert_names: tuple[str, ...] = ("general",)
    """Unique names, by expert index."""
    width_selector: WidthSelector | None = None
    """Set if the model's domains were trained at different image widths."""

    def __init__(self, network: Segmenter) -> None:
        self.network = network.eval()
        self.expert_domains: dict[str, str | None] = {}
        """The target of each expert but the general one, by name. `None` is the source."""
        self._network_cache: dict[RoutingWeights, Segmenter] = {}

    @property
    def device(self) -> torch.device:
        return self.network.mean.device

    def compute_routing_weights(self, image: Tensor) -> Tensor:
        """Return the weights (E,) for `image` (1, 3, H, W), without data-dependent control flow.

        A network is built for each distinct result, so the weights should be coarsely quantised.
        """
        return image.new_ones(1)

    def blend_tensors(self, weights: Mapping[int, float | Tensor]) -> dict[str, Tensor]:
        """Return the parameters and buffers that override `network`'s for the expert `weights`."""
        return {}

    def build_blended_network(self, weights: RoutingWeights) -> Segmenter:
        nonzero_weights = {index: weight for index, weight in enumerate(weights) if weight}
        tensors = self.blend_tensors(nonzero_weights)
        return copy_with_overrides(self.network, tensors) if tensors else self.network

    def build_expert_network(self, index: int) -> Segmenter:
        return self.build_blended_network(self.make_one_hot_weights(index))

    def make_one_hot_weights(self, index: int) -> RoutingWeights:
        return tuple(float(other == index) for other in range(len(self.expert_names)))

    def get_expert_weights(self, name: str) -> RoutingWeights:
        """Return the routing weights that force the expert `name`."""
        if name not in self.expert_names:
            raise make_unknown_name_error("expert", name, self.expert_names)
        return self.make_one_hot_weights(self.expert_names.index(name))

    def get_top_expert(self, weights: RoutingWeights) -> str:
        return self.expert_names[weights.index(max(weights))]

    def get_inference_network(self, weights: RoutingWeights) -> Segmenter:
        """Return the blended network prepared for inference, through a small LRU cache."""
        with _NETWORK_CACHE_LOCK:
            if (network := self._network_cache.pop(weights, None)) is None:
                if len(self._network_cache) == _NETWORK_CACHE_SIZE:
                    del self._network_cache[next(iter(self._network_cache))]
                network = copy_for_inference(self.build_blended_network(weights))
            self._network_cache[weights] = network
        return network

    def select_network(self, image: Tensor) -> Segmenter:
        return self.get_inference_network(tuple(self.compute_routing_weights(image).tolist()))

    @torch.no_grad()
    def compute_logits(self, image: np.ndarray, forced: RoutingWeights | None = None) -> Tensor:
        """Return logits (1, C, h, w) for `image` (H, W, 3). `forced` weights replace routing."""
        pixels = to_image_tensor(image[None], self.device)
        network = self.get_inference_network(forced) if forced else self.select_network(pixels)
        return compute_image_logits(network, pixels)

    @torch.no_grad()
    def route_image(self, image: np.ndarray) -> RoutingWeights:
        pixels = to_image_tensor(image[None], self.device)
        return tuple(self.compute_routing_weights(pixels).tolist())

    def predict_labels(self, image: np.ndarray, size: Sequence[int]) -> Tensor:
        """Return class ids of `size` (height, width) for `image` (H, W, 3)."""
        return compute_argmax_labels(self.compute_logits(image), size)


def compute_image_logits(network: Segmenter, image: Tensor) -> Tensor:
    size = [max(1, round(length * network.prediction_scale)) for length in image.shape[2:]]
    image = resize_maps(image, size)
    if network.window is None or max(size) <= network.window:
        return network(image).logits + network.logit_offsets
    boxes = compute_window_boxes(size, network.window)
    windows = ((box, network(image[..., *box]).logits) for box in boxes)
    return stitch_windows(windows, size) + network.logit_offsets


def compute_argmax_labels(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Upsample `logits` (1, C, h, w) to `size`, and return each pixel's class (H, W)."""
    if logits.is_cuda:
        return resize_maps(logits, size)[0].argmax(0)
    # Upsampling is separable, so strips of rows keep the full-size logits in the CPU cache.
    # Max-pooling is vectorised over pixels, unlike `argmax`.
    class_count, (height, width) = logits.shape[1], size
    rows = resize_maps(logits, (logits.shape[2], width))[0].transpose(0, 1).flatten(1)
    strip_height = max(1, _STRIP_ELEMENT_COUNT // rows.shape[1])
    strips = []
    for weights in _build_interpolation_matrix(logits.shape[2], height).T.split(strip_height):
        used = weights.any(0)
        strip = (weights[:, used] @ rows[used]).view(-1, class_count, 1, width).permute(0, 3, 1, 2)
        strips.append(F.max_pool2d(strip, (class_count, 1), return_indices=True)[1][:, :, 0, 0])
    return torch.cat(strips)


@lru_cache(maxsize=8)
def _build_interpolation_matrix(input_length: int, output_length: int) -> Tensor:
    """Return the linear interpolation weights (input_length, output_length)."""
    return F.interpolate(torch.eye(input_length)[None], output_length, mode="linear")[0]
