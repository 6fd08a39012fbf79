"""The `search` section of a config."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from ...trainers.core.errors import InputError
from ...trainers.core.settings import Settings

Objective = Literal["label-free", "labelled", "oracle"]

OBJECTIVE_KEYS = {
    "label-free": "label_free_score",
    "labelled": "labelled_score",
    "oracle": "mean_miou",
}
"""The key of each objective's final value in `results.json`."""


class SearchSettings(Settings):
    algorithm: Any = "random"
    """`random`, `optuna`, or a Tune `Searcher` in a form that `build_tune_object` accepts."""
    scheduler: Any = None
    samples: int = Field(default=8, ge=1)
    """Number of samples of the ranges. Each sample runs with every combination of the lists."""
    objective: Objective = "label-free"
    """`labelled` is mIoU on held-out `labelled` frames. `oracle` reads the labels of `val`."""
    asha: bool = False
    reduction: int = Field(default=2, ge=2)
    """ASHA continues the top 1 / `reduction` of the settings at each rung."""
    pbt: bool = False
    intervals: int = Field(default=8, ge=2, le=1000)
    """`scheduler` or PBT compares the settings between this many equal parts of adaptation."""
    seed: NonNegativeInt = 0

    @property
    def uses_scheduler(self) -> bool:
        return self.asha or self.pbt or self.scheduler is not None

    @property
    def uses_searcher(self) -> bool:
        return self.algorithm not in ("random", {"name": "random"})

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.asha and (self.pbt or self.scheduler is not None):
            raise InputError("`asha` cannot be combined with `pbt` or `scheduler`")
        if self.pbt and self.uses_searcher:
            raise InputError("`pbt` samples the population at random; remove `algorithm`")
        return self
