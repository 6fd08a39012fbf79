"""Evaluation and logging of a run. Only this module and oracles read the `val` labels."""

import time
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch

from ...agents import Agent, Transition
from ...envs import CurriculumEnv
from ...trainers.core.errors import InputError
from ...trainers.core.hardware import select_hardware
from ...trainers.data.dataset import ScoringData
from ...trainers.data.frames import Frames
from ...trainers.inference.evaluation import evaluate_predictor
from ...trainers.inference.label_free import compute_consistency_score
from ...trainers.inference.metrics import ClassScores, compute_optional_mean
from ...trainers.inference.predictor import Predictor
from ...trainers.step import ClassWeighting
from ...trainers.training.trainer import Trainer
from ..config import RunConfig
from ..storage.run_directory import RunDirectory
from .hparams import UnfinishedStatus
from .scores import Scores
from .tensorboard_logger import TensorBoardLogger
from .trajectory import Trajectory
from .visualization import render_step_images, write_previews

_POINTS_PER_STAGE = 100
_IMAGES_PER_STAGE = 2


class Recorder:
    def __init__(
        self,
        config: RunConfig,
        directory: RunDirectory,
        data: ScoringData,
        swept_values: Mapping[str, str],
    ) -> None:
        self.config = config
        self.directory = directory
        self.data = data
        self.tensorboard = TensorBoardLogger(directory, config, swept_values)
        self.scores = Scores(
            domains=[target.name for target in config.targets],
            classes=list(config.class_set.names),
            stages=[list(stage) for stage in config.schedule],
            box_domains=[t.name for t in config.targets if t.val and t.val.boxes],
        )
        self.curriculum: dict[str, list[Any]] = {
            name: [] for name in ("step", "rank", "levers", "pasted", "reward")
        }
        state_column_names = [column.name for column in config.state_columns]
        self.trajectory = Trajectory(state_column_names, len(config.class_set))
        self.resumed_from: list[int] = []
        self.final_label_free_score: float | None = None
        self.final_labelled_score: float | None = None
        self.labelled_frame_counts: dict[str, dict[str, int]] = {}
        self._step = 0
        self._compilation = ""
        self._training_metrics: dict[str, float] = {}
        self._start_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.tensorboard.close()
        if not self.directory.is_finished:
            status: UnfinishedStatus = "failed" if isinstance(error, Exception) else "interrupted"
            # If the disk is full, this write must not replace the run's exception.
            with suppress(OSError):
                is_stopped = self.directory.stop_file.exists()
                self.tensorboard.set_status("stopped" if is_stopped else status, self._step)

    def get_metrics(self) -> dict[str, float]:
        """Return the latest value of each metric that is not per class."""
        values: dict[str, float | None] = {"label_free_score": self.final_label_free_score}
        values["labelled_score"] = self.final_labelled_score
        if self.scores.iou:
            latest = self.scores.get_latest()
            values |= latest.compute_totals()
            values |= {f"miou/{d}": v for d, v in zip(latest.domains, latest.miou[-1], strict=True)}
        return self._training_metrics | {key: v for key, v in values.items() if v is not None}

    def record_source_losses(self, step: int, losses: dict[str, float]) -> None:
        if _has_crossed_log_interval(self._step, step, self.config.source_steps, _POINTS_PER_STAGE):
            self.tensorboard.log_losses(step, losses)
        self._step, self._training_metrics = step, _prefix_losses(losses)

    def record_decision(self, transition: Transition, agent: Agent, env: CurriculumEnv) -> None:
        info, config = transition.info, self.config
        step = info["step"]
        stage = bisect_left(config.stage_starts, step) - 1
        start, length = config.stage_starts[stage], config.stage_steps[stage]
        interval = self._step - start, step - start
        self._step = step
        self.trajectory.append_transition(transition)
        reward = float(info["vector_reward"].mean())
        self._training_metrics = _prefix_losses(info["losses"]) | {"reward": reward}
        if _has_crossed_log_interval(*interval, length, _POINTS_PER_STAGE):
            self._log_decision(stage, transition, agent, env.last_result.step.weighting)
        if _has_crossed_log_interval(*interval, length, _IMAGES_PER_STAGE):
            images = render_step_images(env.last_result, env.trainer.student, config.class_set)
            self.tensorboard.log_images(step, images)
        period = config.eval_every if self.data.targets and not info["stage_ended"] else None
        if period and _has_crossed_log_interval(*interval, period, 1):
            self._score_during_stage(env.trainer)

    def _log_decision(
        self, stage: int, transition: Transition, agent: Agent, weighting: ClassWeighting
    ) -> None:
        """Log a decision. `weighting` also has the weights that follow from the ranking."""
        info, action = transition.info, transition.action
        rank = None if transition.ranking is None else np.argsort(transition.ranking) + 1
        values = {"reward": info["vector_reward"], "paste_share": info["paste_share"], "rank": rank}
        values |= {"logit_offset": action.logit_offsets, "loss_weight": weighting.loss_weights}
        self.tensorboard.log_losses(self._step, info["losses"])
        self.tensorboard.log_decision(self._step, stage, agent.diagnostics() | values)
        self.curriculum["step"].append(self._step)
        self.curriculum["rank"].append(None if rank is None else rank.tolist())
        self.curriculum["levers"].append(action.get_action_parameters())
        for key, class_values in (("pasted", info["pasted"]), ("reward", info["vector_reward"])):
            self.curriculum[key].append(class_values.astype(float).round(4).tolist())

    def score_stage(self, trainer: Trainer) -> None:
        """Evaluate the current model and append a row to the score matrix."""
        self.scores.earlier = [n for n in trainer.earlier_domains if n in self.scores.domains]
        predictor, data = trainer.get_model().predictor, self.data
        for index, name in enumerate(self.scores.domains):
            frames = data.targets.get(name) or trainer.data.targets.get(name)
            if frames:
                write_previews(self.directory, index, len(self.scores.iou), predictor, frames)
        self.scores.iou.append(self._score_targets(predictor))
        source_iou = evaluate_predictor(predictor, data.source) if data.source else None
        self.scores.source_iou.append(source_iou)
        self.tensorboard.log_scores(trainer.step, self.scores)
        if not trainer.stage_index:
            self._step = trainer.step
        self._compilation = str(trainer.compile_policy)
        self.labelled_frame_counts = {
            name: {
                "trained": len(split.frames) if (split := trainer.data.labelled.get(name)) else 0,
                "held_out": len(data.held_out.get(name, ())),
            }
            for name in self.config.labelled_targets
        }
        if trainer.finished:
            score = self.final_label_free_score = self.compute_label_free_score(trainer)
            self.tensorboard.log_summary(trainer.step, {"label_free_score": score})
            if data.held_out:
                self.final_labelled_score = self.compute_labelled_score(trainer)

    def _score_during_stage(self, trainer: Trainer) -> None:
        iou = self._score_targets(trainer.get_model().predictor)
        point = {"step": trainer.step, "row": len(self.scores.iou), "iou": iou}
        self.scores.interim.append(point)
        self.tensorboard.log_scores(trainer.step, self.scores.get_interim_scores(point))

    def _score_targets(self, predictor: Predictor) -> list[ClassScores | None]:
        splits = map(self.data.targets.get, self.scores.domains)
        return [evaluate_predictor(predictor, frames) if frames else None for frames in splits]

    def compute_label_free_score(self, trainer: Trainer) -> float:
        """Average the consistency score over all targets so far, so that it reflects forgetting."""
        predictor = trainer.get_model().predictor
        splits = (trainer.data.targets[name] for name in trainer.trained_target_names)
        return fmean(compute_consistency_score(predictor, frames) for frames in splits)

    def compute_oracle_score(self, trainer: Trainer) -> float:
        """Average mIoU over the targets so far. Box targets count only if none has masks."""
        return _compute_mean_miou(trainer, self.data.targets)

    def compute_labelled_score(self, trainer: Trainer) -> float:
        """Compute the same average on the held-out `labelled` frames."""
        return _compute_mean_miou(trainer, self.data.held_out)

    def write_results(self, is_finished: bool) -> None:
        hardware = select_hardware(self.config.device, self.config.precision)
        metadata = {
            "label_free_score": self.final_label_free_score,
            "labelled_score": self.final_labelled_score,
            "labelled_frames": self.labelled_frame_counts,
            "oracle": self.config.is_oracle,
            "step": self._step,
            "stage_starts": self.config.stage_starts,
            "resumed_from": self.resumed_from,
            "seconds": round(time.monotonic() - self._start_time, 1),
            "hardware": f"{hardware}, {torch.get_num_threads()} threads",
            "compilation": self._compilation,
            "versions": {name: version(name) for name in ("squall", "torch", "timm")},
            "overlaps": self.data.overlaps,
            "curriculum": self.curriculum,
        }
        self.trajectory.write_file(self.directory)
        if is_finished:
            self.tensorboard.finish_session(self._step, self.scores, self.final_label_free_score)
        self.directory.write_results(self.scores.to_results() | metadata, is_finished)

    def record_resume(self, step: int) -> None:
        """Append `step` to `resumed_from`, including resumes that only `progress.json` recorded."""
        with suppress(InputError):
            recorded_steps = (self.directory.read_results() or {}).get("resumed_from", [])
            self.resumed_from = max(self.resumed_from, recorded_steps, key=len)
        self.resumed_from.append(step)
        self.flush()
        self.write_results(is_finished=False)

    def flush(self) -> None:
        self.tensorboard.flush()
        self.tensorboard.set_status("running", self._step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "scores": self.scores.to_results(),
            "label_free_score": self.final_label_free_score,
            "labelled_score": self.final_labelled_score,
            "labelled_frames": self.labelled_frame_counts,
            "curriculum": self.curriculum,
            "trajectory": self.trajectory.state_dict(),
            "resumed_from": self.resumed_from,
            "step": self._step,
            "compilation": self._compilation,
            "seconds": time.monotonic() - self._start_time,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores = Scores.from_results(vars(self.scores) | state["scores"])
        self.final_label_free_score = state["label_free_score"]
        self.final_labelled_score = state.get("labelled_score")
        self.labelled_frame_counts = state.get("labelled_frames", {})
        self.curriculum = state["curriculum"]
        # The checkpoints of formats 1 and 2 have no trajectory.
        self.trajectory.load_state_dict(state.get("trajectory", self.trajectory.state_dict()))
        self.resumed_from = state["resumed_from"]
        self._step = state["step"]
        self._compilation = state["compilation"]
        self._start_time = time.monotonic() - state["seconds"]


def _compute_mean_miou(trainer: Trainer, splits: Mapping[str, Frames]) -> float:
    scored = [splits[name] for name in trainer.trained_target_names if name in splits]
    scored = [frames for frames in scored if not frames.has_boxes] or scored
    predictor = trainer.get_model().predictor
    iou = (evaluate_predictor(predictor, frames) for frames in scored)
    return compute_optional_mean(map(compute_optional_mean, iou)) or 0.0


def _prefix_losses(losses: Mapping[str, float]) -> dict[str, float]:
    return {f"loss/{name}": value for name, value in losses.items()}


def _has_crossed_log_interval(previous_step: int, step: int, period: int, point_count: int) -> bool:
    """Return whether (`previous_step`, `step`] includes a multiple of `period / point_count`."""
    return step * point_count // period > previous_step * point_count // period
