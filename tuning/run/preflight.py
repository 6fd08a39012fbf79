"""Validation of the data and the components before training starts."""

import logging
from collections.abc import Iterable
from pathlib import Path

import torch

from ...agents import make_agent
from ...agents.controls import RunContext
from ...envs.observation.layout import make_observation_space
from ...trainers.core.errors import InputError
from ...trainers.core.settings import compute_digest
from ...trainers.data.config import DataConfig
from ...trainers.data.dataset import ScoringData, TrainingData, open_data
from ...trainers.methods import METHODS, Context
from ...trainers.models.label_convention import validate_label_convention
from ...trainers.retention import RETENTIONS, Retention
from ...trainers.training.guide import open_guide
from ...trainers.training.networks import build_network, load_initial_model
from ..config import RunConfig
from ..storage.finished_runs import read_finished_runs
from .divergence import MAX_PROBE_SIZE

_DATA_KEYS = set(DataConfig.model_fields)
_COMPONENT_KEYS = {
    *("model", "start", "guide", "crop", "classes"),
    *("method", "retention", "agent", "reward", "state_columns"),
}

logger = logging.getLogger(__name__)


def run_preflight(
    configs: Iterable[RunConfig], cache_directory: Path, validate_components: bool = True
) -> None:
    """Decode all data and, if `validate_components`, build each model and run it once."""
    configs = list(configs)
    configs += [config.guide for config in configs if isinstance(config.guide, RunConfig)]
    if validate_components:
        for config in _deduplicate_configs(configs, _DATA_KEYS | {"start"}):
            _validate_mask_numbering(config)
    warnings = []
    for config in _deduplicate_configs(configs, _DATA_KEYS | {"method", "reward"}):
        warnings += collect_data_warnings(config, *open_data(config, cache_directory / "frames"))
    for config in _deduplicate_configs(configs, _COMPONENT_KEYS) if validate_components else ():
        _validate_initial_model(config)
        _validate_components(config.model_copy(update={"device": "cpu", "precision": "float32"}))
    for warning in dict.fromkeys(warnings):
        logger.warning("warning: %s", warning)


def collect_data_warnings(
    config: RunConfig, training: TrainingData, scoring: ScoringData
) -> list[str]:
    """List the data problems that do not stop a run but affect the meaning of its scores."""
    warnings = [*scoring.skipped_file_warnings, *scoring.overlaps]
    frequencies = (split.sampler.frequencies for split in training.labelled.values())
    totals = sum(frequencies, training.class_pixels.sum(0))
    pixel_counts = zip(config.class_set.names, totals, strict=True)
    if training.source and (absent := [name for name, count in pixel_counts if not count]):
        warnings.append(f"no source label has {', '.join(absent)}; training skips those classes")
    return warnings


def _deduplicate_configs(configs: list[RunConfig], keys: set[str]) -> Iterable[RunConfig]:
    return {compute_digest(config.model_dump(include=keys)): config for config in configs}.values()


def _validate_mask_numbering(config: RunConfig) -> None:
    if config.start:
        model = load_initial_model(config.model_copy(update={"device": "cpu"}))
        for _, split, role, _ in config.list_splits().values():
            if role in ("labelled", "scored"):
                validate_label_convention(model.label_convention, split)


def _validate_initial_model(config: RunConfig) -> None:
    if not config.start:
        return
    initial_model = load_initial_model(config.model_copy(update={"device": "cpu"}))
    retention_class = RETENTIONS.get_class(config.retention.name)
    keeps_experts = issubclass(retention_class, RETENTIONS.get_class("squall"))
    if "experts" in initial_model.memory and not keeps_experts:
        raise InputError(
            f"start: the model has experts for {', '.join(initial_model.weathers)}, which "
            f"retention '{config.retention.name}' would drop; use `retention: squall`, or "
            "start from the run's unadapted.safetensors"
        )
    if config.new_classes:
        names, steps = ", ".join(config.new_classes), config.source_steps
        logger.info("Classes that `start` lacks: %s. Training %d source steps first", names, steps)


def _validate_components(config: RunConfig) -> None:
    network = build_network(config, pretrained=True).eval()
    for guide in (config.guide, getattr(config.reward, "guide", None)):
        if isinstance(guide, str):
            open_guide(guide, config).load()
    retention = Retention(config.retention, network)
    context = Context(network, retention, config.class_set.names, lambda: network)
    METHODS.get_class(config.method.name)(config.method, context)
    space = make_observation_space(network.classes, network.feature_width, config.state_columns)
    make_agent(config.agent, space, config.seed, RunContext(read_finished_runs))
    size = (min(length, MAX_PROBE_SIZE) for length in config.crop_size)
    try:
        with torch.no_grad():
            network(torch.zeros(1, 3, *size))
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"model '{config.model.name}' cannot take a crop of {config.crop}: {error}"
        ) from error
