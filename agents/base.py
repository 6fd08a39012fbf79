"""The interface between a run and an agent."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from ..envs import Action, CurriculumEnv
from ..trainers.core.registry import Choice
from ..trainers.core.seeding import make_rng
from ..trainers.core.stateful import Stateful


class Transition(NamedTuple):
    """One decision. `ranking` equals `action.ranking`, and `info` is from `CurriculumEnv.step`."""

    observation: np.ndarray
    ranking: np.ndarray | None
    next_observation: np.ndarray
    info: dict[str, Any]
    action: Action = Action()


class Agent(Stateful):
    """The base class of agents. Only `act` is required; checkpoints store `rng` and attributes."""

    settings: Choice
    excluded_attributes: ClassVar[tuple[str, ...]] = "settings", "classes", "seed", "rng"

    def __init__(self, settings: Choice, observation_space: Box, seed: int) -> None:
        self.settings = settings
        self.classes = observation_space.shape[0]
        self.seed = seed
        self.rng = make_rng(seed, "agent")

    def act(self, observation: np.ndarray) -> Action | np.ndarray | None:
        """Return the class ids in descending paste priority, an `Action`, or `None`."""
        raise NotImplementedError

    def observe(self, transition: Transition) -> None:
        """Update the agent from the `transition` that its last action caused."""

    def diagnostics(self) -> dict[str, np.ndarray | float]:
        """Return scalars and per-class arrays to log for the last decision."""
        return {}

    def save_artifacts(self, directory: Path) -> None:
        """Write files that other runs can reuse to the finished run's `directory`."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rng.bit_generator.state = state["rng"]


def run_decision(
    env: CurriculumEnv, agent: Agent, observation: np.ndarray, learn: bool = True
) -> Transition:
    """Step `env` with the agent's action. If `learn` is true, call `agent.observe` afterwards."""
    action = Action.from_value(agent.act(observation))
    next_observation, _, _, _, info = env.step(action)
    transition = Transition(observation, action.ranking, next_observation, info, action)
    if learn:
        agent.observe(transition)
    return transition
