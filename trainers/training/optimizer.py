"""AdamW or SGD with linear warm-up and polynomial decay. Each stage has a new optimiser."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from ..core.settings import Fraction, Settings
from ..models import Segmenter

_MOMENTUM = 0.9


class OptimizerSettings(Settings):
    algorithm: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 6e-5
    """The peak learning rate of the encoder."""
    decoder_factor: PositiveFloat = 10.0
    weight_decay: NonNegativeFloat = 0.01
    warmup: Fraction = 0.0375
    """The warm-up length as a fraction of the stage."""
    power: PositiveFloat = 1.0
    horizon: float = Field(default=1.0, ge=1)
    """The number of stage lengths after which the learning rate would reach zero."""


def build_optimizer(
    networks: Sequence[Segmenter], settings: OptimizerSettings
) -> torch.optim.Optimizer:
    """Build one optimiser for `networks` that share an encoder. Only matrices have decay."""
    encoder_parameters = set(networks[0].encoder.parameters())
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for parameter in torch.nn.ModuleList(networks).parameters():
        if parameter.requires_grad:
            factor = 1.0 if parameter in encoder_parameters else settings.decoder_factor
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((factor, decay), []).append(parameter)
    options = [
        {"params": parameters, "lr": settings.learning_rate * factor, "weight_decay": decay}
        for (factor, decay), parameters in groups.items()
    ]
    if settings.algorithm == "sgd":
        return torch.optim.SGD(options, momentum=_MOMENTUM, foreach=True)
    return torch.optim.AdamW(options, fused=True)


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Restore the moments, but keep the hyperparameters, which a schedule may have changed."""
    optimizer.load_state_dict(state | {"param_groups": optimizer.state_dict()["param_groups"]})


def compute_learning_rate_factor(
    step_index: int, step_count: int, settings: OptimizerSettings
) -> float:
    """Return the fraction of the peak learning rate at `step_index`."""
    decay = (1 - step_index / (step_count * settings.horizon)) ** settings.power
    return decay * min(1.0, (step_index + 1) / max(1.0, settings.warmup * step_count))


def scale_learning_rate(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * factor
