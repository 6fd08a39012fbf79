"""The JSON files that transformers and segmentation-models-pytorch save beside the weights."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ...core.errors import InputError
from ..segmenter import IMAGENET_MEAN, IMAGENET_STD
from .hub import download_optional_file
from .wrappers import Tensors

Json = dict[str, Any]

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
ALBUMENTATIONS_FILE = "albumentations_config_eval.json"
SIDECAR_FILES = CONFIG_FILE, PREPROCESSOR_FILE, ALBUMENTATIONS_FILE, PROCESSOR_FILE


def download_sidecars(location: str) -> list[Path]:
    """Download the config of the hub model at `location`, and its library's preprocessing file."""
    config_path = download_optional_file(location, CONFIG_FILE)
    is_smp = config_path and "_model_class" in read_sidecar(config_path, CONFIG_FILE)
    names = [ALBUMENTATIONS_FILE] if is_smp else [PREPROCESSOR_FILE, PROCESSOR_FILE]
    downloads = filter(None, (download_optional_file(location, name) for name in names))
    return [path for path in (config_path, next(downloads, None)) if path]


def read_sidecar(weights_path: Path, name: str) -> Json:
    """Read the JSON object `name` beside `weights_path`. A missing file gives an empty dict."""
    if not (path := weights_path.with_name(name)).is_file():
        return {}
    try:
        return dict(json.loads(path.read_text("utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: not a JSON object ({error})") from error


def read_processor_config(weights_path: Path) -> Json:
    """Read the image processor's settings, from its file or nested in a composite processor's."""
    settings = read_sidecar(weights_path, PREPROCESSOR_FILE)
    return settings or read_sidecar(weights_path, PROCESSOR_FILE).get("image_processor", {})


def get_label_names(config: Json, class_count: int) -> tuple[str, ...] | None:
    """Return the names in a transformers config's `id2label`, or `None` for its placeholders."""
    labels = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if len(labels) != class_count or all(name == f"LABEL_{i}" for i, name in labels.items()):
        return None
    names = [name for _, name in sorted(labels.items())]
    # ADE20K has two classes named "screen".
    counts = Counter(names)
    return tuple(f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names))


def get_label_convention(config: Json, processor: Json, class_count: int) -> str | None:
    """Return the transformers setting under which mask values are not class ids, if any."""
    for key in ("do_reduce_labels", "reduce_labels"):
        if processor.get(key):
            return f"{key}=true"
    label_ids = sorted(map(int, config.get("id2label") or range(class_count)))
    if label_ids != list(range(len(label_ids))):
        return f"id2label keys other than 0 to {len(label_ids) - 1}"
    if (ignore_index := config.get("semantic_loss_ignore_index")) in label_ids:
        return f"semantic_loss_ignore_index={ignore_index}"
    return None


def get_processor_normalization(processor: Json) -> Tensors:
    """Return the `mean` and `std` that reproduce a transformers image processor."""
    rescales = processor.get("do_rescale", True)
    max_value = 255 * (processor.get("rescale_factor", 1 / 255) if rescales else 1)
    if not processor.get("do_normalize", True):
        return _make_normalization_buffers(0, 1, max_value)
    mean, std = processor.get("image_mean", IMAGENET_MEAN), processor.get("image_std", IMAGENET_STD)
    return _make_normalization_buffers(mean, std, max_value)


def read_albumentations_normalization(weights_path: Path) -> Tensors:
    pipeline = read_sidecar(weights_path, ALBUMENTATIONS_FILE)
    for transform in pipeline.get("transform", {}).get("transforms", ()):
        if transform.get("__class_fullname__") == "Normalize":
            max_value = 255 / transform.get("max_pixel_value", 255)
            return _make_normalization_buffers(transform["mean"], transform["std"], max_value)
    return {}


def _make_normalization_buffers(mean: Any, std: Any, max_value: float) -> Tensors:
    """Convert `mean` and `std` for pixels in [0, `max_value`] to buffers for RGB in [0, 1]."""
    return {
        name: torch.tensor(value, dtype=torch.float32).expand(3).reshape(3, 1, 1) / max_value
        for name, value in (("mean", mean), ("std", std))
    }
