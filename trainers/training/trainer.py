"""Adaptation of a source-trained network to a sequence of stages."""

from dataclasses import replace
from functools import partial
from itertools import product, starmap
from typing import Any

import numpy as np
import torch

from ..acceleration.compilation import CompilePolicy
from ..core.seeding import seed_torch_rng
from ..data.batches import to_device
from ..data.class_sampling import ClassSampler
from ..data.dataset import TrainingData
from ..data.frames import Frames
from ..data.labelled import LabelledFrames
from ..data.stage import DomainSample, Stage
from ..distributed.process_group import broadcast_action
from ..distributed.shards import gather_batch, select_shard, use_shards
from ..inference.predictor import GENERAL_EXPERT
from ..inference.router import DomainSignature, fit_signature
from ..inference.width_selection import DomainWidth, DomainWidths, has_mixed_widths
from ..methods import METHODS, Context, Method
from ..model import Model
from ..models import Segmenter
from ..models.norms import freeze_running_stats, use_batch_statistics
from ..retention import RETENTIONS
from ..step import DEFAULT_WEIGHTING, ClassWeighting, Step, StepResult
from .cached_features import attach_feature_cache
from .config import TrainerConfig
from .executor import StepExecutor
from .guide import open_configured_guide
from .networks import initialize_network, load_initial_model
from .rank_weights import add_rank_weights
from .step_loader import PREFETCH_THREAD_COUNT, SeedKey, StepLoader
from .updater import Updater


class Trainer:
    """The state of an adaptation run.

    Call `train_step` until `stage_finished`, then `end_stage`, then score `get_model()`.
    Unless `finished`, continue with `begin_stage`.
    """

    def __init__(
        self, config: TrainerConfig, data: TrainingData, student: Segmenter, seed: int = 0
    ) -> None:
        self.config = config
        self.data = data = attach_feature_cache(config, data, student)
        self.student = student.eval()
        self.seed = seed
        self.stage_index = 0
        self.stage_step = 0
        self.source = None if config.source_free else data.source
        self.compile_policy = CompilePolicy(config.compile, student.mean.is_cuda)
        student.logit_offsets.zero_()
        if config.recompute_activations:
            student.recompute_activations()
        self.retention = RETENTIONS.get_class(config.retention.name)(config.retention, student)
        self.earlier_domains: tuple[str, ...] = ()
        self._earlier_widths: dict[str, int | None] = {}
        self._initial_domain_widths: DomainWidths = {}
        self._signatures: dict[str | None, DomainSignature] = {}
        self._label_convention: str | None = None
        self._white_levels = set(data.white_levels)
        self._initial_checksums: tuple[int, ...] = ()
        self._restore_initial_model()
        self.method = self._build_method()
        self.begin_stage()

    @property
    def stage_step_count(self) -> int:
        return self.config.stage_steps[self._current_stage_index]

    @property
    def stage_finished(self) -> bool:
        return self.stage_step == self.stage_step_count

    @property
    def finished(self) -> bool:
        return self.stage_index == len(self.config.schedule)

    @property
    def step(self) -> int:
        """The number of completed steps, including source training."""
        return self.config.stage_starts[self.stage_index] + self.stage_step

    @property
    def trained_target_names(self) -> list[str]:
        """The targets of all stages with at least one completed step."""
        stages = self.config.schedule[: self.stage_index + (self.stage_step > 0)]
        return [name for stage in stages for name in stage]

    def begin_stage(self) -> None:
        config, stage = self.config, self._build_stage()
        self.retention.begin_stage(stage)
        with seed_torch_rng(self.seed, stage.index, "method's modules"):
            self.method.begin_stage(stage)
        self.updater = Updater(
            self.method, config.optimizer, self.stage_step_count, config.freezes_norms
        )
        self.executor = StepExecutor(config, self.updater, self.compile_policy)
        self.loader = StepLoader(
            self.source,
            [target.frames for target in stage.targets],
            (config.batch_size, config.crop_size),
            self.student.mean.device,
            ClassSampler(self.data.class_pixels) if self.source else None,
            self.method.rare_class_temperature,
            list(stage.labelled.values()),
        )
        self._is_state_broadcast = False

    def train_step(
        self, ranking: np.ndarray | None, class_weighting: ClassWeighting = DEFAULT_WEIGHTING
    ) -> StepResult:
        """Train one step. In a data-parallel run, the result covers the crops of all ranks."""
        broadcast_action(self, not self._is_state_broadcast, ranking, class_weighting)
        self._is_state_broadcast = True
        start, micro_indices = self.stage_step, range(self.config.accumulated_batches)
        upcoming = range(start, min(start + PREFETCH_THREAD_COUNT + 1, self.stage_step_count))
        seed_keys = starmap(self._get_seed_key, product(upcoming, micro_indices))
        with use_shards():
            self.loader.prefetch_batches(seed_keys)
            # `transform_source` may combine any crops of the batch.
            steps = gather_batch([self.sample_step(ranking, start, i) for i in micro_indices])
        weighting = add_rank_weights(class_weighting, ranking, self.config)
        steps = [self._transform_source(replace(s, weighting=weighting)) for s in steps]
        if self._recalibrates:
            result = self.forward_only(start)
        else:
            with use_shards():
                remaining_steps = self.config.total_steps - self.step
                result = gather_batch(self.executor.run_step(select_shard(steps), remaining_steps))
            self._update_logit_offsets(class_weighting)
        self.retention.end_step(result)
        self.stage_step += 1
        return result

    def end_stage(self) -> None:
        self.retention.end_stage(self._build_stage(), self.method.teacher)
        self.stage_index, self.stage_step = self.stage_index + 1, 0

    def get_model(self) -> Model:
        """Return the model to score or save at the current step."""
        config = self.config
        network, retention_state = self.retention.remember(
            self._build_stage() if self.stage_step else None
        )
        if network.logit_offsets.any():
            retention_state = retention_state | {"logit_offsets": network.logit_offsets.clone()}
        trained = (t for t in config.targets if t.name in config.trained_targets)
        width = next(trained).image_width or config.image_width
        domains = tuple(dict.fromkeys([*self.earlier_domains, *self.trained_target_names]))
        widths = {t.name: t.image_width or config.image_width for t in config.targets}
        class_frequencies = self.method.context.class_frequencies
        return Model(
            network,
            config.classes,
            width,
            domains,
            retention_state,
            retention=config.retention.name,
            weather_widths=self._earlier_widths | widths,
            default_width=config.image_width,
            domain_widths=self._collect_domain_widths(widths),
            label_convention=self._label_convention,
            labelled_checksums=self._collect_labelled_checksums(),
            white_levels=tuple(sorted(self._white_levels)),
            source_shares=None if class_frequencies is None else tuple(class_frequencies.tolist()),
        )

    @torch.no_grad()
    def forward_only(self, step_index: int) -> StepResult:
        """Run the student on the batch of `step_index` with batch statistics, without training."""
        step = self._transform_source(self.sample_step(None, step_index))
        use_batch_statistics(self.student)
        with freeze_running_stats(self.student):
            keys = [key for key in ("target", "source") if key in step.batch]
            outputs = {key: self.student(step.batch[key].images) for key in keys}
        return StepResult(step, outputs.get("source"), outputs["target"])

    def sample_step(
        self, ranking: np.ndarray | None, step_index: int, micro_batch_index: int = 0
    ) -> Step:
        seed_key = self._get_seed_key(step_index, micro_batch_index)
        batch = self.loader.get_batch(seed_key, ranking if self.config.steer_sampling else None)
        return Step(batch, ranking, step_index, step_index / self.stage_step_count, seed_key)

    def _get_seed_key(self, step_index: int, micro_batch_index: int) -> SeedKey:
        return self.seed, self.stage_index, step_index, micro_batch_index

    def _transform_source(self, step: Step) -> Step:
        if not (source := step.batch.get("source")):
            return step
        source = self.retention.transform_source(source, step)
        return replace(step, batch=step.batch | {"source": source})

    def _update_logit_offsets(self, class_weighting: ClassWeighting) -> None:
        offsets = self.method.logit_offsets
        if class_weighting.logit_offsets is not None:
            offsets = offsets + to_device(class_weighting.logit_offsets, offsets.device)
        self.student.logit_offsets.copy_(offsets[:, None, None])

    def _collect_labelled_checksums(self) -> tuple[int, ...]:
        splits = filter(None, map(self.data.labelled.get, self.trained_target_names))
        return tuple(sorted({*self._initial_checksums}.union(*(s.checksums for s in splits))))

    def _collect_domain_widths(self, target_widths: dict[str, int | None]) -> DomainWidths:
        """Return the width of each trained domain, with signatures if the widths differ."""
        splits: dict[str | None, Frames] = {None: self.source} if self.source else {}
        splits |= {name: self.data.targets[name] for name in self.trained_target_names}
        domains = {
            name: DomainWidth(target_widths.get(name or "", width), signature)
            for name, (width, signature) in self._initial_domain_widths.items()
        } | {name: DomainWidth(frames.width, {}) for name, frames in splits.items()}
        for name, frames in splits.items() if has_mixed_widths(domains) else ():
            if name not in self._signatures:
                self._signatures[name] = fit_signature(self._create_sample(frames).iterate_images())
            domains[name] = DomainWidth(frames.width, self._signatures[name])
        return domains

    def _restore_initial_model(self) -> None:
        if not self.config.start:
            return
        initial_model = load_initial_model(self.config)
        self._white_levels.update(initial_model.white_levels)
        self._label_convention = initial_model.label_convention
        self._initial_checksums = initial_model.labelled_checksums
        if not initial_model.weathers:
            return
        self._initial_domain_widths = initial_model.domain_widths
        self.student.logit_offsets.copy_(
            initial_model.predictor.build_expert_network(GENERAL_EXPERT).logit_offsets
        )
        attach_feature_cache(self.config, self.data, initial_model.network)
        self.retention.recall(initial_model.network, initial_model.memory)
        self.earlier_domains = initial_model.weathers
        self._earlier_widths = dict(initial_model.weather_widths)

    def _build_method(self) -> Method:
        config, student, pixels = self.config, self.student, self.data.class_pixels.sum(0)
        context = Context(
            student,
            self.retention,
            config.class_set.names,
            partial(initialize_network, config, student.settings, pretrained=True),
            pixels / pixels.sum() if pixels.any() else None,
            open_configured_guide(config),
        )
        return METHODS.get_class(config.method.name)(config.method, context)

    def _build_stage(self) -> Stage:
        index = self._current_stage_index
        names = self.config.schedule[index]
        targets = [self._create_sample(self.data.targets[name]) for name in names]
        source = self._create_sample(self.source) if self.source else None
        steps, is_untrained = self.stage_step_count, self.config.starts_untrained and not index
        labelled, recalibrates = self._get_labelled_splits(), self._recalibrates
        options = recalibrates, is_untrained, labelled, bool(self.config.guide)
        return Stage(index, source, targets, steps, names, *options)

    def _get_labelled_splits(self) -> dict[str, LabelledFrames]:
        names = self.config.schedule[self._current_stage_index]
        return {name: self.data.labelled[name] for name in names if name in self.data.labelled}

    @property
    def _recalibrates(self) -> bool:
        has_labels = self.source or self._get_labelled_splits()
        return not has_labels and self.method.recalibrates_without_source

    def _create_sample(self, frames: Frames) -> DomainSample:
        config, device = self.config, self.student.mean.device
        return DomainSample(frames, config.batch_size, config.crop_size, device, self.seed)

    @property
    def _current_stage_index(self) -> int:
        return min(self.stage_index, len(self.config.schedule) - 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "stage": self.stage_index,
            "stage_step": self.stage_step,
            "student": self.student.state_dict(),
            "logit_offsets": self.student.logit_offsets,
            "retention": self.retention.state_dict(),
            "method": self.method.state_dict(),
            "optimizer": self.updater.state_dict(),
            "compilation": self.compile_policy.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.stage_index = state["seed"], state["stage"]
        self.stage_step = state["stage_step"]
        self.retention.load_state_dict(state["retention"])
        self.begin_stage()
        self.student.load_state_dict(state["student"])
        self.student.logit_offsets[:] = state.get("logit_offsets", 0)
        self.method.load_state_dict(state["method"])
        self.updater.load_state_dict(state["optimizer"])
        self.compile_policy.load_state_dict(state.get("compilation", {}))
