"""The backward pass and the optimiser step."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..core.seeding import seed_torch_rng
from ..distributed.process_group import get_rank, is_data_parallel
from ..methods import Method
from ..models.norms import freeze_running_stats, get_batch_norms
from ..step import Step, StepResult
from .optimizer import (
    OptimizerSettings,
    build_optimizer,
    compute_learning_rate_factor,
    load_optimizer_state,
    scale_learning_rate,
)

# With PyTorch's default of 2¹⁶, the first steps of every stage would overflow and be skipped.
_INITIAL_LOSS_SCALE = 2.0**10


class Updater:
    """The optimisers and the loss scaler of one stage of `step_count` steps."""

    def __init__(
        self, method: Method, settings: OptimizerSettings, step_count: int, freeze_norms: bool
    ) -> None:
        self.method, self.settings = method, settings
        self.step_count, self.freeze_norms = step_count, freeze_norms
        self.optimizers = [build_optimizer(method.learners(), settings), *method.new_optimizers()]
        student = method.student.eval()
        is_float16 = student.compute_dtype == torch.float16
        self.scaler = torch.amp.GradScaler(
            student.mean.device.type, _INITIAL_LOSS_SCALE, enabled=is_float16
        )
        # Allocated once: gradients allocated between activations would fragment the heap.
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.gradients = [torch.zeros_like(parameter) for parameter in self.parameters]
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient

    @cached_property
    def _ddp(self) -> nn.Module:
        """DDP on the bare parameters. On a network it would allow one backward per forward pass."""
        module = nn.Identity()
        module.weights = nn.ParameterList(self.parameters)
        return nn.parallel.DistributedDataParallel(module)

    def accumulate_gradients(self, step: Step, micro_batch_count: int) -> StepResult:
        """Run the method on one micro-batch, and add its gradient divided by the count."""
        student, detached_losses = self.method.student, {}

        def run_backward(losses: dict[str, Tensor]) -> None:
            first, *others = losses.values()
            # Activation checkpointing repeats the forward pass, which must not update BatchNorm.
            with freeze_running_stats(student) if student.uses_checkpointing else nullcontext():
                self.scaler.scale(sum(others, first) / micro_batch_count).backward()
            detached_losses.update({name: loss.detach() for name, loss in losses.items()})

        # Traversing a large network takes milliseconds, so the mode is set only if it has changed.
        if not student.training:
            for network in self.method.learners():
                for norm in get_batch_norms(network.train()):
                    norm.train(not self.freeze_norms)
        seed_name = f"dropout of rank {get_rank()}" if get_rank() else "dropout"
        with seed_torch_rng(*step.seed_key, seed_name, device=student.mean.device):
            return self.method.train_step(step, run_backward)._replace(losses=detached_losses)

    def apply_gradients(self, step_index: int) -> None:
        if is_data_parallel():
            # Backpropagating zeros makes DDP average the accumulated gradients, once per step.
            zero = self.gradients[0].new_zeros(())
            outputs = self._ddp([p for p in self.parameters if p.requires_grad])
            torch.autograd.backward(outputs, [zero.expand_as(output) for output in outputs])
        factor = compute_learning_rate_factor(step_index, self.step_count, self.settings)
        for optimizer in self.optimizers:
            scale_learning_rate(optimizer, factor)
            self.scaler.step(optimizer)
        self.scaler.update()
        self.zero_gradients()

    def zero_gradients(self) -> None:
        torch._foreach_zero_(self.gradients)

    def state_dict(self) -> dict[str, Any]:
        # The hyperparameters come from the config, so only the moments are stored.
        optimizers = [{"state": optimizer.state_dict()["state"]} for optimizer in self.optimizers]
        return {"optimizers": optimizers, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            load_optimizer_state(optimizer, optimizer_state)
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
