"""Multi-Dis (Saporta et al., 2021): source-target and target-target discriminators."""

import numpy as np

from ...data.stage import Stage
from ...distributed.shards import gather_batch
from ...step import Step, StepResult
from ..base import Backward
from .advent import AdvEnt
from .discriminators import (
    compute_self_information,
    select_rows,
    sum_adversarial_losses,
    sum_discriminator_losses,
)


class MultiDis(AdvEnt):
    """AdvEnt with two adversaries per target, designed for a single stage with all targets."""

    def get_adversary_names(self, stage: Stage) -> list[str]:
        indices = range(len(stage.targets))
        return [f"{prefix}_{index}" for prefix in ("source", "others") for index in indices]

    def train_step(self, step: Step, backward: Backward) -> StepResult:
        source_output, source_maps = self.train_on_source(step, backward)
        target = step.batch["target"]
        output = self.student(self.get_target_images(step))
        maps, pairs = compute_self_information(output, target.images), []
        for domain in np.unique(domains := gather_batch(target.domains)):
            domain_maps = select_rows(maps, np.flatnonzero(domains == domain).tolist())
            pairs.append((self.get_adversary(f"source_{domain}"), source_maps, domain_maps))
            if other_rows := np.flatnonzero(domains != domain).tolist():
                adversary = self.get_adversary(f"others_{domain}")
                pairs.append((adversary, domain_maps, select_rows(maps, other_rows)))
        adversarial_loss = sum_adversarial_losses(pairs)
        losses, result = self.compute_target_losses(step, source_output, output, adversarial_loss)
        backward(losses)
        backward({"discriminator": sum_discriminator_losses(pairs)})
        return result
