"""The ranking policy, its action distribution and the α-fair loss as RLlib components."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.learner import GeneralAdvantageEstimation
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.distribution import Distribution
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from torch import Tensor

from ...envs import RankingSpace
from ...envs.observation.layout import ObservationSpace
from ..heuscm.fairness import compute_fair_mean, compute_fair_targets, get_previous_rewards
from ..heuscm.learning import Rollout
from ..heuscm.plackett_luce import (
    compute_first_pick_entropy,
    compute_pick_log_probabilities,
    compute_rank_log_probabilities,
    sample_ranking,
)
from ..heuscm.policy import Policy
from .settings import RllibSettings

# The rollout entries that reach `FairAdvantages` through `extra_model_outputs`.
_EXTRA_KEYS = "reward", "cut", "paired_reward"


class PlackettLuce(Distribution):
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    @classmethod
    def from_logits(cls, logits: Any, **kwargs: Any) -> PlackettLuce:
        return cls(logits)

    @staticmethod
    def required_input_dim(space: Any, **kwargs: Any) -> int:
        return len(space)

    def sample(self, **kwargs: Any) -> Tensor:
        rng = np.random.default_rng(int(torch.randint(2**31, ())))
        return torch.from_numpy(sample_ranking(self.logits.detach().numpy(), rng))

    def rsample(self, **kwargs: Any) -> Tensor:
        raise NotImplementedError("a ranking is discrete and has no reparameterised sample")

    def logp(self, value: Any, **kwargs: Any) -> Tensor:
        return compute_pick_log_probabilities(self.logits, value.long()).sum(-1)

    def entropy(self, **kwargs: Any) -> Tensor:
        return compute_first_pick_entropy(self.logits)

    def kl(self, other: Any, **kwargs: Any) -> Tensor:
        """Return the KL divergence of the first pick's distribution from that of `other`."""
        log_p, log_q = self.logits.log_softmax(-1), other.logits.log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum(-1)


class RankingModule(TorchRLModule, ValueFunctionAPI):
    """`Policy` as an RLModule. An extra last observation column holds the previous reward."""

    model_config: Any

    def setup(self) -> None:
        self.policy = Policy(False, False, custom_column_count=self.model_config["column_count"])
        self.action_dist_cls = PlackettLuce

    def run_policy(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy(observations[..., :-1], observations[..., -1])

    def _forward(self, batch: Any, **kwargs: Any) -> dict[str, Tensor]:
        logits, values = self.run_policy(batch[Columns.OBS])
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: values}

    def compute_values(self, batch: Any, embeddings: Any = None) -> Tensor:
        values = self.run_policy(batch[Columns.OBS])[1] if embeddings is None else embeddings
        return compute_fair_mean(values, self.model_config["alpha"])


class FairAdvantages(ConnectorV2):
    """A replacement for PPO's GAE connector. It masks the dummy row that ends each episode."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.discounts = config.gamma, config.lambda_

    @torch.no_grad()
    def __call__(self, *, rl_module: Any, batch: Any, **kwargs: Any) -> Any:
        module, columns = rl_module[DEFAULT_MODULE_ID], batch[DEFAULT_MODULE_ID]
        mask, alpha = columns[Columns.LOSS_MASK], module.model_config["alpha"]
        values = module.run_policy(columns[Columns.OBS])[1]
        rollout = {key: columns[key][mask] for key in _EXTRA_KEYS if key in columns}
        rollout |= {"observation": columns[Columns.OBS][mask], "truncated": ~mask.roll(-1)[mask]}
        next_values = values.roll(-1, 0)[mask]
        targets = compute_fair_targets(rollout, values[mask], next_values, alpha, *self.discounts)
        for key, target in zip(("credit", "returns"), targets, strict=True):
            columns[key] = torch.zeros_like(values).index_put((mask,), target)
        return batch


class FairLearner(PPOTorchLearner):
    def build(self) -> None:
        super().build()
        connectors: Any = self._learner_connector
        connectors.remove(GeneralAdvantageEstimation)
        connectors.append(FairAdvantages(self.config))

    def compute_loss_for_module(
        self, *, module_id: Any, config: Any, batch: Any, fwd_out: Any
    ) -> Tensor:
        mask = batch[Columns.LOSS_MASK]
        logits, values = (
            fwd_out[Columns.ACTION_DIST_INPUTS][mask],
            fwd_out[Columns.EMBEDDINGS][mask],
        )
        ranking, credit = batch[Columns.ACTIONS][mask].long(), batch["credit"][mask]
        old_log_p = compute_rank_log_probabilities(batch[Columns.ACTION_DIST_INPUTS][mask], ranking)
        ratio = (compute_rank_log_probabilities(logits, ranking) - old_log_p).exp()
        clipped_ratio = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        surrogate = torch.minimum(ratio * credit, clipped_ratio * credit)
        value_loss = (values - batch["returns"][mask]).square().mean()
        loss = value_loss - surrogate.mean()
        return loss - config.entropy_coeff * compute_first_pick_entropy(logits).mean()


class StandaloneLearner:
    """A `Learner` without an `Algorithm`, which would take over the environment loop."""

    def __init__(
        self, settings: RllibSettings, observation_space: ObservationSpace, uses_class_credit: bool
    ) -> None:
        self.settings = settings
        model = {"alpha": settings.alpha, "column_count": observation_space.custom_column_count}
        spec = RLModuleSpec(RankingModule, model_config=model)
        config = PPOConfig().rl_module(rl_module_spec=spec)
        config.training(
            lr=settings.learning_rate,
            gamma=settings.gamma,
            lambda_=settings.gae_lambda,
            clip_param=settings.clip,
            entropy_coeff=settings.entropy_bonus,
            use_kl_loss=False,
        )
        config.learners(learner_class=FairLearner if uses_class_credit else PPOTorchLearner)
        class_count, column_count = observation_space.shape
        input_space = Box(-np.inf, np.inf, (class_count, column_count + 1))
        spaces: Any = {DEFAULT_MODULE_ID: (input_space, RankingSpace(class_count))}
        self.learner = config.build_learner(spaces=spaces)
        module: Any = self.learner.module[DEFAULT_MODULE_ID]
        self.policy: Policy = module.policy
        self.optimizer = self.learner.get_optimizer()

    def update_policy(self, rollouts: list[Rollout]) -> None:
        # A batch needs one observation shape, which depends on the classes and the network.
        batches: dict[torch.Size, Any] = defaultdict(list)
        for rollout in rollouts:
            batches[rollout["observation"].shape[1:]] += self._split_episodes(rollout)
        for episodes in batches.values():
            self.learner.update(
                episodes=episodes, num_epochs=self.settings.epochs, shuffle_batch_per_epoch=False
            )

    @torch.no_grad()
    def _split_episodes(self, rollout: Rollout) -> Iterator[SingleAgentEpisode]:
        """Yield one episode per stage. The current policy must have sampled `rollout`."""
        logits, class_rewards = self.policy(rollout["observation"])[0], rollout["reward"]
        outputs = {key: rollout[key] for key in _EXTRA_KEYS if key in rollout} | {
            Columns.ACTION_DIST_INPUTS: logits,
            Columns.ACTION_LOGP: PlackettLuce(logits).logp(rollout["ranking"]),
        }
        rewards = (1 - self.settings.gamma) * compute_fair_mean(class_rewards, self.settings.alpha)
        boundaries = sorted({0, len(logits), *(rollout["cut"].nonzero()[:, 0] + 1).tolist()})
        inputs = np.dstack([rollout["observation"], get_previous_rewards(rollout)])
        next_inputs = np.dstack([rollout["next_observation"], class_rewards])
        for start, end in pairwise(boundaries):
            yield SingleAgentEpisode(
                id_=f"{id(rollout)}-{start}",
                observations=[*inputs[start:end], next_inputs[end - 1]],
                actions=list(rollout["ranking"][start:end].numpy()),
                rewards=rewards[start:end].tolist(),
                extra_model_outputs={key: [*outputs[key][start:end].numpy()] for key in outputs},
                len_lookback_buffer=0,
            ).to_numpy()
