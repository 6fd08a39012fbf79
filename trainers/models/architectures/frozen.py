"""A small trainable head on the frozen encoder of any other network."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.errors import InputError
from ...core.registry import Choice
from ...core.settings import compute_digest
from ...data.batches import PREVIEW_SIZE, is_token_batch, to_image_tensor
from ...data.feature_cache import FeatureCache
from ..segmenter import Segmenter, resize_maps
from .fpn import append_norm_relu, make_conv_norm_relu
from .nesting import NetworkChoice, get_model_registry

_UPSCALE_FACTOR, _FEATURE_WIDTH = 2, 48
# A multiple of the patch sizes 14, 16 and 32.
_PROBE_SIZE = 64, 448


class FrozenSettings(Choice):
    network: NetworkChoice = Field(default="dinov2")  # type: ignore[assignment]
    levels: PositiveInt = 1
    """The number of the encoder's deepest feature maps that form a token."""
    decoder_width: PositiveInt = 192
    token_noise: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """In training: the channel dropout rate, and the deviation of each crop's random offset."""


class FrozenEncoder(nn.Module):
    """The encoder of `network`, as a map from RGB images in [0, 1] to a grid of float16 tokens."""

    cache: FeatureCache | None = None
    is_immutable = True
    """Tells `copy_with_overrides` to share this module instead of copying it."""

    def __init__(self, network: Segmenter, levels: int) -> None:
        super().__init__()
        if not hasattr(network, "decoder"):
            raise InputError(f"model '{network.settings.name}' has no single encoder to freeze")
        del network.decoder, network.classifier
        self.network = freeze_batch_norm_2d(network).eval().requires_grad_(False)
        self.widths = list(network.map_widths)[-levels:]

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, images: Tensor) -> Tensor:
        size = [round(length * self.network.prediction_scale) for length in images.shape[2:]]
        levels = self.network.compute_feature_maps(resize_maps(images, size))[-len(self.widths) :]
        levels = [resize_maps(level.float(), levels[0].shape[2:]).movedim(1, 3) for level in levels]
        tokens = torch.cat([F.layer_norm(level, level.shape[3:]) for level in levels], 3)
        return tokens.movedim(3, 1)

    @torch.no_grad()
    def fetch_tokens(self, pixels: np.ndarray, image: Tensor | None = None) -> np.ndarray:
        """Return the cached tokens (h, w, D) of uint8 `pixels` (H, W, 3).

        `image` (1, 3, H, W) is the input before rounding, if `pixels` were rounded from one.
        Each token ends with a thumbnail of its patch, from which training crops are visualised.
        """

        def compute_tokens() -> np.ndarray:
            device = self.network.mean.device
            inputs = to_image_tensor(pixels[None], device) if image is None else image
            tokens = self(inputs)
            size = PREVIEW_SIZE * tokens.shape[2], PREVIEW_SIZE * tokens.shape[3]
            preview = F.adaptive_avg_pool2d(inputs, size)
            tokens = torch.cat([tokens, F.pixel_unshuffle(preview, PREVIEW_SIZE)], 1)
            return tokens[0].movedim(0, 2).half().cpu().numpy()

        assert self.cache
        content = pixels.shape, hashlib.sha256(pixels.tobytes()).hexdigest()
        return self.cache.fetch_features(compute_digest(self.digest, content), compute_tokens)

    @cached_property
    def digest(self) -> str:
        """A hash of everything that determines the tokens of an image."""
        network, hasher = self.network, hashlib.sha256()
        for tensor in network.state_dict().values():
            hasher.update(tensor.cpu().contiguous().numpy().tobytes())
        settings = network.settings.model_dump(exclude={"weights", "pretrained"})
        hardware = network.mean.device.type, str(network.compute_dtype)
        return compute_digest(hasher.hexdigest(), settings, self.widths, hardware)

    @cached_property
    @torch.no_grad()
    def pixels_per_token(self) -> float:
        return _PROBE_SIZE[1] / self(self.network.mean.new_zeros(1, 3, *_PROBE_SIZE)).shape[3]

    def _load_from_state_dict(self, *arguments: Any) -> None:
        vars(self).pop("digest", None)
        super()._load_from_state_dict(*arguments)


class TokenDecoder(nn.Module):
    """A projection, a depthwise convolution for context, and a learned upsampling of each token."""

    def __init__(self, token_width: int, channels: int, noise: float) -> None:
        super().__init__()
        self.noise = noise
        self.project = make_conv_norm_relu(token_width, channels, 1)
        self.context = append_norm_relu(
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        )
        self.expand = nn.Conv2d(channels, _FEATURE_WIDTH * _UPSCALE_FACTOR**2, 1)

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        tokens = feature_maps[0]
        if self.training and self.noise:
            offsets = self.noise * torch.randn_like(tokens[..., :1, :1])
            tokens = F.dropout2d(tokens, self.noise) + offsets
        hidden = self.project(tokens)
        return F.pixel_shuffle(self.expand(hidden + self.context(hidden)).relu(), _UPSCALE_FACTOR)


class Frozen(Segmenter):
    """A network that takes images, or token crops that `TokenFrames` samples from the cache."""

    settings: FrozenSettings
    encoder: FrozenEncoder

    def __init__(self, settings: FrozenSettings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        inner = settings.network
        # Adapters start as the identity, and nothing would train them.
        if getattr(inner, "adapter_rank", 0):
            inner = inner.model_copy(update={"adapter_rank": 0})
        network = get_model_registry().build_network(inner, class_count, pretrained)
        self.encoder = FrozenEncoder(network, settings.levels)
        self.map_widths, self.feature_width = [sum(self.encoder.widths)], _FEATURE_WIDTH
        self.decoder = TokenDecoder(
            self.map_widths[0], settings.decoder_width, settings.token_noise
        )
        self.classifier = nn.Conv2d(self.feature_width, class_count, 1)

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        if not is_token_batch(images):
            images = self._encode_images(images)
        return [images[:, : self.map_widths[0]]]

    def _encode_images(self, images: Tensor) -> Tensor:
        # An exported graph skips the rounding, which would amplify differences between runtimes.
        if torch.compiler.is_exporting():
            return self.encoder(images)
        # On a GPU, a lookup would copy the pixels to the host and synchronise the device.
        if not self.encoder.cache or images.is_cuda:
            return self.encoder(images).half().float()
        pixels = (255 * images).round().byte().movedim(1, 3).numpy()
        tokens = map(self.encoder.fetch_tokens, pixels, images.split(1), strict=True)
        return to_image_tensor(np.stack(list(tokens)), images.device)
