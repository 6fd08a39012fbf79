"""Supervised training before the first target."""

from typing import Any

from ..acceleration.compilation import CompilePolicy
from ..core.registry import Choice
from ..core.settings import compute_digest
from ..data.class_sampling import ClassSampler
from ..data.dataset import TrainingData
from ..distributed.process_group import broadcast_action
from ..distributed.shards import use_shards
from ..methods import Context, SourceOnly
from ..models import Segmenter
from ..retention import Retention
from ..step import Step, StepResult
from .cached_features import attach_feature_cache
from .config import TrainerConfig
from .executor import StepExecutor
from .loss_meter import LossMeter
from .step_loader import PREFETCH_THREAD_COUNT, StepLoader
from .updater import Updater

_SOURCE_SETTINGS = {
    *("model", "seed", "crop", "precision"),
    *("source_steps", "source_batch_size", "source_optimizer"),
}
# Hashed only if set, so that source weights cached by format 2 keep their keys.
_OPTIONAL_SOURCE_SETTINGS = "balanced_source", "cache_features", "mirrored_frames"
_BALANCED_TEMPERATURE = 0.3


def compute_source_config_digest(config: TrainerConfig) -> str:
    """Hash the settings that determine source training."""
    keys = _SOURCE_SETTINGS | {key for key in _OPTIONAL_SOURCE_SETTINGS if getattr(config, key)}
    return compute_digest(config.model_dump(include=keys))


def compute_source_cache_key(config: TrainerConfig, data: TrainingData) -> str:
    """Hash the source training settings and the source files."""
    return compute_digest(
        compute_source_config_digest(config), data.source and data.source.get_fingerprint()
    )


class SourceTrainer:
    def __init__(self, config: TrainerConfig, data: TrainingData, network: Segmenter) -> None:
        self.config = config
        self.data = data = attach_feature_cache(config, data, network)
        self.network = network.eval()
        self.step = 0
        if config.recompute_activations:
            network.recompute_activations()
        retention = Retention(Choice(name="none"), network)
        context = Context(network, retention, config.class_set.names, lambda: network)
        method = SourceOnly(Choice(name="source-only"), context)
        method.dice = float(config.balanced_source)
        self.compile_policy = CompilePolicy(config.compile, network.mean.is_cuda)
        self.updater = Updater(method, config.source_optimizer, config.source_steps, False)
        self.executor = StepExecutor(config, self.updater, self.compile_policy)
        sampler = (
            ClassSampler(data.class_pixels) if config.balanced_source and data.source else None
        )
        shape = config.source_batch_size, config.crop_size
        self.loader = StepLoader(
            data.source, [], shape, network.mean.device, sampler, _BALANCED_TEMPERATURE
        )
        self._is_state_broadcast = False

    @property
    def finished(self) -> bool:
        return self.step >= self.config.source_steps

    def train_steps(self, step_count: int) -> dict[str, float]:
        """Run up to `step_count` steps, and return their mean losses."""
        meter = LossMeter()
        for _ in range(min(step_count, self.config.source_steps - self.step)):
            meter.add(self.train_step().losses)
        return meter.compute_means()

    @use_shards()
    def train_step(self) -> StepResult:
        broadcast_action(self, not self._is_state_broadcast)
        self._is_state_broadcast = True
        index, step_count = self.step, self.config.source_steps
        keys = [(self.config.seed, -1, index + i) for i in range(PREFETCH_THREAD_COUNT + 1)]
        self.loader.prefetch_batches(keys)
        step = Step(self.loader.get_batch(keys[0]), None, index, index / step_count, keys[0])
        self.step += 1
        return self.executor.run_step([step], step_count - index)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "network": self.network.state_dict(),
            "optimizer": self.updater.state_dict(),
            "compilation": self.compile_policy.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.network.load_state_dict(state["network"])
        self.updater.load_state_dict(state["optimizer"])
        self.compile_policy.load_state_dict(state.get("compilation", {}))
