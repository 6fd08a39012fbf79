"""The decision whether a run uses `torch.compile`."""

import logging
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..distributed.process_group import is_data_parallel

# The trial takes minutes, and on a CPU compilation is seldom faster.
_MIN_GPU_RUN_SECONDS, _MIN_CPU_RUN_SECONDS = 1200, 4 * 3600
_OBSERVED_STEP_COUNT, _WARM_UP_PASS_COUNT, _TIMED_PASS_COUNT = 4, 2, 2
_MIN_COSINE_SIMILARITY, _LOSS_TOLERANCE = 0.99, 0.02

logger = logging.getLogger(__name__)


class DryStepResult(NamedTuple):
    """The total loss and the flattened gradient of a step that was not applied."""

    loss: float
    gradient: Tensor

    def is_close(self, expected: DryStepResult) -> bool:
        cosine = torch.cosine_similarity(self.gradient, expected.gradient, 0)
        is_loss_close = abs(self.loss - expected.loss) <= _LOSS_TOLERANCE * abs(expected.loss)
        return is_loss_close and bool(cosine >= _MIN_COSINE_SIMILARITY)


DryStep = Callable[[bool], DryStepResult]
"""Runs a dry step, compiled if the argument is true."""


class CompilePolicy:
    """One run's `compile` setting. `auto` is resolved after a few eager steps have been timed."""

    def __init__(self, setting: bool | Literal["auto"], on_gpu: bool) -> None:
        self.setting = setting
        self.min_run_seconds = _MIN_GPU_RUN_SECONDS if on_gpu else _MIN_CPU_RUN_SECONDS
        self.enabled = setting is True
        self.reason = "" if setting == "auto" else "set by the config"
        self._timestamps: list[float] = []

    def __str__(self) -> str:
        state = "on" if self.enabled else "off"
        return f"torch.compile is {state}: {self.reason or 'not yet decided'}"

    def update_decision(self, run_dry_step: DryStep, remaining_steps: int) -> None:
        """Record the start of a step, and resolve `auto` once enough steps have been timed."""
        if self.reason:
            return
        self._timestamps.append(perf_counter())
        if len(self._timestamps) <= _OBSERVED_STEP_COUNT:
            return
        step_seconds = min(end - start for start, end in pairwise(self._timestamps))
        if step_seconds * remaining_steps < self.min_run_seconds:
            self.reason = "the run is too short to amortise compilation"
        elif is_data_parallel():
            self.reason = "`compile: auto` does not benchmark data-parallel runs"
        else:
            logger.info("Benchmarking torch.compile, which can take minutes")
            self.enabled, self.reason = _benchmark_compilation(run_dry_step, remaining_steps)
        logger.info("%s", self)

    def state_dict(self) -> dict[str, Any]:
        state = {"mode": "compiled" if self.enabled else "eager", "reason": self.reason}
        return state if self.setting == "auto" and self.reason else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.setting == "auto":
            self.enabled, self.reason = state["mode"] == "compiled", state["reason"]


def _benchmark_compilation(run_dry_step: DryStep, remaining_steps: int) -> tuple[bool, str]:
    """Return whether compilation shortens the remaining steps, and the reason."""
    expected = run_dry_step(False)
    eager_seconds = _time_dry_step(run_dry_step, False)
    start_time = perf_counter()
    try:
        if not all(run_dry_step(True).is_close(expected) for _ in range(_WARM_UP_PASS_COUNT)):
            return False, "the compiled step's loss or gradient differs from the eager step's"
    # A missing compiler, an old GPU and an unsupported operation raise different exception types.
    except Exception as error:
        logger.debug("torch.compile failed", exc_info=True)
        return False, f"compilation failed with {type(error).__name__}"
    compile_seconds = perf_counter() - start_time
    step_seconds = _time_dry_step(run_dry_step, True)
    if compile_seconds + step_seconds * remaining_steps < eager_seconds * remaining_steps:
        return True, f"a step takes {step_seconds:.3g} s instead of {eager_seconds:.3g} s"
    return False, "the speed-up does not amortise the compilation time"


def _time_dry_step(run_dry_step: DryStep, compiled: bool) -> float:
    durations = []
    for _ in range(_TIMED_PASS_COUNT):
        start_time = perf_counter()
        run_dry_step(compiled)
        durations.append(perf_counter() - start_time)
    return min(durations)
