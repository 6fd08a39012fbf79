"""Execution of a stage's steps under its plan, with fallbacks for speed-ups that fail."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..acceleration.compilation import CompilePolicy, DryStepResult
from ..acceleration.cuda_graphs import has_memory_headroom
from ..acceleration.patching import patch_attributes
from ..acceleration.plan import AppliedPlan, apply_execution_plan, create_execution_plan
from ..core.hardware import Hardware, configure_training_process
from ..models import Output, Segmenter
from ..step import Step, StepResult
from .config import TrainerConfig
from .updater import Updater

logger = logging.getLogger(__name__)


class StepExecutor:
    """Applies the plan at the stage's first step, and again only if the plan changes."""

    def __init__(self, config: TrainerConfig, updater: Updater, policy: CompilePolicy) -> None:
        self.updater, self.method, self.compile_policy = updater, updater.method, policy
        student = self.method.student
        self.plan = create_execution_plan(
            student, policy.enabled, config.cuda_graphs, config.batch_views
        )
        configure_training_process(Hardware(student.mean.device, self.plan.dtype))
        self._applied: AppliedPlan | None = None
        self._inference: AppliedPlan | None = None
        self._must_validate_graphs, self._use_inference_graphs = self.plan.cuda_graphs, True
        self._buffer_groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def run_step(self, micro_batches: Sequence[Step], remaining_steps: int) -> StepResult:
        """Apply the mean gradient of `micro_batches`, and return the last one's result."""
        step, policy = micro_batches[0], self.compile_policy
        policy.update_decision(partial(self.run_dry_step, step), remaining_steps)
        self.method.begin_step(step.index)
        if self._must_validate_graphs:
            self._validate_graphs(step)
        self._update_plan(compile=policy.enabled)
        result = self._compute_gradients_with_fallback(micro_batches)
        self.updater.apply_gradients(step.index)
        return result

    def run_dry_step(self, step: Step, compiled: bool) -> DryStepResult:
        """Compute the loss and the gradient of `step` without changing any training state."""
        self._update_plan(compile=compiled)
        self._save_buffers()
        try:
            losses = self._compute_gradients_with_fallback([step]).losses
            gradient = torch.cat([gradient.flatten() for gradient in self.updater.gradients])
        finally:
            self._discard_pass()
        return DryStepResult(float(sum(losses.values())), gradient)

    @torch.no_grad()
    def run_inference(self, network: Segmenter, images: Tensor) -> Output:
        """Run `network` between steps. Each new shape of `images` captures another CUDA graph."""
        if self.plan.cuda_graphs and self._use_inference_graphs and not self._must_validate_graphs:
            if self._inference is None:
                plan = replace(self.plan, low_precision_weights=False, compile=False)
                self._inference = apply_execution_plan(plan, self.method)
            try:
                with patch_attributes(self._inference.patches):
                    return network(images)
            except Exception as error:
                logger.info("CUDA graphs are disabled between steps: %.200r", error)
                self._use_inference_graphs, self._inference = False, None
        return network(images)

    def _compute_gradients(self, micro_batches: Sequence[Step]) -> StepResult:
        applied = self._applied = self._applied or apply_execution_plan(self.plan, self.method)
        applied.weights.copy_master_weights()
        with patch_attributes(applied.patches):
            for index, step in enumerate(micro_batches):
                for graphed_forward in applied.graphs:
                    graphed_forward.release_graphs()
                result = self.updater.accumulate_gradients(step, len(micro_batches))
                applied.weights.accumulate_master_gradients(overwrite=index == 0)
        return result

    def _compute_gradients_with_fallback(self, micro_batches: Sequence[Step]) -> StepResult:
        """Retry after an out-of-memory error: without batched views, then without CUDA graphs."""
        while (self.plan.batch_views or self.plan.cuda_graphs) and not self.plan.data_parallel:
            captures_graphs = self.plan.cuda_graphs and self._applied is None
            self._save_buffers()
            with suppress(torch.OutOfMemoryError):
                result = self._compute_gradients(micro_batches)
                if not captures_graphs or has_memory_headroom():
                    return result
            self._discard_pass()
            if self.plan.batch_views:
                self._update_plan(batch_views=False)
            else:
                self._disable_graphs("not enough GPU memory")
        return self._compute_gradients(micro_batches)

    def _validate_graphs(self, step: Step) -> None:
        """Disable CUDA graphs unless they reproduce the eager step; a custom network may not."""
        self._must_validate_graphs = False
        self._update_plan(cuda_graphs=False)
        expected = self.run_dry_step(step, False)
        self._update_plan(cuda_graphs=True)
        try:
            if not self.run_dry_step(step, self.compile_policy.enabled).is_close(expected):
                self._disable_graphs("the loss or gradient differs from the eager step's")
        except Exception as error:
            self._disable_graphs(f"capture failed with {error!r:.200}")

    def _disable_graphs(self, reason: str) -> None:
        logger.info("CUDA graphs are disabled: %s", reason)
        self._update_plan(cuda_graphs=False)
        self._inference = None

    def _update_plan(self, **changes: bool) -> None:
        if (plan := replace(self.plan, **changes)) != self.plan:  # type: ignore[arg-type]
            self.plan, self._applied = plan, None

    def _save_buffers(self) -> None:
        """Copy the networks' buffers, so that a discarded pass cannot change BatchNorm."""
        if not self._buffer_groups:
            buffers = list(nn.ModuleList([*self.method.networks(), self.method.modules]).buffers())
            # A GPU copies a group of one dtype in one kernel.
            for dtype in {buffer.dtype for buffer in buffers}:
                group = [buffer for buffer in buffers if buffer.dtype == dtype]
                self._buffer_groups.append((group, [torch.empty_like(b) for b in group]))
        for group, copies in self._buffer_groups:
            torch._foreach_copy_(copies, group)

    def _discard_pass(self) -> None:
        self.updater.zero_gradients()
        for group, copies in self._buffer_groups:
            torch._foreach_copy_(group, copies)
