"""ClassMix (Olsson et al., 2021), with the pasted classes selected by a ranking."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.batches import Crops, is_token_batch, to_device
from ...data.classes import IGNORE
from ...distributed.shards import count_batch_rows, select_shard
from ...step import Mix, PseudoLabels, Step


def get_class_orders(step: Step, image_count: int, class_count: int) -> np.ndarray:
    """Return class orders (B, C): `step.ranking`, or a random permutation per image."""
    if step.ranking is not None:
        return np.tile(step.ranking, (image_count, 1))
    shape = count_batch_rows(image_count), class_count
    return select_shard(step.draws("class mix").random(shape)).argsort(1)


def select_classes(present: Tensor, orders: Tensor, fraction: float = 0.5) -> Tensor:
    """Return a mask (B, C) of the first ceil(fraction·n) of each image's n `present` classes."""
    ranked = present.gather(1, orders)
    selected = ranked & (ranked.cumsum(1) <= (fraction * ranked.sum(1, keepdim=True)).ceil())
    return torch.zeros_like(present).scatter(1, orders, selected)


def apply_class_mix(
    source: Crops, target: Tensor, pseudo: PseudoLabels, orders: np.ndarray, fraction: float = 0.5
) -> Mix:
    """Paste the selected classes of source image i onto target image i, with weight 1."""
    image_count, class_count = orders.shape
    source = Crops(source.images[:image_count], source.labels[:image_count])
    ids = source.labels.flatten(1)
    pixel_counts = ids.new_zeros(image_count, IGNORE + 1).scatter_add(1, ids, torch.ones_like(ids))
    selected = torch.zeros_like(pixel_counts, dtype=torch.bool)
    present = pixel_counts[:, :class_count] > 0
    selected[:, :class_count] = select_classes(present, to_device(orders, ids.device), fraction)
    pasted = selected.gather(1, ids).view_as(source.labels)
    pasted_inputs = pasted[:, None]
    if is_token_batch(target):
        # A token is pasted whole, with all of its label cells, if any of them is selected.
        pasted_inputs = F.adaptive_max_pool2d(pasted_inputs.float(), target.shape[2:])
        pasted = F.interpolate(pasted_inputs, pasted.shape[1:])[:, 0].bool()
    return Mix(
        images=torch.where(pasted_inputs.bool(), source.images, target),
        labels=torch.where(pasted, source.labels, pseudo.labels),
        weights=torch.where(pasted, 1.0, pseudo.weights),
        pasted_pixels=(pixel_counts * selected)[:, :class_count],
    )
