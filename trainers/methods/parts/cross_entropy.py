"""The segmentation loss."""

from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from ...data.classes import IGNORE
from ...distributed.shards import average_over_ranks
from ...models import Output, upsample_logits
from .class_balance import compute_dice_loss

LossWeight = Annotated[float, Field(ge=0, le=1e6)]


def cross_entropy(
    output: Output,
    labels: Tensor,
    weights: Tensor | None = None,
    unit_logits: bool = False,
    dice: float = 0,
) -> Tensor:
    """Compute the cross-entropy weighted by `weights`, plus `dice` times the Dice loss.

    The mean is over all pixels, ignored ones included, so a fully ignored batch gives zero.
    `unit_logits` scales each pixel's logits to unit length, as VBLC does.
    """
    head_losses = []
    for logits, head_weight, box in output.loss_inputs:
        box_labels = labels[:, *box]
        box_weights = None if weights is None else weights[:, *box]
        logits = upsample_logits(logits, box_labels.shape[1:])
        if unit_logits:
            logits = logits / (logits.square().sum(1, keepdim=True) + 1e-14).sqrt()
        pixel_losses = F.cross_entropy(logits, box_labels, ignore_index=IGNORE, reduction="none")
        loss = (pixel_losses if box_weights is None else pixel_losses * box_weights).mean()
        if dice:
            loss = loss + dice * compute_dice_loss(logits, box_labels, box_weights)
        head_losses.append(head_weight * loss)
    return average_over_ranks(sum(head_losses[1:], head_losses[0]), len(labels))
