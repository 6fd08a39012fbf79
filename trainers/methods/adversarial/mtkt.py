"""MTKT (Saporta et al., 2021): per-target specialist heads are distilled into a shared head."""

import numpy as np
import torch

from ...core.settings import Fraction
from ...data.stage import Stage
from ...distributed.shards import gather_batch
from ...models import Output, Segmenter
from ...models.copies import copy_with_shared_encoder
from ...step import Step, StepResult
from ..base import Backward
from ..parts.cross_entropy import cross_entropy
from .advent import AdvEnt, AdvEntSettings
from .discriminators import (
    compute_self_information,
    select_rows,
    sum_adversarial_losses,
    sum_discriminator_losses,
)
from .distillation import compute_kl_divergence


class MtktSettings(AdvEntSettings):
    transfer_start: Fraction = 1 / 6
    """The fraction of the stage after which distillation into the shared head starts."""


class Mtkt(AdvEnt):
    """Multi-target knowledge transfer, designed for a single stage that contains all targets."""

    settings: MtktSettings

    def get_adversary_names(self, stage: Stage) -> list[str]:
        return [f"source_{index}" for index in range(len(stage.targets))]

    def begin_stage(self, stage: Stage) -> None:
        super().begin_stage(stage)
        self.specialists = [copy_with_shared_encoder(self.student) for _ in stage.targets]
        self.modules["specialists"] = torch.nn.ModuleList(self.specialists)

    def learners(self) -> list[Segmenter]:
        return [self.student, *self.specialists]

    def train_step(self, step: Step, backward: Backward) -> StepResult:
        source, target = step.batch["source"], step.batch["target"]
        encoding = self.student.encode(source.images)
        source_outputs = [specialist.decode(encoding) for specialist in self.specialists]
        source_losses = [cross_entropy(output, source.labels) for output in source_outputs]
        backward({"source": torch.stack(source_losses).sum()})

        encoding = self.student.encode(self.get_target_images(step))
        shared_output, transfer_losses, pairs = self.student.decode(encoding), [], []
        for domain in np.unique(domains := gather_batch(target.domains)):
            rows = np.flatnonzero(domains == domain).tolist()
            output = self.specialists[domain].decode(encoding)
            outputs = _select_images(output, rows), _select_images(shared_output, rows)
            transfer_losses.append(compute_kl_divergence(*outputs))
            with torch.no_grad():
                source_maps = compute_self_information(source_outputs[domain], source.images)
            maps = select_rows(compute_self_information(output, target.images), rows)
            pairs.append((self.get_adversary(f"source_{domain}"), source_maps, maps))
        loss = sum_adversarial_losses(pairs) / 2
        losses, result = self.compute_target_losses(step, source_outputs[0], shared_output, loss)
        if step.progress >= self.settings.transfer_start:
            losses["transfer"] = torch.stack(transfer_losses).sum()
        backward(losses)
        backward({"discriminator": sum_discriminator_losses(pairs)})
        return result


def _select_images(output: Output, rows: list[int]) -> Output:
    heads = (
        head._replace(logits=select_rows([head.logits], rows)[0]) for head in output.loss_inputs
    )
    return output._replace(weighted_logits=tuple(heads))
