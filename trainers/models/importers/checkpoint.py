"""Conversion of a third-party checkpoint to a model card and a state dict."""

from pathlib import Path

import torch

from ...core.errors import InputError
from ...core.paths import HUB_PREFIX
from ...core.registry import Choice
from ...data.classes import CLASS_SETS
from ..card import ModelCard, parse_network_settings
from .files import Tensors, format_keys, locate_weights, read_tensors
from .hub import get_pinned_location
from .key_mapping import rename_keys
from .mmseg import ImportedNetwork, import_mmseg_network
from .sidecars import CONFIG_FILE, download_sidecars
from .smp import import_smp_network
from .torchvision import import_torchvision_network
from .transformers import import_transformers_network
from .wrappers import get_wrapper_normalization, unwrap_network

# The public DAFormer and DeepLabV2 models are tested on ACDC at this width, HRDA at full size.
_PUBLIC_IMAGE_WIDTHS = {"daformer": 960, "deeplabv2": 960}
_CITYSCAPES_NAMES = CLASS_SETS["cityscapes"].names


def import_model(location: str | Path, expected_model: Choice | None) -> tuple[ModelCard, Tensors]:
    """Detect the network at `location`. `expected_model` supplies settings that the files lack."""
    path = locate_weights(location)
    if str(location).startswith(HUB_PREFIX):
        download_sidecars(get_pinned_location(str(location), path))
    tensors = read_tensors(path)
    # Libraries initialize the models that they build, which must not advance a seeded run's RNG.
    with torch.random.fork_rng(devices=()):
        try:
            network = _import_network(tensors, path, expected_model)
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise InputError(f"{path}: invalid weights or JSON settings: {error!r}") from error
    settings = parse_network_settings(network.settings, expected_model, path)
    weights, class_count, names = network.weights, network.class_count, network.class_names
    for key, value in get_wrapper_normalization(tensors).items():
        weights |= {key: value} | ({f"network.{key}": value} if settings.name == "hrda" else {})
    # `mean` and `std` in the settings take precedence over the stored buffers.
    weights = {key: value for key, value in weights.items() if not getattr(settings, key, None)}
    if class_count == 1:
        class_count, names = 2, names and ("background", *names)
        weights = _add_background_logit(weights)
    is_cityscapes = class_count == len(_CITYSCAPES_NAMES)
    classes = names or (_CITYSCAPES_NAMES if is_cityscapes else tuple(map(str, range(class_count))))
    set_name = next((name for name, entry in CLASS_SETS.items() if entry.names == classes), None)
    card = ModelCard(
        settings,
        set_name or classes,
        _PUBLIC_IMAGE_WIDTHS.get(settings.name),
        classes_assumed=not names,
        label_convention=network.label_convention,
    )
    return card, weights


def _import_network(tensors: Tensors, path: Path, expected_model: Choice | None) -> ImportedNetwork:
    renamed = rename_keys(tensors, [(r"^model\.", "")])
    weights = unwrap_network(renamed, ("backbone", "decode_head"), path)
    if any(key.startswith(("backbone.patch_embed1", "backbone.stem.0")) for key in weights):
        return import_mmseg_network(weights, path)
    if weights := unwrap_network(tensors, ("encoder", "decoder", "segmentation_head"), path):
        return import_smp_network(weights, path, expected_model)
    if weights := unwrap_network(tensors, ("backbone", "classifier"), path):
        return import_torchvision_network(weights, path)
    if network := import_transformers_network(tensors, path):
        return network
    raise InputError(
        f"{path}: not a known network. Supported are Squall's models and those of DAFormer, HRDA,"
        " MIC, SegFormer, segmentation-models-pytorch, torchvision, and transformers with"
        f" their {CONFIG_FILE}; an encoder alone goes in `model.weights`."
        f" Keys in the file: {format_keys(list(tensors)) or 'none'}"
    )


def _add_background_logit(weights: Tensors) -> Tensors:
    """Convert one logit z to two, since sigmoid(z) = softmax([0, z])[1]."""
    return {
        key: torch.cat([torch.zeros_like(value), value]) if key.startswith("classifier.") else value
        for key, value in weights.items()
    }
