"""The default logit offsets: logit adjustment of strength 0.5, for a method that applies none."""

import numpy as np

from ..envs import Action
from ..envs.observation.layout import LOG_UNIT, Column


def get_default_logit_offsets(observation: np.ndarray) -> np.ndarray:
    return LOG_UNIT * observation[:, Column.MISSING_OFFSET]


def add_default_logit_offsets(ranking: np.ndarray, observation: np.ndarray) -> Action | np.ndarray:
    offsets = get_default_logit_offsets(observation)
    return Action(ranking, offsets) if offsets.any() else ranking
