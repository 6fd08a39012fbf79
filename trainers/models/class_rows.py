"""Transfer of a trained classifier's rows to a different class list."""

import re
from collections.abc import Sequence

import torch

from ..core.hardware import Hardware
from . import MODELS
from .segmenter import Segmenter


def match_class_rows(
    model_names: Sequence[str], requested_names: Sequence[str], assumed: bool
) -> list[int | None]:
    """Return each requested class's index in `model_names`, or `None` for a new class.

    If `model_names` are `assumed` or only indices, a list of equal length matches by position.
    """
    indices = list(range(len(model_names)))
    is_unnamed = assumed or list(model_names) == list(map(str, indices))
    if is_unnamed and len(model_names) == len(requested_names):
        return list(indices)
    exact = dict(zip(model_names, indices, strict=True))
    normalized = dict(zip(map(_normalize_name, model_names), indices, strict=True))
    return [exact.get(name, normalized.get(_normalize_name(name))) for name in requested_names]


@torch.no_grad()
def copy_with_class_rows(network: Segmenter, rows: Sequence[int | None]) -> Segmenter:
    """Build a network whose class n is class `rows[n]` of `network`, or random for `None`."""
    result = MODELS.build_network(network.settings, len(rows), pretrained=False)
    # Per-class tensors are those whose shape differs in a `reference` with another class count.
    reference = result
    if len(rows) == network.classes:
        reference = MODELS.build_network(network.settings, len(rows) + 1, pretrained=False)
    tensors, reference_tensors = result.state_dict(), reference.state_dict()
    for name, tensor in network.state_dict().items():
        if tensor.shape == reference_tensors[name].shape:
            tensors[name].copy_(tensor)
            continue
        for index, row in enumerate(rows):
            if row is not None:
                tensors[name][index] = tensor[row]
    return result.to_hardware(Hardware(network.mean.device, network.compute_dtype)).eval()


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
