"""The loop of one run: source training, then each stage, resuming from the last checkpoint."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...agents import Agent, make_agent, run_decision
from ...agents.controls import RunContext
from ...envs import CurriculumEnv
from ...trainers.core.errors import DivergedError
from ...trainers.data.dataset import open_data
from ...trainers.inference.predictor import Predictor
from ...trainers.model import Model
from ...trainers.models import Segmenter
from ...trainers.training.cached_features import attach_feature_cache
from ...trainers.training.networks import build_network, clear_model_cache
from ...trainers.training.trainer import Trainer
from ..config import RunConfig
from ..storage.checkpoints import CheckpointStore
from ..storage.finished_runs import read_finished_runs
from ..storage.identity import RunIdentity
from ..storage.inputs import validate_files
from ..storage.migration import migrate_recorder_state
from ..storage.run_directory import RunDirectory
from ..storage.working_copy import publish_changes
from ..tracking.recorder import Recorder
from ..verdict.comparison import compare_models
from ..verdict.held_out import HeldOutCounts, compute_adapted_miou, count_held_out_pixels
from ..verdict.record import extract_label_scores
from .divergence import diagnose_divergence, validate_student
from .source_training import load_or_train_source_network


class Run:
    """One run in a locked `directory`. `on_progress` receives the run and its current step."""

    env: CurriculumEnv
    agent: Agent
    _scheduled_values: dict[str, float]

    def __init__(
        self,
        config: RunConfig,
        identity: RunIdentity,
        directory: RunDirectory,
        cache_directory: Path,
        on_progress: Callable[[Run, int], None],
        swept_values: Mapping[str, str],
        fold_counts: HeldOutCounts | None = None,
    ) -> None:
        self.config = config
        self.identity = identity
        self.directory = directory
        self.cache_directory = cache_directory
        self.on_progress = on_progress
        self.fold_counts = fold_counts
        self.data, self.scoring_data = open_data(config, cache_directory / "frames")
        self.checkpoints = CheckpointStore(directory.checkpoint_directory, config)
        self.recorder = Recorder(config, directory, self.scoring_data, swept_values)
        self._is_paused = False

    def pause(self) -> None:
        """From `on_progress`, make `execute` save a checkpoint and return without finishing."""
        self._is_paused = True

    def execute(self) -> None:
        publish_changes(self.directory.path)
        with self.recorder:
            if state := self.checkpoints.load_latest():
                self._restore_checkpoint(state)
            else:
                self._start_from_source()
            clear_model_cache()
            self._run_stages()
            if self._is_paused:
                return
            self._save_artifacts(self.env.trainer.get_model())
            self.recorder.write_results(is_finished=True)
            self.checkpoints.prune_files(retained_count=1)
        publish_changes(self.directory.path)

    def _run_stages(self) -> None:
        env, observation = self.env, self.env.get_observation()
        self.on_progress(self, env.trainer.step)
        while not (env.trainer.finished or self._is_paused):
            self._apply_setting_schedule()
            with diagnose_divergence(env.trainer):
                transition = run_decision(env, self.agent, observation)
                observation, info = transition.next_observation, transition.info

                self.recorder.record_decision(transition, self.agent, env)
                next_step = info["step"] + self.config.steps_per_decision
                is_due = info["stage_ended"] or self.checkpoints.is_due(info["step"], next_step)
                if is_due:
                    self._save_checkpoint()
                self.on_progress(self, info["step"])
                if self._is_paused and not is_due:
                    self._save_checkpoint()

    def _apply_setting_schedule(self) -> None:
        """If a setting changes at this step, reload the state as a resume at this step would."""
        step = self.env.trainer.step
        if (values := self.config.get_scheduled_values(step)) != self._scheduled_values:
            env_state, agent_state = copy.deepcopy([self.env.state_dict(), self.agent.state_dict()])
            self._scheduled_values, self.env.config = values, self.config.apply_schedule(step)
            self._build_agent(self.env.config)
            self.env.load_state_dict(env_state)
            self.agent.load_state_dict(agent_state)

    def _save_artifacts(self, model: Model) -> None:
        config, directory = self.config, self.directory
        unadapted, held_out = self._load_unadapted_predictor(model), self.fold_counts
        if held_out:
            box_targets = [t.name for t in config.targets if t.labelled and t.labelled.boxes]
            self.recorder.final_labelled_score = compute_adapted_miou(held_out, box_targets)
        elif unadapted and not config.rewards_agent_on_scored_frames:
            held_out = count_held_out_pixels(unadapted, model.predictor, self.scoring_data.held_out)
        verdict = compare_models(
            unadapted,
            model,
            self.data.targets,
            directory.output,
            source=self.data.source,
            witness_uris=(config.start,),
            label_scores=extract_label_scores(directory.read_results()),
            held_out=held_out,
        )
        if verdict.collapse:
            raise DivergedError(f"{verdict.collapse}; a lower learning rate often prevents it")
        with self.directory.output.stage_files() as staging_directory:
            model.save(staging_directory / self.directory.model_file.name)
            self.agent.save_artifacts(staging_directory)

    def _load_unadapted_predictor(self, model: Model) -> Predictor | None:
        # A run that was started in format 1 has no unadapted model.
        if not (path := self.directory.unadapted_file).exists():
            return None
        config = self.config
        unadapted = Model.load(path, config.device, config.precision, model.network.settings)
        attach_feature_cache(config, self.data, unadapted.network)
        return unadapted.predictor

    def _start_from_source(self) -> None:
        def report_losses(step: int, losses: dict[str, float]) -> None:
            self.recorder.record_source_losses(step, losses)
            self.on_progress(self, step)

        network, resumed_from = load_or_train_source_network(
            self.config, self.data, self.cache_directory, report_losses, self.identity
        )
        self.recorder.resumed_from = resumed_from
        self._build_env_and_agent(network, self.config.source_steps)
        self.env.reset(seed=self.config.seed)
        validate_files(self.config, self.identity.fingerprints, "model", "start", "agent.policy")
        validate_student(self.env.trainer)
        unadapted = self.env.trainer.get_model()
        self.directory.output.write_file(self.directory.unadapted_file, unadapted.to_bytes())
        self.recorder.score_stage(self.env.trainer)
        self._save_checkpoint()

    def _restore_checkpoint(self, state: dict[str, Any]) -> None:
        recorder_state = migrate_recorder_state(state["recorder"])
        network = build_network(self.config, pretrained=False)
        self._build_env_and_agent(network, recorder_state["step"])
        self.env.load_state_dict(state["env"])
        self.agent.load_state_dict(state["agent"])
        validate_files(self.config, self.identity.fingerprints, "start")
        self.recorder.load_state_dict(recorder_state)
        self.recorder.record_resume(self.env.trainer.step)
        self.checkpoints.reset_interval(self.env.trainer.step)

    def _build_env_and_agent(self, network: Segmenter, step: int) -> None:
        self._scheduled_values = self.config.get_scheduled_values(step)
        config = self.config.apply_schedule(step)
        self.env = CurriculumEnv(
            config, self.data, network, self._score_stage, oracle_splits=self.scoring_data.targets
        )
        self._build_agent(config)

    def _build_agent(self, config: RunConfig) -> None:
        context = RunContext(read_finished_runs, self.env, self.scoring_data.targets)
        self.agent = make_agent(config.agent, self.env.observation_space, config.seed, context)

    def _score_stage(self, trainer: Trainer) -> None:
        validate_student(trainer)
        self.recorder.score_stage(trainer)

    def _save_checkpoint(self) -> None:
        # Guides are loaded on demand, so they can change at any step.
        validate_files(self.config, self.identity.fingerprints, "guide", "reward.guide")
        self.recorder.flush()
        state = {
            "env": self.env.state_dict(),
            "agent": self.agent.state_dict(),
            "recorder": self.recorder.state_dict(),
        }
        self.checkpoints.save_state(self.env.trainer.step, state)
        self.recorder.write_results(is_finished=False)
        publish_changes(self.directory.path)
