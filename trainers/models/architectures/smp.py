"""The adapter for segmentation-models-pytorch models."""

from typing import Any

from pydantic import JsonValue
from timm.models import get_pretrained_cfg
from torch import Tensor, nn

from ...core.errors import InputError
from ..importers.hub import format_download_error
from ..segmenter import Encoding, Output
from .library_adapter import LibrarySegmenter, LibrarySettings, import_library

# The library keeps these on the hub, which loading must not need. Other encoders use ImageNet's.
_NORMALIZATIONS = {
    **dict.fromkeys(("inception", "xception"), ((0.5,) * 3, (0.5,) * 3)),
    "dpn": ((124 / 255, 117 / 255, 104 / 255), (1 / (0.0167 * 255),) * 3),
}


class SmpSettings(LibrarySettings):
    architecture: str = "unet"
    encoder: str = "resnet34"
    options: dict[str, JsonValue] = {}  # noqa: RUF012
    """Additional keyword arguments of `smp.create_model`."""
    pretrained: bool = True
    """Whether a new network's encoder starts from ImageNet weights."""


class Smp(LibrarySegmenter):
    settings: SmpSettings

    def __init__(
        self, settings: SmpSettings, class_count: int, pretrained: bool, model: Any = None
    ) -> None:
        super().__init__(settings, class_count, pretrained)
        model = model or create_smp_model(settings, class_count, pretrained and settings.pretrained)
        encoder, head = model.encoder, model.segmentation_head
        self.has_tokens = settings.architecture.lower() == "dpt"
        if not self.has_tokens:
            layers, (classifier, self.upsampling, _) = [], head
        else:
            *layers, classifier = head.head
            self.upsampling = nn.UpsamplingBilinear2d(scale_factor=head.upsampling_factor)
        self.size_divisor = encoder.output_stride if model.requires_divisible_input_shape else 1
        if getattr(encoder, "is_fixed_input_size", False):
            self.window = encoder.input_size[-1]
        if normalization := _get_default_normalization(settings.encoder):
            self.set_normalization(*normalization)
        self.set_components(encoder, _Decoder(model.decoder, layers, self.has_tokens), classifier)

    def extract(self, normalized: Tensor) -> list[Tensor]:
        if not self.has_tokens:
            return list(self.encoder(normalized))
        feature_maps, tokens = self.encoder(normalized)
        return [*feature_maps, *(level for level in tokens if level is not None)]

    def select_feature_maps(self, encoder_outputs: list[Tensor]) -> list[Tensor]:
        """Drop the leading image, the zero-channel placeholders and the trailing tokens."""
        return [level for level in encoder_outputs[1:] if level.ndim == 4 and level.shape[1]]

    def decode(self, encoding: Encoding) -> Output:
        output = super().decode(encoding)
        return output._replace(logits=self.upsampling(output.logits))


class _Decoder(nn.Module):
    def __init__(self, body: nn.Module, last_layers: list[nn.Module], has_tokens: bool) -> None:
        super().__init__()
        self.body, self.last, self.has_tokens = body, nn.Sequential(*last_layers), has_tokens

    def forward(self, encoder_outputs: list[Tensor]) -> Tensor:
        levels = [level for level in encoder_outputs if level.ndim == 4]
        tokens: list[Any] = encoder_outputs[len(levels) :] or [None] * len(levels)
        return self.last(self.body(levels, tokens) if self.has_tokens else self.body(levels))


def _get_default_normalization(encoder: str) -> Any:
    if encoder.startswith("tu-") and (config := get_pretrained_cfg(encoder.removeprefix("tu-"))):
        return config.mean, config.std
    return next((_NORMALIZATIONS[key] for key in _NORMALIZATIONS if encoder.startswith(key)), None)


def create_smp_model(settings: SmpSettings, class_count: int, pretrained: bool) -> Any:
    smp, options = import_library("segmentation_models_pytorch", "smp"), settings.options
    if options.get("in_channels", 3) != 3:
        raise InputError(f"model 'smp': in_channels must be 3 (RGB), not {options['in_channels']}")
    # timm would interpret these as a file path or a hub repository.
    if ":" in settings.encoder or any("pretrained" in key or "path" in key for key in options):
        raise InputError("model 'smp': `encoder` and `options` must not name files or repositories")
    weights = "imagenet" if pretrained else None
    try:
        return smp.create_model(
            settings.architecture, settings.encoder, weights, classes=class_count, **options
        )
    except (KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise InputError(f"model 'smp' {format_download_error(error)}") from error
