"""The environment's config: the trainer's keys, and those of the observation and the reward."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, model_validator

from ..trainers.core.errors import InputError
from ..trainers.core.registry import Choice
from ..trainers.data.config import DEFAULT_HOLDOUT
from ..trainers.training.config import TrainerConfig
from ..trainers.training.resolution import drop_derived_values, resolve_settings
from .measure import STATE_COLUMNS
from .rewards import REWARDS, OracleIou

RewardChoice = Annotated[SerializeAsAny[Choice], BeforeValidator(REWARDS.parse_settings)]
ColumnChoice = Annotated[SerializeAsAny[Choice], BeforeValidator(STATE_COLUMNS.parse_settings)]

# Keys of a run's config that do not affect the environment.
_RUN_KEYS = "agent", "cache", "checkpoint_seconds", "eval_every", "resources", "sweep", "search"
_USAGE = (
    "`config` must be a dict of keys or the result of squall.tuning.config.load_config, as in "
    'gymnasium.make(ENV_ID, config=load_config("demo"))'
)


class EnvConfig(TrainerConfig):
    steps_per_decision: PositiveInt = 4
    state_decay: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The per-step decay of the observation's exponential moving averages."""
    reward: RewardChoice = REWARDS.parse_settings("teacher-agreement")
    state_columns: tuple[ColumnChoice, ...] = ()
    """Custom observation columns, which follow those of `Column`."""

    @property
    def reward_reads_held_out_frames(self) -> bool:
        return REWARDS.get_class(self.reward.name).needs_held_out_frames

    @property
    def holdout_fraction(self) -> float | None:
        default = DEFAULT_HOLDOUT if self.reward_reads_held_out_frames else None
        return self.labelled_holdout or default

    @model_validator(mode="after")
    def _validate_reward(self) -> Self:
        if self.source_free and REWARDS.get_class(self.reward.name).needs_source:
            raise InputError(f"reward '{self.reward.name}' needs source images")
        for stage in self.schedule if self.reward_reads_held_out_frames else ():
            if set(stage).isdisjoint(self.labelled_targets):
                raise InputError(
                    f"reward '{self.reward.name}' needs `labelled` frames for {' or '.join(stage)}"
                )
        if self.has_oracle_reward:
            self._validate_scored_targets(f"reward '{self.reward.name}'")
        return self

    @property
    def has_oracle_reward(self) -> bool:
        return issubclass(REWARDS.get_class(self.reward.name), OracleIou)

    def _validate_scored_targets(self, component: str) -> None:
        scored = {target.name for target in self.targets if target.val}
        if unscored := [name for name in self.trained_targets if name not in scored]:
            raise InputError(f"{component} needs a `val` for {', '.join(unscored)}")


def build_env_config(
    config: EnvConfig | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> EnvConfig:
    """Validate `config`, with its top-level keys replaced by `overrides`."""
    if isinstance(config, EnvConfig):
        if not overrides:
            return config
        config = config.model_dump()
    if not isinstance(config, Mapping | None) or not (config or overrides):
        raise InputError(_USAGE)
    values = {**drop_derived_values(config or {}), **overrides}
    if "base" in values:
        raise InputError(f"base: the environment does not load presets or files; {_USAGE}")
    if isinstance(values.get("guide"), Mapping):
        raise InputError("guide: only `train` and `sweep` train a guide; give a trained model")
    return resolve_settings(EnvConfig, {k: v for k, v in values.items() if k not in _RUN_KEYS})
