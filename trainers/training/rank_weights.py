"""The loss weights that follow from a ranking, where the agent's action sets none."""

import numpy as np

from ..step import ClassWeighting
from .config import TrainerConfig

_AUTO_MIN_LOSS_WEIGHT = 0.1


def add_rank_weights(
    weighting: ClassWeighting, ranking: np.ndarray | None, config: TrainerConfig
) -> ClassWeighting:
    """Fill in `loss_weights`, which fall linearly from 1 to `min_loss_weight` along `ranking`."""
    min_weight = config.min_loss_weight
    if min_weight == "auto":
        # A second correction for class imbalance makes the network over-predict rare classes.
        is_balanced = config.balances_classes or weighting.logit_offsets is not None
        min_weight = 1.0 if is_balanced else _AUTO_MIN_LOSS_WEIGHT
    if ranking is None or weighting.loss_weights is not None or min_weight == 1:
        return weighting
    weights = np.linspace(1, min_weight, len(ranking))[ranking.argsort()]
    return weighting._replace(loss_weights=weights)
