"""The interface between the trainer and a method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.registry import Choice
from ..data.stage import Stage
from ..models import Segmenter
from ..retention import Retention
from ..step import Step, StepResult
from .parts.guide import Guide

Losses = dict[str, Tensor]
Backward = Callable[[Losses], None]
"""Accumulate the gradients of one graph's named losses, free the graph and log the losses."""


@dataclass(frozen=True)
class Context:
    student: Segmenter
    retention: Retention
    class_names: tuple[str, ...]
    build_pretrained_network: Callable[[], Segmenter]
    """A factory for the network with its pretrained backbone weights."""
    class_frequencies: np.ndarray | None = None
    """(C,): each class's fraction of the labelled source pixels; `None` without a source."""
    guide: Guide | None = None


class Method:
    """The base class of methods. A method computes losses; the trainer runs the optimiser."""

    settings: Choice
    inputs: ClassVar[tuple[str, ...]] = ("source", "target")
    """The required crops: `source`, `target`, or the `reference` crops of the target."""
    mixes: ClassVar[bool] = False
    """Whether the method pastes classes in the order of an agent's ranking."""
    uses_labelled_frames: ClassVar[bool] = False
    """Whether the method trains on `step.batch["labelled"]`, if the stage has such frames."""
    compilable_methods: ClassVar[tuple[str, ...]] = ()
    """The names of the methods that are pure tensor code, for `torch.compile`."""
    batch_views = False
    """Whether to encode all views in one pass: more memory, fewer kernels. Set by the trainer."""

    def __init__(self, settings: Choice, context: Context) -> None:
        if type(self).train_step is Method.train_step:
            raise InputError(f"method '{settings.name}' must define train_step(step, backward)")
        self.settings = settings
        self.context = context
        self.student, self.retention = context.student, context.retention
        self.modules = nn.ModuleDict()
        """The method's additional networks, which are saved in checkpoints."""

    @classmethod
    def get_inputs(cls, settings: Any) -> tuple[str, ...]:
        """Return the crops that the method requires under `settings`."""
        return cls.inputs

    @property
    def teacher(self) -> Segmenter:
        """The network that is passed to `Retention.end_stage`."""
        return self.student

    @property
    def rare_class_temperature(self) -> float | None:
        """The temperature of rare-class sampling. `None` samples source images uniformly."""
        return None

    @property
    def recalibrates_without_source(self) -> bool:
        """Whether BatchNorm recalibration replaces `train_step` in a source-free stage."""
        return False

    @property
    def logit_offsets(self) -> Tensor:
        """(C,): offsets added to the logits of the adapted model's predictions."""
        return self.student.mean.new_zeros(self.student.classes)

    def networks(self) -> list[Segmenter]:
        """Return every network that a step runs, for acceleration and data parallelism."""
        segmenters = (module for module in self.modules.modules() if isinstance(module, Segmenter))
        return [self.student, *segmenters]

    def learners(self) -> list[Segmenter]:
        """Return the networks that the student's optimiser trains."""
        return [self.student]

    def new_optimizers(self) -> list[torch.optim.Optimizer]:
        """Create optimisers for other modules. The trainer schedules, steps and saves them."""
        return []

    def begin_stage(self, stage: Stage) -> None:
        """Build the modules of `stage`. On resume, this runs before `load_state_dict`."""

    def begin_step(self, number: int) -> None:
        """Prepare optimiser step `number`; called once, whatever `accumulated_batches` is."""

    def train_step(self, step: Step, backward: Backward) -> StepResult:
        """Compute the losses of `step`, and pass each graph's losses to `backward`.

        Calling `backward` before building the next graph reduces peak memory.
        """
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return self.modules.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.modules.load_state_dict(state)
