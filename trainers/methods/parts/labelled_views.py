"""The views of a stage's `labelled` frames, whose total weight grows with their number."""

import math

import numpy as np
import torch

from ...data.batches import Crops, to_device
from ...data.classes import IGNORE
from ...data.labelled import compute_labelled_weight
from ...data.stage import Stage
from ...distributed.shards import gather_batch, select_shard
from ...step import PseudoLabels
from .views import View


def complete_labels(crops: Crops, pseudo: PseudoLabels) -> View:
    """Use `pseudo` at the unlabelled pixels. Without negatives, labelled classes would spread."""
    is_labelled = crops.labels != IGNORE
    labels = torch.where(is_labelled, crops.labels, pseudo.labels)
    return View(crops.images, labels, torch.where(is_labelled, 1.0, pseudo.weights))


def split_labelled_view(view: View, stage: Stage) -> dict[str, View]:
    """Split `view` into views of one batch each, so that the peak memory stays that of a batch."""
    assert view.weights is not None
    weight = compute_labelled_weight(stage.labelled.values())
    count = math.ceil(weight)
    tensors = gather_batch((view.images, view.labels, weight / count * view.weights))
    chunks = zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True)
    return {
        f"labelled_{number}" if number > 1 else "labelled": View(*select_shard(chunk))
        for number, chunk in enumerate(chunks, 1)
    }


def drop_superseded_labels(pseudo: PseudoLabels, target: Crops, stage: Stage) -> PseudoLabels:
    """Give weight 0 to the `target` crops of labelled frames, whose labels `pseudo` contradicts."""
    splits = (stage.labelled.get(stage.target_names[index]) for index in target.domains)
    is_unlabelled = [
        not (split and frame_index in split.target_indices)
        for split, frame_index in zip(splits, target.windows[:, 0].tolist(), strict=True)
    ]
    mask = to_device(np.array(is_unlabelled)[:, None, None], pseudo.weights.device)
    return pseudo._replace(weights=pseudo.weights * mask)
