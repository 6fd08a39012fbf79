"""Import of MMSegmentation checkpoints (DAFormer, HRDA, MIC, SegFormer) from keys and shapes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import InputError
from ..architectures.deeplab import DILATIONS
from ..architectures.mit import MIT_SIZES
from . import key_mapping
from .files import Tensors, format_keys
from .key_mapping import drop_by_prefix, rename_keys, select_by_prefix

_HRDA_RULES = (r"^decoder", "attention.0"), (r"^classifier", "attention.1")


class ImportedNetwork(NamedTuple):
    settings: dict[str, Any]
    """The `model` section of a config."""
    class_count: int
    weights: Tensors
    class_names: tuple[str, ...] | None = None
    label_convention: str | None = None


def import_mmseg_network(tensors: Tensors, path: Path) -> ImportedNetwork:
    """Convert `backbone.*` and `decode_head.*`. Other keys are kept, so loading reports them."""
    backbone = select_by_prefix(tensors, "backbone.")
    head = select_by_prefix(tensors, "decode_head.")
    attention = key_mapping.convert_head_weights(select_by_prefix(head, "scale_attention."))
    decoder = select_by_prefix(head, "head.") if attention else head
    try:
        settings, class_count, weights = _convert_network(backbone, decoder)
    except KeyError as error:
        raise InputError(
            f"{path}: not a known network: missing key {error}. Keys: {format_keys(list(tensors))}"
        ) from error
    if attention:
        attention_type = "aspp" if "classifier.0.weight" in attention else "fusion"
        settings = {"name": "hrda", "network": settings, "attention": attention_type}
        if "decoder.embed.0.weight" not in attention:
            # On DeepLabV2 the attention head reads one feature map, at index 3 in the public code.
            attention = rename_keys(attention, [(r"embed\.3", "embed.0")])
        weights = rename_keys(weights, [("^", "network.")]) | rename_keys(attention, _HRDA_RULES)
        weights |= drop_by_prefix(head, "head.", "scale_attention.")
    weights |= drop_by_prefix(tensors, "backbone.", "decode_head.")
    return ImportedNetwork(settings, class_count, weights)


def _convert_network(backbone: Tensors, head: Tensors) -> tuple[dict[str, Any], int, Tensors]:
    head = key_mapping.convert_head_weights(head)
    settings: dict[str, Any]
    if "stem.0.weight" in backbone:
        encoder = rename_keys(backbone, [(r"^stem\.7", "bn1"), (r"^stem", "conv1")])
        branch_count = sum(f"classifier.{index}.weight" in head for index in range(len(DILATIONS)))
        settings = {"name": "deeplabv2", "dilations": DILATIONS[:branch_count]}
        class_count = len(head["classifier.0.weight"])
    else:
        encoder = key_mapping.convert_mit_weights(backbone)
        class_count, channels = head["classifier.1.weight"].shape[:2]
        settings = {"name": "daformer", "size": _infer_mit_size(encoder)}
        if "decoder.bottleneck.0.weight" not in head:
            settings |= {"name": "segformer", "decoder_width": channels}
    weights = rename_keys(encoder, [("^", "encoder.")]) | head
    return settings | {"pretrained": False}, class_count, weights


def _infer_mit_size(encoder: Tensors) -> str:
    """Return the closest published size. Loading then lists the keys that differ from it."""
    channels = len(encoder["patch_embed.proj.weight"])
    depth = sum(bool(re.fullmatch(r"stages.2.blocks.\d+.norm1.bias", key)) for key in encoder)
    return min(
        MIT_SIZES,
        key=lambda size: abs(MIT_SIZES[size][0][0] - channels) + abs(MIT_SIZES[size][1][2] - depth),
    )
