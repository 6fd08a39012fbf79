"""The reward of the HeuSCM paper."""

import numpy as np

from ..observation.layout import Column
from .base import Reward


class Prototypes(Reward):
    """The mean of a target prototype's alignment with the source and separation from the others."""

    bounds = 0, 1

    def measure(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, [Column.ALIGNMENT, Column.SEPARATION]].mean(1)
