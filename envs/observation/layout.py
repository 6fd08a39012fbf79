"""The layout of an observation: one row per class."""

from collections.abc import Sized
from enum import IntEnum

import numpy as np
from gymnasium.spaces import Box

from ..measure import UNBOUNDED

LOG_UNIT = 8.0
"""The divisor that scales logit offsets to [−1, 1]."""


class Column(IntEnum):
    """The first columns of each row, which are independent of the backbone and the class set.

    The config's `state_columns` follow; then the source prototype (D), the target prototype (D) and
    the confusion with each class (C).
    """

    SOURCE_SHARE = 0
    SOURCE_CONFIDENCE = 1
    TARGET_SHARE = 2
    CONFIDENCE = 3
    ENTROPY = 4
    WORST_CONFUSION = 5
    ALIGNMENT = 6
    SEPARATION = 7
    TRANSFERABILITY = 8
    DISCRIMINABILITY = 9
    SCORE = 10
    STAGE_PROGRESS = 11
    RUN_PROGRESS = 12
    MISSING_OFFSET = 13
    """The default logit offset divided by `LOG_UNIT`, or 0 if the method applies offsets."""


class ObservationSpace(Box):
    """A `Box` in [−1, 1], except for its `custom_column_count` unbounded columns."""

    def __init__(self, class_count: int, feature_dim: int, custom_column_count: int) -> None:
        self.custom_column_count = custom_column_count
        custom_end = len(Column) + custom_column_count
        high = np.ones((class_count, custom_end + 2 * feature_dim + class_count), np.float32)
        high[:, len(Column) : custom_end] = UNBOUNDED[1]
        super().__init__(-high, high)


def make_observation_space(
    class_count: int, feature_dim: int, state_columns: Sized = ()
) -> ObservationSpace:
    return ObservationSpace(class_count, feature_dim, len(state_columns))
