"""The default thing classes and static classes, by their Cityscapes and CamVid names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.errors import make_unknown_name_error
from ...data.classes import IGNORE

THING_CLASSES = (
    *("traffic light", "traffic sign", "sign", "person", "pedestrian", "rider", "bicyclist"),
    *("car", "truck", "bus", "train", "motorcycle", "bicycle"),
)
STATIC_CLASSES = (
    *("road", "sidewalk", "pavement", "building", "wall", "fence"),
    *("vegetation", "tree", "terrain", "sky"),
)


def build_class_mask(
    selected: Sequence[str] | None,
    defaults: Sequence[str],
    class_names: Sequence[str],
    device: torch.device,
) -> Tensor:
    """Return a mask (256,) of the `selected` class ids, or of `defaults` if that is `None`."""
    for name in selected or ():
        if name not in class_names:
            raise make_unknown_name_error("class", name, class_names)
    mask = [
        name.lower() in defaults if selected is None else name in selected for name in class_names
    ]
    return torch.tensor(mask + [False] * (IGNORE + 1 - len(mask)), device=device)
