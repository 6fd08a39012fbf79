"""The config schema of one run, and the comparison of dumped configs."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from ...agents import AGENTS
from ...envs import EnvConfig
from ...trainers.core.errors import InputError
from ...trainers.core.paths import Location
from ...trainers.core.registry import Choice
from ...trainers.core.settings import Settings
from ...trainers.training.resolution import RawConfig, validate_settings
from .setting_schedule import SettingChange, apply_values

AgentChoice = Annotated[SerializeAsAny[Choice], BeforeValidator(AGENTS.parse_settings)]

# These keys control execution and are not part of the identity, so they may change on resume.
OPERATIONAL_KEYS = {
    *("batch_views", "cache", "checkpoint_seconds", "compile", "cuda_graphs", "device"),
    *("eval_every", "feature_cache_gib", "recompute_activations", "resources"),
}


class Resources(Settings):
    """The resources of one run. By default, concurrent runs share the machine equally."""

    cpus: PositiveInt | None = None
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    """The GPUs per worker. A fraction lets several runs share one GPU."""
    workers: PositiveInt = 1
    """The number of data-parallel processes that split the run's batch."""
    autoscaling: bool = False
    """Wait for a joined cluster to scale up if no node satisfies the request."""


class RunConfig(EnvConfig):
    agent: AgentChoice = AGENTS.parse_settings("none")
    guide: Location | RunConfig | None = None  # type: ignore[assignment]
    """An adapted model that labels the targets, or the config of the run that trains the model."""
    eval_every: PositiveInt | None = None
    """The interval, in steps, of additional evaluations within a stage."""
    checkpoint_seconds: PositiveFloat = 60
    cache: Path | None = None
    """A directory for decoded frames and source-trained weights that commands share."""
    resources: Resources = Resources()
    setting_schedule: tuple[SettingChange, ...] = Field(default=(), exclude_if=lambda v: not v)
    """Changes of settings during the run. If empty, it is not part of a dump or the identity."""

    @model_validator(mode="after")
    def _validate_agent(self) -> RunConfig:
        if self.agent.name != "none" and not self.uses_class_mix:
            cause = "a source-free run" if self.source_free else f"method '{self.method.name}'"
            raise InputError(
                f"{cause} never mixes classes, so agent '{self.agent.name}' has no effect; "
                "use `agent: none`"
            )
        if self.agent.name == "oracle":
            self._validate_scored_targets("agent 'oracle'")
        return self

    @property
    def is_oracle(self) -> bool:
        """Whether the agent or the reward reads the labels of a `val`."""
        return self.agent.name == "oracle" or self.has_oracle_reward

    @model_validator(mode="after")
    def _validate_resources(self) -> RunConfig:
        gpus = self.resources.gpus
        if gpus is not None and self.device == ("cpu" if gpus else "cuda"):
            raise InputError(f"`device: {self.device}` contradicts `resources.gpus: {gpus:g}`")
        self.validate_batch_sizes(self.resources.workers)
        return self

    @model_validator(mode="after")
    def _validate_setting_schedule(self) -> RunConfig:
        steps = [change.step for change in self.setting_schedule]
        if steps != sorted(set(steps)):
            raise InputError(f"setting_schedule: the steps must increase, not {steps}")
        optimizers = (self.apply_schedule(self.source_steps + s).optimizer for s in (0, *steps))
        # These two values merge parameter groups, whose saved state would not load any more.
        if len({(o.decoder_factor == 1, o.weight_decay == 0) for o in optimizers}) > 1:
            raise InputError(
                "during a run, optimizer.decoder_factor cannot change to or from exactly 1, "
                "nor optimizer.weight_decay to or from exactly 0"
            )
        return self

    def get_scheduled_values(self, step: int) -> dict[str, float]:
        """Return the values of `setting_schedule` after `step` steps, including source training."""
        changes = (c for c in self.setting_schedule if self.source_steps + c.step <= step)
        return {key: value for change in changes for key, value in change.values.items()}

    def apply_schedule(self, step: int) -> RunConfig:
        return apply_values(self, self.get_scheduled_values(step))

    def validate_batch_sizes(self, workers: int) -> None:
        if workers > 1 and self.labelled_folds and self.labelled_fold is None:
            raise InputError("labelled_folds: requires one worker; use `labelled_holdout` instead")
        sizes = {"batch_size": self.batch_size}
        sizes |= {"source_batch_size": self.source_batch_size} if self.source_steps else {}
        for key, size in sizes.items():
            if size < workers:
                raise InputError(f"{workers} workers need a `{key}` of at least {workers}")
        if isinstance(self.guide, RunConfig):
            self.guide.validate_batch_sizes(workers)

    @property
    def rewards_agent_on_scored_frames(self) -> bool:
        """Whether the agent can learn from the held-out frames, which then cannot judge the run."""
        has_agent = self.agent.name != "none"
        return has_agent and self.reward_reads_held_out_frames and self.labelled_fold is None

    def apply_gpu_reservation(self) -> RunConfig:
        """Return the config with the `device` that `resources.gpus` implies."""
        if (gpus := self.resources.gpus) is None:
            return self
        return self.model_copy(update={"device": "cuda" if gpus else "cpu"})

    def to_identity_dict(self) -> dict[str, Any]:
        """Return JSON values that are equal for any two configs of the same run."""
        values = self.model_dump(mode="json", exclude=OPERATIONAL_KEYS)
        return values | {"stages": [list(stage) for stage in self.schedule]}


def validate_config(values: RawConfig) -> RunConfig:
    """Validate `values` without resolving bases, data paths or `start`."""
    return validate_settings(RunConfig, values)


def fill_missing_defaults(dump: RawConfig) -> RawConfig:
    """Add the keys that the schema has gained since `dump` was stored.

    Return `dump` unchanged if validation fails or would import a module that only `dump` names.
    """
    names = set(re.findall(r'"name": "([^"]*:[^"]*)"', json.dumps(dump, default=str)))
    names -= {target["name"] for target in dump["targets"]}
    if all(module in sys.modules for module in re.findall(r"([\w.]+):", " ".join(names))):
        with suppress(InputError):
            return validate_config(dump).model_dump(mode="json", exclude={"cache", "resources"})
    return dump


def diff_configs(old: Any, new: Any, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Return the old and new value for each dotted key at which two dumped configs differ."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    are_mappings = isinstance(old, dict) and isinstance(new, dict)
    if not are_mappings or (old.keys() != new.keys() and old.get("name") != new.get("name")):
        return {} if old == new else {prefix: (_summarize_value(old), _summarize_value(new))}
    changes: dict[str, tuple[Any, Any]] = {}
    for key in old | new:
        changes |= diff_configs(old.get(key), new.get(key), f"{prefix}.{key}".removeprefix("."))
    return changes


def _summarize_value(value: Any) -> Any:
    """Replace each mapping in `value` that has a `name` with the name."""
    if isinstance(value, list):
        return list(map(_summarize_value, value))
    return value.get("name", value) if isinstance(value, dict) else value
