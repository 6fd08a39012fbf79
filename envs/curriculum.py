"""The curriculum environment."""

import copy
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

from ..trainers.core.errors import InputError, make_unknown_name_error
from ..trainers.data.batches import to_rgb_pixels
from ..trainers.data.dataset import TrainingData, open_data
from ..trainers.data.frames import Frames
from ..trainers.models import Segmenter
from ..trainers.step import StepResult
from ..trainers.training.loss_meter import LossMeter
from ..trainers.training.networks import build_network
from ..trainers.training.source_trainer import SourceTrainer
from ..trainers.training.trainer import Trainer
from .action import Action
from .config import EnvConfig, build_env_config
from .episode_scores import compute_episode_scores
from .observation.layout import ObservationSpace
from .observer import Observer
from .ranking_space import RankingSpace
from .rewards import REWARDS

_IMPORTING_PID = os.getpid()


class CurriculumEnv(gymnasium.Env[np.ndarray, Action | np.ndarray | None]):
    """An episode adapts the source-trained network to every stage of `config`, in order.

    Observation: one row per class, with the layout of `Column`.
    Action: a class ranking, an `Action`, or `None` for uniformly sampled classes. It applies to the
        next `steps_per_decision` training steps.
    Reward: the mean of `info["vector_reward"]`, which is the config's `reward` for each class.
    Start: the source-trained network, before the first stage's first step.
    End: terminated after the last stage's last step; never truncated.

    `overrides` replace keys of `config`. If `data` is `None`, the config's data is opened and the
    last `info` has the validation scores. If `network` is `None`, one is trained on the source.
    `on_stage_end` is called after each stage has ended and before the next begins.
    `oracle_splits` are the `val` frames for `reward: oracle-iou`, if `data` is given.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space: ObservationSpace
    action_space: RankingSpace
    trainer: Trainer
    last_result: StepResult
    """The latest training step, even if it ended a stage; after `reset`, a forward pass."""

    def __init__(
        self,
        config: EnvConfig | Mapping[str, Any] | None = None,
        data: TrainingData | None = None,
        network: Segmenter | None = None,
        on_stage_end: Callable[[Trainer], None] | None = None,
        render_mode: str | None = None,
        oracle_splits: Mapping[str, Frames] | None = None,
        **overrides: Any,
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise make_unknown_name_error("render_mode", render_mode, self.metadata["render_modes"])
        # Asynchronous vector environments fork, and OpenMP's thread pool deadlocks in the child.
        if os.getpid() != _IMPORTING_PID:
            torch.set_num_threads(1)
        self.config = config = build_env_config(config, overrides)
        self.render_mode = render_mode
        self.on_stage_end = on_stage_end
        self._validation_splits: Mapping[str, Frames] = {}
        if data is None:
            data, scoring_data = open_data(config)
            self._validation_splits = scoring_data.targets
        self.data = data
        self._oracle_splits = oracle_splits or self._validation_splits
        if config.has_oracle_reward and not self._oracle_splits:
            raise InputError(f"reward '{config.reward.name}' needs `oracle_splits` with `data`")
        if network is None:
            network = build_network(config, pretrained=True)
            SourceTrainer(config, data, network).train_steps(config.source_steps)
        self.network = copy.deepcopy(network)
        self._source_weights = _WeightsFile(network)
        class_count, bounds = network.classes, REWARDS.get_class(config.reward.name).bounds
        self.observation_space = ObservationSpace(
            class_count, network.feature_width, len(config.state_columns)
        )
        self.action_space = RankingSpace(class_count)
        self.reward_space = Box(*bounds, (class_count,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode. `seed` determines the data order; `None` draws one from `np_random`."""
        super().reset(seed=seed)
        self._build_trainer(int(self.np_random.integers(2**31)) if seed is None else seed)
        self.last_result = self._begin_stage()
        return self.get_observation(), {"step": self.trainer.step}

    def step(
        self, action: Action | np.ndarray | None
    ) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not hasattr(self, "trainer") or self.trainer.finished:
            raise gymnasium.error.ResetNeeded("no episode is in progress; call reset()")
        trainer, action = self.trainer, Action.from_value(action)
        action.validate_fields(self.action_space)
        info = self._train_steps(action)
        rewards = self.observer.end_decision()
        info |= {"vector_reward": rewards, "step": trainer.step}
        info["stage_ended"] = trainer.stage_finished
        if trainer.stage_finished:
            trainer.end_stage()
            if self.on_stage_end:
                self.on_stage_end(trainer)
            if not trainer.finished:
                trainer.begin_stage()
                self._begin_stage()
            elif splits := self._validation_splits:
                info |= compute_episode_scores(trainer.get_model().predictor, splits)
        return self.get_observation(), float(rewards.mean()), trainer.finished, False, info

    def get_observation(self) -> np.ndarray:
        return self.observer.get_observation()

    def render(self) -> Any:
        """Return the first mixed crop of the latest step, as uint8 (H, W, 3)."""
        if not self.render_mode:
            return None
        result = self.last_result
        images = result.mix.images if result.mix else result.step.batch["target"].images
        return to_rgb_pixels(images[:1])[0]

    def state_dict(self) -> dict[str, Any]:
        state = {"trainer": self.trainer.state_dict(), **self.observer.state_dict()}
        return state | {"generator": self.np_random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore an episode in progress. No call to `reset` is needed."""
        self._build_trainer(seed=0)
        self.trainer.load_state_dict(state["trainer"])
        self.observer = Observer(self.config, self.trainer, self._oracle_splits)
        self.observer.load_state_dict(state)
        self.np_random.bit_generator.state = state["generator"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the read-only data, and rebuild the trainer, whose threads cannot be copied."""
        clone = memo[id(self)] = copy.copy(self)
        for name in ("network", "observation_space", "action_space", "reward_space", "_np_random"):
            setattr(clone, name, copy.deepcopy(getattr(self, name), memo))
        if hasattr(self, "trainer"):
            clone.load_state_dict(copy.deepcopy(self.state_dict()))
        return clone

    def _build_trainer(self, seed: int) -> None:
        self.network.load_state_dict(self._source_weights.load_weights())
        self.trainer = Trainer(self.config, self.data, self.network, seed)

    def _begin_stage(self) -> StepResult:
        self.observer = Observer(self.config, self.trainer, self._oracle_splits)
        return self.observer.begin_stage()

    def _train_steps(self, action: Action) -> dict[str, Any]:
        trainer, meter, pasted = self.trainer, LossMeter(), []
        ranking = None if action.ranking is None else action.ranking.astype(np.int64)
        remaining_steps = trainer.stage_step_count - trainer.stage_step
        for _ in range(min(self.config.steps_per_decision, remaining_steps)):
            self.last_result = result = trainer.train_step(ranking, action.weighting)
            self.observer.record_step(result)
            meter.add(result.losses)
            if result.mix:
                pasted.append(result.mix.pasted_pixels)
        if self.last_result.target is None:
            self.observer.state.record_step(trainer.forward_only(trainer.stage_step))
        pixel_counts = torch.cat(pasted or [torch.zeros(1, len(self.action_space))]).cpu().numpy()
        return {
            "losses": meter.compute_means(),
            "pasted": (pixel_counts > 0).mean(0),
            "paste_share": pixel_counts.mean(0) / result.step.batch["target"].labels[0].numel(),
        }


class _WeightsFile:
    """A network's weights in a temporary file, because only `reset` needs them in memory."""

    def __init__(self, network: Segmenter) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        torch.save(network.state_dict(), self.file)

    def load_weights(self) -> dict[str, torch.Tensor]:
        self.file.seek(0)
        return torch.load(self.file, "cpu", weights_only=True)
