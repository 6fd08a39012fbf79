"""The reward from the student's agreement with its teacher."""

import numpy as np

from ..observation.layout import Column
from .base import Reward


class TeacherAgreement(Reward):
    """The mean of a class's transferability and discriminability, on the stage's probe crops."""

    bounds = 0, 1

    def measure(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, Column.SCORE]
