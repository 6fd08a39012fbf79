"""Progress output with an ETA: bars in a terminal, plain lines in a log file."""

import time
from bisect import bisect_left
from collections import Counter
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from ...trainers.training.source_trainer import compute_source_config_digest
from ..config import RunConfig

_LOG_INTERVAL_SECONDS = 15
# Relative cost: a supervised step forwards one batch, a self-training step three or more.
_SOURCE_PASSES, _STAGE_PASSES = 1, 4


class ProgressDisplay:
    def __init__(self, expected_run_count: int) -> None:
        self.expected_run_count = expected_run_count
        self.runs: dict[str, RunConfig] = {}
        self.console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal,
            refresh_per_second=2,
        )
        self._group_sizes: Counter[str] = Counter()
        self._groups: dict[str, str] = {}
        self._total_work = 0.0
        self._overall_task = self.bars.add_task("all runs", total=1, note="starting")
        self._tasks: dict[str, TaskID] = {}
        self._completed_work: dict[str, float] = {}
        self._ended_count = 0
        self._observed_work = 0.0
        self._first_report_time: float | None = None
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.bars.live.stop()

    def add_run(self, name: str, config: RunConfig) -> None:
        if name not in self.runs:
            self.runs[name] = config
            self._groups[name] = group = compute_source_config_digest(config)
            self._group_sizes[group] += 1
            self._total_work += _estimate_stage_work(config, config.total_steps)
            if self._group_sizes[group] == 1:
                self._total_work += _estimate_source_work(config, config.total_steps)

    def update_run(self, name: str, step: int) -> None:
        config, work = self.runs[name], self._estimate_work(name, step)
        self._first_report_time = self._first_report_time or time.monotonic()
        # The first report of a run includes steps from before a resume; exclude it from the rate.
        self._observed_work += max(0, work - self._completed_work.get(name, work))
        self._completed_work[name] = work
        if name not in self._tasks:
            self._tasks[name] = self.bars.add_task(name, total=config.total_steps, note="")
        stage = _get_stage_name(config, step)
        self.bars.update(self._tasks[name], completed=step, note=stage)
        self._refresh_display(f"{name}: {stage}, step {step} of {config.total_steps}")

    def end_run(self, name: str, outcome: str) -> None:
        self._completed_work[name] = self._estimate_work(name, self.runs[name].total_steps)
        self._ended_count += 1
        if name in self._tasks:
            self.bars.remove_task(self._tasks.pop(name))
        self.console.print(f"[{self._ended_count}/{self.expected_run_count}] {name}: {outcome}")

    def _refresh_display(self, detail: str) -> None:
        now, completed = time.monotonic(), sum(self._completed_work.values())
        total = self._total_work * max(1, self.expected_run_count / len(self.runs))
        eta = "ETA unknown"
        if self._observed_work and self._first_report_time:
            seconds = (total - completed) * (now - self._first_report_time) / self._observed_work
            eta = f"ETA {timedelta(seconds=round(max(0, seconds)))}"
        self.bars.update(self._overall_task, completed=completed / total, note=eta)
        if not self.console.is_terminal and now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            self.console.print(f"{completed / total:4.0%}  {eta}  {detail}")

    def _estimate_work(self, name: str, step: int) -> float:
        config, group_size = self.runs[name], self._group_sizes[self._groups[name]]
        return _estimate_source_work(config, step) / group_size + _estimate_stage_work(config, step)


def _estimate_source_work(config: RunConfig, step: int) -> float:
    return min(step, config.source_steps) * config.source_batch_size * _SOURCE_PASSES


def _estimate_stage_work(config: RunConfig, step: int) -> float:
    return max(0, step - config.source_steps) * config.batch_size * _STAGE_PASSES


def _get_stage_name(config: RunConfig, step: int) -> str:
    if step <= config.source_steps:
        return "source"
    return " + ".join(config.schedule[bisect_left(config.stage_starts, step) - 1])
