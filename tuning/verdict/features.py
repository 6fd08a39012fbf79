"""Frozen image features that are independent of the two compared models."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from torch import Tensor
from torch.nn import functional as F

from ...trainers.core.settings import compute_digest
from ...trainers.data.batches import to_image_tensor
from ...trainers.data.frames import Frames
from ...trainers.models import Segmenter
from ...trainers.models.segmenter import IMAGENET_MEAN, IMAGENET_STD

FeatureType = Literal["DINOv2", "filter-bank"]

_DINOV2_NAME = "vit_small_patch14_dinov2.lvd142m"
_DINOV2_FILE = f"timm/{_DINOV2_NAME}", "model.safetensors"
_DINOV2_BLOCKS, _DINOV2_PATCH_SIZE, _DINOV2_TOKENS = [8, 11], 14, 336
_HUB_TIMEOUT_SECONDS = 5
_FILTER_STRIDE, _FILTER_TOKENS = 4, 880
_FILTER_WINDOWS = (1, 1), (3, 3), (7, 1), (1, 7), (7, 7), (15, 15)


class FeatureExtractor:
    """DINOv2-S tokens; a filter bank if `network` is trained from scratch or DINOv2 is missing."""

    def __init__(self, network: Segmenter) -> None:
        self.device = network.mean.device
        # A wrapper such as HRDA has the settings of its inner network in `network`.
        settings = getattr(network.settings, "network", network.settings)
        self._may_download = settings.name != "tiny" and getattr(settings, "pretrained", True)

    @property
    def best_type(self) -> FeatureType:
        return "DINOv2" if self._dinov2 else "filter-bank"

    @torch.no_grad()
    def extract_features(
        self, feature_type: FeatureType, frames: Frames, indices: Sequence[int]
    ) -> list[Tensor]:
        """Return (h, w, D) features for each of `indices`, standardised over those frames.

        The standardisation removes the part of the domain shift that all frames have in common.
        """
        feature_maps = [self._extract_frame(feature_type, frames, index) for index in indices]
        std, mean = torch.std_mean(torch.cat([x.flatten(0, 1) for x in feature_maps]), 0)
        return [(feature_map - mean) / (std + 1e-6) for feature_map in feature_maps]

    def _extract_frame(self, feature_type: FeatureType, frames: Frames, index: int) -> Tensor:
        def load_image() -> Tensor:
            return to_image_tensor(frames[index].image[None], self.device)

        if feature_type == "filter-bank":
            return _apply_filter_bank(load_image())[0].permute(1, 2, 0)
        key = compute_digest(_DINOV2_NAME, _DINOV2_TOKENS, frames.get_fingerprint(), index)
        arrays = frames.cache.fetch_arrays(
            key, lambda: {"tokens": self._apply_dinov2(load_image()).half().cpu().numpy()}
        )
        return torch.tensor(arrays["tokens"][0], device=self.device).float().permute(1, 2, 0)

    def _apply_dinov2(self, image: Tensor) -> Tensor:
        image = _resize_to_tokens(image, _DINOV2_TOKENS, _DINOV2_PATCH_SIZE)
        mean, std = image.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        blocks = self._dinov2.forward_intermediates(
            (image - mean) / std, indices=_DINOV2_BLOCKS, norm=True, intermediates_only=True
        )
        return torch.cat(blocks, 1)

    @cached_property
    def _dinov2(self) -> Any:
        if not self._may_download:
            return None
        import timm

        try:
            if not isinstance(path := try_to_load_from_cache(*_DINOV2_FILE), str):
                # Without a network, this request fails at once; the download retries for minutes.
                get_hf_file_metadata(hf_hub_url(*_DINOV2_FILE), timeout=_HUB_TIMEOUT_SECONDS)
            overlay = {"file": path} if isinstance(path, str) else None
            with torch.random.fork_rng([]):
                encoder = timm.create_model(
                    _DINOV2_NAME, True, pretrained_cfg_overlay=overlay, dynamic_img_size=True
                )
        # The hub client has no common base class for its errors, and none may fail a finished run.
        except Exception as error:
            print(f"The verdict uses a filter bank: cannot load DINOv2 ({type(error).__name__})")
            return None
        return encoder.to(self.device).eval()


def _apply_filter_bank(image: Tensor) -> Tensor:
    """Return local means of opponent colours and gradients at several scales, and the position."""
    image = _resize_to_tokens(image, _FILTER_TOKENS, _FILTER_STRIDE)
    image = (image - image.mean((2, 3), keepdim=True)) / (image.std((2, 3)).mean() + 0.01)
    image = F.avg_pool2d(image, 2)
    grey = image.mean(1, keepdim=True)
    gradients = F.pad(grey.diff(dim=3), (0, 1)).abs(), F.pad(grey.diff(dim=2), (0, 0, 0, 1)).abs()
    channels = F.avg_pool2d(torch.cat([grey, image.diff(dim=1), *gradients], 1), 2)
    means = [
        F.avg_pool2d(channels, window, 1, [size // 2 for size in window], count_include_pad=False)
        for window in _FILTER_WINDOWS
    ]
    rows, columns = (torch.linspace(-1, 1, n, device=image.device) for n in channels.shape[2:])
    position = torch.stack(torch.meshgrid(rows, columns.abs(), indexing="ij"))
    return torch.cat([*means, position[None]], 1)


def _resize_to_tokens(image: Tensor, token_count: int, stride: int) -> Tensor:
    """Resize `image` to about `token_count` patches of `stride` pixels, keeping its proportions."""
    scale = (token_count / image.shape[2:].numel()) ** 0.5
    size = [max(1, round(length * scale)) * stride for length in image.shape[2:]]
    return F.interpolate(image, size, mode="bilinear", antialias=True)
