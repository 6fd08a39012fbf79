"""The interface between the environment and a reward."""

from typing import ClassVar

from ..measure import ClassMeasure


class Reward(ClassMeasure):
    """A per-class score after each decision. Higher is better."""

    needs_source: ClassVar[bool] = False
    needs_held_out_frames: ClassVar[bool] = False
    """Whether the reward reads `trainer.data.held_out`, which makes the run hold frames out."""
