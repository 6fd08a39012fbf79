"""Validation scores at the end of an episode. They are reported, and never enter the reward."""

from collections.abc import Mapping
from typing import Any

from ..trainers.data.frames import Frames
from ..trainers.inference.evaluation import evaluate_predictor
from ..trainers.inference.metrics import compute_optional_mean
from ..trainers.inference.predictor import Predictor


def compute_episode_scores(predictor: Predictor, splits: Mapping[str, Frames]) -> dict[str, Any]:
    """Return `miou` by target and `mean_miou`.

    If `splits` has both masks and boxes, `mean_miou` averages the former and `box_miou` the latter.
    """
    miou = {
        name: compute_optional_mean(evaluate_predictor(predictor, frames))
        for name, frames in splits.items()
    }
    mask_scores = [miou[name] for name in splits if not splits[name].has_boxes]
    box_scores = [miou[name] for name in splits if splits[name].has_boxes]
    scores = {"miou": miou, "mean_miou": compute_optional_mean(mask_scores or box_scores)}
    if mask_scores and box_scores:
        scores["box_miou"] = compute_optional_mean(box_scores)
    return scores
