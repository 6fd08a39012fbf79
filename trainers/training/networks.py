"""Construction of the network that a run starts from."""

import copy
from dataclasses import replace

import torch
from torch.utils._pytree import tree_map_only

from ..core.fingerprints import compute_file_digests
from ..core.hardware import select_hardware
from ..core.registry import Choice
from ..core.seeding import seed_torch_rng
from ..core.settings import compute_digest
from ..inference.predictor import GENERAL_EXPERT
from ..model import Model
from ..models import MODELS, Segmenter
from ..models.importers.files import list_model_files
from .config import TrainerConfig

_model_cache: dict[str, Model] = {}
"""The last `start` model, on the CPU. Validation, the student and the retention each load it."""


def build_network(config: TrainerConfig, pretrained: bool) -> Segmenter:
    """Return the general network of `config.start` if set, and otherwise a new network."""
    if not config.start:
        return initialize_network(config, config.model, pretrained)
    model = load_initial_model(config)
    model.network.load_state_dict(model.predictor.build_expert_network(GENERAL_EXPERT).state_dict())
    return model.network


def initialize_network(config: TrainerConfig, model: Choice, pretrained: bool) -> Segmenter:
    if config.cache_features and model.name != "frozen":
        model = MODELS.parse_settings({"name": "frozen", "network": model})
    with seed_torch_rng(config.seed, "initial weights"):
        network = MODELS.build_network(model, len(config.class_set), pretrained)
    return network.to_hardware(select_hardware(config.device, config.precision))


def load_initial_model(config: TrainerConfig) -> Model:
    """Return a copy of `config.start`, remapped to `config.classes` and on `config.device`."""
    assert config.start
    key = compute_digest(compute_weights_digest(config.start), config.model.model_dump())
    with seed_torch_rng(config.seed, "initial weights"):
        if key not in _model_cache:
            clear_model_cache()
            _model_cache[key] = Model.load(
                config.start, "cpu", "float32", expected_model=config.model
            )
    hardware, stored = select_hardware(config.device, config.precision), _model_cache[key]
    network = copy.deepcopy(stored.network).to_hardware(hardware)
    memory = tree_map_only(torch.Tensor, lambda t: t.to(hardware.device, copy=True), stored.memory)
    with seed_torch_rng(config.seed, "new classes"):
        return replace(stored, network=network, memory=memory).remap_classes(config.classes)


def clear_model_cache() -> None:
    _model_cache.clear()


def compute_weights_digest(location: str, is_encoder: bool = False) -> str:
    """Hash the weights at `location` and the sidecar files that describe the network."""
    return compute_digest(compute_file_digests(list_model_files(location, is_encoder)))
