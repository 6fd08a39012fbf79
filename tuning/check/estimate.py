"""An estimate of the time, memory and disk space of a run, from a few timed steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import torch

from ...trainers.data.batches import PREVIEW_SIZE, to_image_tensor
from ...trainers.data.dataset import ScoringData, TrainingData
from ...trainers.data.frames import Frames
from ...trainers.model import Model
from ...trainers.models import Segmenter
from ...trainers.training.networks import build_network
from ...trainers.training.source_trainer import SourceTrainer
from ...trainers.training.trainer import Trainer
from ..config import RunConfig
from .evaluation import estimate_scoring_seconds, estimate_verdict
from .timing import measure_seconds

_TIMED_STEPS = 3
# The end of a stage costs as much as a few dozen steps, and is slow to time with a large network.
_LONG_STAGE_STEPS = 200
_RETAINED_CHECKPOINT_COUNT = 2
# Typical sizes of a stage's TensorBoard events, and of one target's scores and preview.
_BYTES_PER_STAGE, _BYTES_PER_SCORE = 100_000, 1_500


class CostEstimate(NamedTuple):
    encoding_seconds: float
    """The time to fill an empty feature cache."""
    source_seconds: float
    adaptation_seconds: float
    scoring_seconds: float
    verdict_seconds: float
    memory_bytes: int
    """The memory in use on the training device."""
    run_disk_bytes: int
    """The peak size of the run directory, without its cache."""
    cache_disk_bytes: int
    feature_disk_bytes: int


def estimate_cost(config: RunConfig, training: TrainingData, scoring: ScoringData) -> CostEstimate:
    network, timed_data = build_network(config, pretrained=True), training
    encoding_seconds, feature_bytes = 0.0, 0
    if config.cache_features:
        encoding_seconds, feature_bytes = _estimate_encoding(config, network, scoring)
        timed_data = _repeat_first_frames(training)
    source_seconds = _estimate_source_training(config, timed_data, network)
    # The guide may not be trained yet.
    update = {"steps": 10 * _TIMED_STEPS, "stages": config.schedule[:1] * 2, "guide": None}
    trainer = Trainer(config.model_copy(update=update), timed_data, network, config.seed)
    model, step_seconds, stage_seconds = _measure_stages(config, trainer)

    stage_count, step_counts = len(config.schedule), config.stage_steps
    # A score within a stage builds the experts, as the end of the stage does.
    period = config.eval_every if scoring.targets else None
    interim_count = sum((count - 1) // period for count in step_counts) if period else 0
    row_count = 1 + stage_count + interim_count
    training_seconds = step_seconds[0] * step_counts[0] + step_seconds[-1] * sum(step_counts[1:])
    row_seconds = estimate_scoring_seconds(model.predictor, scoring)
    verdict_seconds, verdict_bytes = estimate_verdict(model, training)
    log_bytes = stage_count * _BYTES_PER_STAGE + row_count * len(config.targets) * _BYTES_PER_SCORE
    on_gpu = network.mean.is_cuda
    return CostEstimate(
        encoding_seconds,
        source_seconds,
        training_seconds + stage_count * stage_seconds,
        row_count * row_seconds + interim_count * stage_seconds,
        verdict_seconds,
        torch.cuda.max_memory_reserved() if on_gpu else psutil.Process().memory_info().rss,
        log_bytes + _estimate_peak_bytes(trainer, model, stage_count, verdict_bytes),
        sum(len(frames) * _count_frame_bytes(frames) for frames, _ in scoring.scans.values()),
        feature_bytes,
    )


def _estimate_source_training(config: RunConfig, data: TrainingData, network: Segmenter) -> float:
    if not config.source_steps:
        return 0.0
    source_config = config.model_copy(update={"source_steps": config.source_steps + _TIMED_STEPS})
    trainer = SourceTrainer(source_config, data, network)
    return config.source_steps * measure_seconds(lambda: trainer.train_steps(1), _TIMED_STEPS)


def _measure_stages(config: RunConfig, trainer: Trainer) -> tuple[Model, list[float], float]:
    """Return a model, the seconds per step of up to two stages, and those between two stages."""

    def run_step() -> list[float]:
        return [loss.item() for loss in trainer.train_step(None).losses.values()]

    def advance_stage() -> None:
        trainer.end_stage()
        trainer.begin_stage()

    # Export the model before any step: within a stage, retention would have to build experts.
    model, stage_seconds = trainer.get_model(), 0.0
    step_seconds = [measure_seconds(run_step, _TIMED_STEPS)]
    has_later_stages = len(config.schedule) > 1
    if has_later_stages or config.stage_steps[0] < _LONG_STAGE_STEPS:
        stage_seconds = measure_seconds(advance_stage, warm_up=False)
        model = trainer.get_model()
    if has_later_stages:
        step_seconds.append(measure_seconds(run_step, _TIMED_STEPS))
    return model, step_seconds, stage_seconds


def _estimate_peak_bytes(
    trainer: Trainer, model: Model, stage_count: int, verdict_bytes: int
) -> int:
    """Return the peak size of the checkpoints, the two model files and the verdict."""
    network_bytes = _count_tensor_bytes(model.network.state_dict())
    retention_bytes = _count_tensor_bytes(model.memory)
    expert_bytes = retention_bytes // (1 + len(trainer.earlier_domains))
    growth_bytes = (stage_count - 1) * expert_bytes if "experts" in model.memory else 0
    checkpoint_bytes = _count_tensor_bytes(trainer.state_dict()) + growth_bytes
    result_bytes = network_bytes + retention_bytes + growth_bytes + verdict_bytes
    # Another checkpoint or the results are written before a retained checkpoint is deleted.
    retained_bytes = network_bytes + _RETAINED_CHECKPOINT_COUNT * checkpoint_bytes
    return retained_bytes + max(checkpoint_bytes, result_bytes)


def _estimate_encoding(
    config: RunConfig, network: Segmenter, scoring: ScoringData
) -> tuple[float, int]:
    """Return the seconds and the disk space that the tokens of all splits take."""
    seconds, size = 0.0, 0
    for split_id, (frames, _) in scoring.scans.items():
        view_count = len(frames) + (
            0 if split_id.is_val else min(len(frames), config.mirrored_frames)
        )
        image = to_image_tensor(frames[0].image[None], network.mean.device)
        tokens = network.encoder(image)
        seconds += view_count * measure_seconds(lambda x=image: network.encoder(x).cpu())  # type: ignore[misc]
        # Two bytes for each float16 channel, including those of the thumbnail.
        size += view_count * 2 * (tokens.shape[1] + 3 * PREVIEW_SIZE**2) * tokens[0, 0].numel()
    return seconds, min(size, int(config.feature_cache_gib * 2**30))


def _repeat_first_frames(data: TrainingData) -> TrainingData:
    """Fill each split with its first frame, so that the timed steps read from the feature cache."""

    def repeat_first_frame(frames: Frames) -> Frames:
        return replace(frames, entries=frames.entries[:1] * len(frames))

    return replace(
        data,
        source=data.source and repeat_first_frame(data.source),
        targets={name: repeat_first_frame(frames) for name, frames in data.targets.items()},
    )


def _count_frame_bytes(frames: Frames) -> int:
    return sum(array.nbytes for array in frames[0] if array is not None)


def _count_tensor_bytes(state: Any) -> int:
    return sum(_iter_tensor_sizes(state, set()))


def _iter_tensor_sizes(state: Any, visited: set[int]) -> Iterator[int]:
    if isinstance(state, torch.Tensor) and state.data_ptr() not in visited:
        visited.add(state.data_ptr())
        yield state.nbytes
    elif isinstance(state, dict | list | tuple):
        for child in state.values() if isinstance(state, dict) else state:
            yield from _iter_tensor_sizes(child, visited)
