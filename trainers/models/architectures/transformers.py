"""The adapter for the transformers semantic-segmentation models that output per-pixel logits."""

from typing import Any

from pydantic import JsonValue, PositiveInt
from torch import Tensor, nn

from ...core.errors import InputError
from .library_adapter import LibrarySegmenter, LibrarySettings, import_library

MASK_CLASSIFIER_TYPES = "eomt", "eomt_dinov3", "mask2former", "maskformer"
_LABEL_KEYS = "id2label", "label2id", "num_labels"
# These keys contain the author's paths, or make transformers download code or weights.
_UNSAFE_KEYS = "implementation", "auto_map", "name_or_path", "quantization", "pretrained_backbone"


class TransformersSettings(LibrarySettings):
    config: dict[str, JsonValue] = {"model_type": "segformer"}  # noqa: RUF012
    """The contents of the model's `config.json`."""
    side: PositiveInt | None = None
    """The input height and width of a model that accepts only one square size."""
    bgr: bool = False


class Transformers(LibrarySegmenter):
    """A network whose decoder is the library's `forward` without the encoder and classifier."""

    settings: TransformersSettings

    def __init__(
        self, settings: TransformersSettings, class_count: int, pretrained: bool, model: Any = None
    ) -> None:
        super().__init__(settings, class_count, pretrained)
        if model is None:
            config = build_transformers_config(settings.config, class_count)
            model = get_model_class(config)(config)
        self.patch_size = _get_patch_size(model.config)
        self.size_divisor, self.window = 2 * self.patch_size or 1, settings.side
        self.is_upernet = model.config.model_type == "upernet"
        name, encoder = next(model.named_children())
        setattr(model, name, _IdentityEncoder())
        if hasattr(model, "auxiliary_head"):
            model.auxiliary_head = None
        self.set_components(encoder, _Decoder(model), _extract_classifier(model, class_count))

    def recompute_activations(self) -> None:
        super().recompute_activations()
        encoder: Any = self.encoder
        if encoder.supports_gradient_checkpointing:
            encoder.gradient_checkpointing_enable({"use_reentrant": False})

    def extract(self, normalized: Tensor) -> list[Tensor]:
        """Return a zero-channel size template, every layer's output and the last hidden state."""
        pixels = normalized.flip(1) if self.settings.bgr else normalized
        output = self.encoder(pixels, output_hidden_states=True)
        layers = getattr(output, "feature_maps", None) or output.hidden_states
        conv_outputs = getattr(output, "intermediate_activations", None) or ()
        # UperNet would upsample hundreds of feature channels to the size of the image.
        template = (layers[0] if self.is_upernet else pixels)[:, :0]
        return [template, *conv_outputs, *layers, getattr(output, "last_hidden_state", layers[-1])]

    def select_feature_maps(self, encoder_outputs: list[Tensor]) -> list[Tensor]:
        template, *layers, _ = encoder_outputs
        return [
            level if level.ndim == 4 else self._unflatten_tokens(level, template)
            for level in layers[-4:]
        ]

    def _unflatten_tokens(self, tokens: Tensor, template: Tensor) -> Tensor:
        """Reshape a ViT's patch tokens, which follow its special tokens, to (B, D, h, w)."""
        rows, columns = (length // self.patch_size for length in template.shape[2:])
        return tokens[:, -rows * columns :].mT.unflatten(2, (rows, columns))


class _Decoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.conv_output_count = 2 if getattr(model.config, "is_hybrid", False) else 0

    def forward(self, encoder_outputs: list[Tensor]) -> Tensor:
        return self.model(_EncoderOutput(encoder_outputs, self.conv_output_count)).logits


class _EncoderOutput:
    """The encoder's output, which also replaces `pixel_values` and so has a `shape`."""

    attentions = None

    def __init__(self, encoder_outputs: list[Tensor], conv_output_count: int) -> None:
        template, *layers, self.last_hidden_state = encoder_outputs
        self.shape = template.shape
        self.intermediate_activations = layers[:conv_output_count]
        self.hidden_states = self.feature_maps = layers[conv_output_count:]


class _IdentityEncoder(nn.Module):
    def forward(self, output: _EncoderOutput, *arguments: Any, **options: Any) -> _EncoderOutput:
        return output

    forward_with_filtered_kwargs = forward


def _extract_classifier(model: nn.Module, class_count: int) -> nn.Conv2d:
    """Remove and return the classifier. It commutes with the resizing that follows it."""
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear) and len(layer.weight) == class_count
    }
    name = ([name for name in layers if "classifier" in name] or list(layers))[-1]
    layer = layers[name]
    model.set_submodule(name.removesuffix(".convolution"), nn.Identity())
    if isinstance(layer, nn.Conv2d):
        return layer
    classifier = nn.Conv2d(layer.in_features, class_count, 1)
    classifier.load_state_dict({"weight": layer.weight[..., None, None], "bias": layer.bias})
    return classifier


def _get_patch_size(config: Any) -> int:
    """Return a ViT's patch size, or 0 for a network that accepts any input size."""
    sections = config, getattr(config, "backbone_config", None)
    sizes = [getattr(section, "patch_size", 0) for section in sections]
    patch_size = max(size[0] if isinstance(size, list | tuple) else size or 0 for size in sizes)
    return patch_size if patch_size >= 8 else 0


def sanitize_config(config: Any) -> Any:
    """Remove the label keys and the unsafe keys from `config`, recursively."""
    if not isinstance(config, dict):
        return config
    return {
        key: sanitize_config(value)
        for key, value in config.items()
        if key not in _LABEL_KEYS and not any(unsafe_key in key for unsafe_key in _UNSAFE_KEYS)
    }


def build_transformers_config(values: dict[str, Any], class_count: int) -> Any:
    overrides = {"num_labels": class_count, "dtype": "float32", "return_dict": True}
    transformers = import_library("transformers", "transformers")
    try:
        return transformers.AutoConfig.for_model(**sanitize_config(values) | overrides)
    except (ValueError, TypeError) as error:
        raise InputError(f"transformers cannot build this model: {error!s:.120}") from error


def get_model_class(config: Any) -> Any:
    mapping = import_library("transformers", "transformers").MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING
    if type(config) not in mapping:
        raise InputError(
            f"model_type '{config.model_type}' does not output per-pixel logits. Supported types: "
            + ", ".join(sorted(config_class.model_type for config_class in mapping))
            + f"; and for inference only: {', '.join(MASK_CLASSIFIER_TYPES)}"
        )
    return mapping[type(config)]
