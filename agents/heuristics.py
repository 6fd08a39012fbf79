"""Fixed ranking rules: the baselines for a learned curriculum."""

from typing import Any

import numpy as np

from ..envs import Action, Column
from .base import Agent, Transition
from .heuscm.plackett_luce import sample_ranking
from .offsets import add_default_logit_offsets


class NoRankingAgent(Agent):
    """No ranking: ClassMix samples the classes independently for each image."""

    def act(self, observation: np.ndarray) -> None:
        return None


class Random(Agent):
    """A new uniform permutation for each decision."""

    def act(self, observation: np.ndarray) -> np.ndarray:
        return self.rng.permutation(self.classes)


class Hardest(Agent):
    """A ranking by ascending teacher confidence on the target."""

    def act(self, observation: np.ndarray) -> Action | np.ndarray:
        return observation[:, Column.CONFIDENCE].argsort(kind="stable")


class Easiest(Agent):
    """A ranking by descending teacher confidence on the target."""

    def act(self, observation: np.ndarray) -> np.ndarray:
        return (-observation[:, Column.CONFIDENCE]).argsort(kind="stable")


class Rare(Agent):
    """A ranking by ascending source pixel frequency."""

    def act(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, Column.SOURCE_SHARE].argsort(kind="stable")


class Weakest(Agent):
    """A ranking by ascending per-class reward of the previous decision."""

    latest_reward: np.ndarray | None = None

    def act(self, observation: np.ndarray) -> np.ndarray | None:
        return None if self.latest_reward is None else self.latest_reward.argsort(kind="stable")

    def observe(self, transition: Transition) -> None:
        self.latest_reward = transition.info["vector_reward"]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if reward := state.get("latest_reward"):  # The key of format 2.
            self.latest_reward = np.array(reward)


class Ael(Agent):
    """The rule of adaptive equalisation learning (Hu et al., 2021).

    Classes are drawn by softmax(1 − confidence), and kept at a rate proportional to
    1 − confidence. The confidence is measured on labelled pixels.
    """

    def act(self, observation: np.ndarray) -> Action:
        deficits = 1 - observation[:, Column.SOURCE_CONFIDENCE]
        keep_rates = deficits / deficits.max().clip(1e-6)
        return Action(sample_ranking(deficits, self.rng), keep_rates=keep_rates)


class Blda(Agent):
    """A ranking by BLDA's class bias (Li et al., 2025): the most under-predicted class first.

    A class's bias is its mean probability on each class's target pixels, averaged over classes.
    """

    def act(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, -self.classes :].mean(0).argsort(kind="stable")


class Balanced(Hardest):
    """The ranking of `Hardest`, with the default logit offsets."""

    def act(self, observation: np.ndarray) -> Action | np.ndarray:
        return add_default_logit_offsets(np.asarray(super().act(observation)), observation)
