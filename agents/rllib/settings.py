"""The settings of the RLlib agents."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from ..heuscm.learning import LearningSettings


class RllibSettings(LearningSettings):
    learning_rate: PositiveFloat = 0.005
    entropy_bonus: NonNegativeFloat = 0.02
    epochs: PositiveInt = 2
    clip: PositiveFloat = 0.3
