"""Import of a transformers model, with a check that splitting it preserves the logits."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ...core.errors import InputError
from ..architectures.library_adapter import import_library
from ..architectures.mit import MIT_SIZES
from ..architectures.transformers import (
    MASK_CLASSIFIER_TYPES,
    Transformers,
    TransformersSettings,
    build_transformers_config,
    get_model_class,
    sanitize_config,
)
from ..segmenter import resize_maps
from . import sidecars
from .files import Tensors, format_keys
from .key_mapping import rename_keys
from .mmseg import ImportedNetwork, import_mmseg_network
from .wrappers import unwrap_network

# Not square, and divisible by twice the patch sizes 14 and 16.
_PROBE_SIZE = 224, 448
_RELATIVE_TOLERANCE = 1e-3
_TRAINING_MODULES = "auxiliary_head", "criterion", "matcher"
_MIT_CONFIG = {
    "num_attention_heads": [1, 2, 5, 8],
    "mlp_ratios": [4, 4, 4, 4],
    "sr_ratios": [8, 4, 2, 1],
    "patch_sizes": [7, 3, 3, 3],
    "strides": [4, 2, 2, 2],
    "hidden_act": "gelu",
}


def import_transformers_network(tensors: Tensors, path: Path) -> ImportedNetwork | None:
    """Import a transformers model, or return `None` if `path` does not contain one."""
    config = sidecars.read_sidecar(path, sidecars.CONFIG_FILE)
    processor = sidecars.read_processor_config(path)
    segformer = unwrap_network(tensors, ("segformer", "decode_head"), path)
    if segformer and _is_published_segformer(config):
        weights = rename_keys(segformer, [(r"^segformer\.", "backbone.")])
        network = import_mmseg_network(weights, path)
        network.weights.update(sidecars.get_processor_normalization(processor))
    elif config.get("model_type") in MASK_CLASSIFIER_TYPES:
        network = _import_mask_classifier(tensors, config, processor, path)
    elif "model_type" in config:
        network = _split_model(tensors, config, processor, path)
    else:
        return None
    return network._replace(
        class_names=sidecars.get_label_names(config, network.class_count),
        label_convention=sidecars.get_label_convention(config, processor, network.class_count),
    )


def _is_published_segformer(config: dict[str, Any]) -> bool:
    """Return whether `config` is one of B0 to B5, which the faster `segformer` network runs."""
    channels, depths = MIT_SIZES["b0"]
    size = tuple(config.get("hidden_sizes", channels)), tuple(config.get("depths", depths))
    is_mit = all(config.get(key, value) == value for key, value in _MIT_CONFIG.items())
    return is_mit and size in MIT_SIZES.values()


def _import_mask_classifier(
    tensors: Tensors, config: dict[str, Any], processor: dict[str, Any], path: Path
) -> ImportedNetwork:
    library_config = _build_library_config(config)
    mapping = import_library(
        "transformers", "transformers"
    ).MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING
    model = _load_model(mapping[type(library_config)], library_config, tensors, path)
    values = {"name": "mask-classifier", "config": _dump_config(model)}
    values["processor"] = sanitize_config(processor)
    return ImportedNetwork(values, library_config.num_labels, model.state_dict(prefix="encoder."))


@torch.no_grad()
def _split_model(
    tensors: Tensors, config: dict[str, Any], processor: dict[str, Any], path: Path
) -> ImportedNetwork:
    library_config = _build_library_config(config)
    class_count = library_config.num_labels
    model = _load_model(get_model_class(library_config), library_config, tensors, path)
    processors = import_library("transformers", "transformers").IMAGE_PROCESSOR_MAPPING
    defaults = processors[type(model.config)]["torchvision"]().to_dict()
    processor = {"do_normalize": False} | defaults | processor
    pixels, expected, input_size = _probe_model(model, path)
    values = {"name": "transformers", "config": _dump_config(model), "side": input_size}
    settings = TransformersSettings.model_validate(values)
    network = Transformers(settings, class_count, False, model).eval()
    logits = resize_maps(network(pixels * network.std + network.mean).logits, expected.shape[2:])
    if (logits - expected).abs().max() > _RELATIVE_TOLERANCE * expected.abs().max():
        raise InputError(f"{path}: the model's logits do not come from one linear classifier")
    values["bgr"] = bool(processor.get("do_flip_channel_order"))
    weights = network.state_dict() | sidecars.get_processor_normalization(processor)
    return ImportedNetwork(values, class_count, weights)


def _build_library_config(config: dict[str, Any]) -> Any:
    class_count = len(config.get("id2label") or range(config.get("num_labels", 2)))
    return build_transformers_config(config, class_count)


def _dump_config(model: Any) -> dict[str, Any]:
    return sanitize_config(json.loads(model.config.to_json_string(use_diff=False)))


def _load_model(model_class: Any, config: Any, tensors: Tensors, path: Path) -> Any:
    """Load with `from_pretrained`, which converts the keys of older transformers versions."""
    with torch.device("meta"):
        children = dict(model_class(config).named_children())
    first_child, *_, last_child = (name for name in children if name not in _TRAINING_MODULES)
    with _suppress_library_output():
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=unwrap_network(tensors, (first_child, last_child), path) or tensors,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    keys = [*report["missing_keys"], *report["unexpected_keys"]]
    keys += [key for key, *_ in report["mismatched_keys"]]
    if mismatched_keys := sorted(key for key in keys if not key.startswith(_TRAINING_MODULES)):
        raise InputError(
            f"{path}: the weights do not match a {model_class.__name__} (an encoder alone goes in "
            f"`model.weights`): {format_keys(mismatched_keys)}"
        )
    return model.eval()


def _probe_model(model: Any, path: Path) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    """Return a random input, its logits, and the input size if `model` accepts only one."""
    image_size: Any = getattr(model.config, "image_size", None)
    for size in (_PROBE_SIZE, (image_size,) * 2 if isinstance(image_size, int) else image_size):
        with suppress(RuntimeError, ValueError, TypeError):
            pixels = torch.randn(1, 3, *size)
            return pixels, model(pixels).logits, None if size is _PROBE_SIZE else max(size)
    raise InputError(
        f"{path}: the model accepts RGB images neither of size {_PROBE_SIZE} nor of {image_size=}"
    )


@contextmanager
def _suppress_library_output() -> Iterator[None]:
    """Disable the key report and the progress bar, which would precede Squall's error message."""
    logging = import_library("transformers", "transformers").logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
