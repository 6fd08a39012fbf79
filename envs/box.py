"""The environment with `Box` observation and action spaces, for standard RL libraries."""

from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.spaces import Box, flatten_space

from ..trainers.core.errors import DivergedError
from .curriculum import CurriculumEnv


class BoxCurriculumEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """An adapter with the arguments, reward, start and end of `CurriculumEnv`.

    Observation: the class rows, flattened.
    Action: one score per class. Classes are ranked by descending score, then by ascending id.
    """

    metadata = CurriculumEnv.metadata

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.curriculum = curriculum = CurriculumEnv(*args, **kwargs)
        self.render_mode = curriculum.render_mode
        self.observation_space = cast(Box, flatten_space(curriculum.observation_space))
        self.action_space = Box(-1, 1, curriculum.action_space.shape, np.float32)
        self.reward_space = curriculum.reward_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        observation, info = self.curriculum.reset(seed=seed, options=options)
        return observation.ravel(), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        scores = np.asarray(action, float)
        if scores.shape != self.action_space.shape:
            raise ValueError(
                f"action must have shape {self.action_space.shape}, not {scores.shape}"
            )
        if not np.isfinite(scores).all():
            raise DivergedError(f"the agent diverged: the action is not finite: {scores}")
        observation, *outcome = self.curriculum.step((-scores).argsort(kind="stable"))
        return observation.ravel(), *outcome  # type: ignore[return-value]

    def render(self) -> Any:
        return self.curriculum.render()
