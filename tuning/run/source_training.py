"""Source training, cached for all runs with the same source settings and initial weights."""

import shutil
from collections.abc import Callable
from pathlib import Path

from ...trainers.core.registry import Choice
from ...trainers.data.dataset import TrainingData
from ...trainers.data.token_frames import TokenFrames
from ...trainers.model import Model
from ...trainers.models import Segmenter
from ...trainers.training.networks import build_network
from ...trainers.training.source_trainer import SourceTrainer, compute_source_cache_key
from ..config import RunConfig
from ..storage.checkpoints import CheckpointStore
from ..storage.guards import lock_directory
from ..storage.identity import RunIdentity, compute_identity
from ..storage.inputs import validate_files
from ..storage.migration import migrate_source_cache
from ..storage.run_directory import CACHE_DIRECTORY
from ..storage.working_copy import publish_changes

_STEPS_PER_REPORT = 5


def load_or_train_source_network(
    config: RunConfig,
    data: TrainingData,
    cache_directory: Path,
    report_losses: Callable[[int, dict[str, float]], None],
    identity: RunIdentity | None = None,
) -> tuple[Segmenter, list[int]]:
    """Return the source-trained network and the steps at which its training was resumed.

    The first caller trains the network and calls `report_losses` with each step and its losses.
    Concurrent callers block until the weights are cached.
    """
    if not config.source_steps:
        return build_network(config, pretrained=True), []
    # Identify the network by its weights and code instead of its paths.
    identity = identity or compute_identity(config)
    model_key = identity.compute_section_key("model") + identity.compute_section_key("start")
    keyed_config = config.model_copy(update={"model": Choice(name=model_key)})
    directory = cache_directory / "source" / compute_source_cache_key(keyed_config, data)
    if cache_directory.name == CACHE_DIRECTORY:
        migrate_source_cache(directory)
    weights_file = directory / "model.safetensors"
    with lock_directory(directory, timeout_seconds=-1):
        if weights_file.exists():
            model = Model.load(weights_file, config.device, config.precision, config.model)
            return model.network, []
        checkpoints = CheckpointStore(directory / "checkpoints", config)
        network, resumed_from = _train_on_source(config, identity, data, checkpoints, report_losses)
        Model(network, config.classes, config.image_width).save(weights_file)
        shutil.rmtree(checkpoints.directory, ignore_errors=True)
    return network, resumed_from


def _train_on_source(
    config: RunConfig,
    identity: RunIdentity,
    data: TrainingData,
    checkpoints: CheckpointStore,
    report_losses: Callable[[int, dict[str, float]], None],
) -> tuple[Segmenter, list[int]]:
    state = checkpoints.load_latest()
    trainer = SourceTrainer(config, data, build_network(config, pretrained=state is None))
    validate_files(config, identity.fingerprints, "model", "start")
    resumed_from = []
    if state:
        trainer.load_state_dict(state["trainer"])
        resumed_from = [*state["resumed_from"], trainer.step]
    # Cache misses would distort the ETA. A source with more frames than crops is encoded lazily.
    source, crop_count = trainer.data.source, config.source_steps * config.source_batch_size
    if isinstance(source, TokenFrames) and len(source) <= crop_count:
        source.fill_cache("Encoding source")
    checkpoints.reset_interval(trainer.step)
    steps = min(_STEPS_PER_REPORT, checkpoints.interval_steps)
    while not trainer.finished:
        losses = trainer.train_steps(steps)
        report_losses(trainer.step, losses)
        if checkpoints.is_due(trainer.step, trainer.step + steps):
            state = {"trainer": trainer.state_dict(), "resumed_from": resumed_from}
            checkpoints.save_state(trainer.step, state)
            publish_changes(checkpoints.output.path)
    return trainer.network, resumed_from
