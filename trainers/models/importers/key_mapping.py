"""Conversion of DAFormer, HRDA, MIC, SegFormer and transformers keys to Squall's keys."""

import re
from collections.abc import Callable, Sequence

import torch

from .files import Tensors

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

_PROJECTIONS = {"q": "query", "k": "key", "v": "value"}
_TRANSFORMERS_TO_MIT_RULES: Rules = (
    (r"^(segformer\.)?encoder\.", ""),
    # transformers 5 uses other keys in memory, and so in framework checkpoints, than on disk.
    (r"^stages\.(\d)\.(patch_embeddings|layer_norm)", r"\2.\1"),
    (r"^stages\.(\d)\.blocks", r"block.\1"),
    (r"sequence_reduction\.sequence_reduction", "self.sr"),
    (r"sequence_reduction", "self"),
    (r"(q|k|v)_proj", lambda match: f"self.{_PROJECTIONS[match[1]]}"),
    (r"o_proj", "output.dense"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"^patch_embeddings\.(\d)", lambda match: f"patch_embed{int(match[1]) + 1}"),
    (r"^block\.(\d)", lambda match: f"block{int(match[1]) + 1}"),
    (r"^layer_norm\.(\d)", lambda match: f"norm{int(match[1]) + 1}"),
    (r"layer_norm_?", "norm"),
    (r"attention\.self\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"\.query\.", ".q."),
    (r"mlp\.dense", "mlp.fc"),
)
_MIT_RULES: Rules = (
    (r"^patch_embed1", "patch_embed"),
    (r"^patch_embed(\d)", lambda match: f"stages.{int(match[1]) - 1}.downsample"),
    (r"^block(\d)", lambda match: f"stages.{int(match[1]) - 1}.blocks"),
    (r"^norm(\d)", lambda match: f"stages.{int(match[1]) - 1}.norm"),
    (r"dwconv\.dwconv", "dwconv"),
)
_HEAD_RULES: Rules = (
    (r"^linear_c(\d)\.", lambda match: f"linear_c.{int(match[1]) - 1}."),
    (r"^(embed_layers|linear_c|linear_projections)\.(\d)\.proj", r"decoder.embed.\2"),
    (r"^(fuse_layer\.aspp_modules\.0|fuse_layer|linear_fuse)\.(conv|bn)", r"decoder.fuse.\2"),
    (r"^linear_fuse", "decoder.fuse.conv"),
    (r"^batch_norm", "decoder.fuse.bn"),
    (r"^fuse_layer\.aspp_modules\.(\d)", lambda match: f"decoder.branches.{int(match[1]) - 1}"),
    (r"^fuse_layer\.bottleneck", "decoder.bottleneck"),
    (r"^(conv_seg|linear_pred|classifier)", "classifier.1"),
    (r"^aspp_modules\.(\d)\.conv", r"classifier.\1"),
    (r"\.depthwise_conv\.", ".0."),
    (r"\.pointwise_conv\.", ".1."),
    (r"\.conv\.", ".0."),
    (r"\.bn\.", ".1."),
)


def rename_keys(tensors: Tensors, rules: Rules) -> Tensors:
    """Apply the regex substitutions in `rules`, in order, to every key."""
    renamed = {}
    for name, value in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = value
    return renamed


def select_by_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """Return the tensors whose keys start with `prefix`, with `prefix` removed."""
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def drop_by_prefix(tensors: Tensors, *prefixes: str) -> Tensors:
    return {name: value for name, value in tensors.items() if not name.startswith(prefixes)}


def convert_mit_weights(tensors: Tensors) -> Tensors:
    """Convert the keys of `mit_b5.pth` or of transformers, and drop an ImageNet classifier."""
    tensors = drop_by_prefix(tensors, "head.", "classifier.")
    tensors = rename_keys(tensors, _TRANSFORMERS_TO_MIT_RULES)
    for name in [name for name in tensors if ".attn.key." in name]:
        if (value_name := name.replace(".key.", ".value.")) in tensors:
            concatenated = torch.cat([tensors.pop(name), tensors.pop(value_name)])
            tensors[name.replace(".key.", ".kv.")] = concatenated
    return rename_keys(tensors, _MIT_RULES)


def convert_head_weights(tensors: Tensors) -> Tensors:
    # NVlabs and transformers concatenate the stages coarsest first; DAFormer's code, finest first.
    coarsest_first = "linear_c1.proj.weight" in tensors or "batch_norm.weight" in tensors
    if "linear_pred.weight" in tensors:
        tensors = drop_by_prefix(tensors, "conv_seg.")
    tensors = rename_keys(tensors, _HEAD_RULES)
    if coarsest_first and (fuse := tensors.get("decoder.fuse.0.weight")) is not None:
        tensors["decoder.fuse.0.weight"] = torch.cat(fuse.chunk(4, 1)[::-1], 1)
    return tensors
