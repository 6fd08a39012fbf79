"""Training on a data-parallel rank above 0, which needs no file that rank 0 writes."""

import gc
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from ...trainers.data.dataset import open_data
from ...trainers.distributed.process_group import broadcast_object
from ...trainers.methods import METHODS
from ...trainers.training.networks import build_network
from ..config import RunConfig


def run_replica(config: RunConfig, cache_directory: Path) -> bytes | None:
    """Train each step that rank 0 trains. If `config` is a guide's, return its model file."""
    with NamedTemporaryFile(suffix=".safetensors") as file:
        if isinstance(guide := config.guide, RunConfig):
            guide = guide.model_copy(update={"device": config.device})
            if not (model_bytes := run_replica(guide, cache_directory)):
                return None
            Path(file.name).write_bytes(model_bytes)
            config = config.model_copy(update={"guide": file.name, "guide_model": guide.model})
        while isinstance(message := broadcast_object(None), tuple):
            action, replica = message
            if replica:
                # The previous trainer is in reference cycles; free its networks first.
                trainer: Any = None
                gc.collect()
                trainer_class, method, optimizer, state = replica
                settings = {"method": METHODS.parse_settings(method), "optimizer": optimizer}
                config = config.model_copy(update=settings)
                data, _ = open_data(config, cache_directory / "frames")
                trainer = trainer_class(config, data, build_network(config, pretrained=False))
                trainer.load_state_dict(state)
            trainer.train_step(*action)
    return message
