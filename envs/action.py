"""The action of an agent."""

from typing import Any, NamedTuple, Self

import numpy as np

from ..trainers.core.errors import DivergedError
from ..trainers.step import DEFAULT_WEIGHTING, ClassWeighting
from .ranking_space import RankingSpace

_VECTOR_FIELDS = "logit_offsets", "loss_weights", "keep_rates"


class Action(NamedTuple):
    """A class ranking for ClassMix, and optional per-class parameters. Arrays have shape (C,)."""

    ranking: np.ndarray | None = None
    """Class ids in descending paste priority. With `None`, ClassMix samples them uniformly."""
    logit_offsets: np.ndarray | None = None
    """Added to the method's logit offsets in predictions. A stage stores its last ones."""
    loss_weights: np.ndarray | None = None
    """Factors on the loss of each class's pixels. By default, `ranking` sets them."""
    pasted_share: float = DEFAULT_WEIGHTING.pasted_share
    """The fraction of a source crop's classes to paste, from the top of `ranking`."""
    keep_rates: np.ndarray | None = None
    """Factors on the weights of each class's pseudo-labels."""

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Convert a ranking, `None` or an `Action` to an `Action` of arrays."""
        action = value if isinstance(value, cls) else cls(value)
        vectors: dict[str, Any] = {
            name: np.asarray(values, np.float32)
            for name in _VECTOR_FIELDS
            if (values := getattr(action, name)) is not None
        }
        ranking = None if action.ranking is None else np.asarray(action.ranking)
        return action._replace(ranking=ranking, pasted_share=float(action.pasted_share), **vectors)

    @property
    def weighting(self) -> ClassWeighting:
        return ClassWeighting(*(getattr(self, name) for name in ClassWeighting._fields))

    def get_action_parameters(self) -> dict[str, Any]:
        """Return the non-default fields other than `ranking`, as JSON-serialisable keywords."""
        return {
            name: np.asarray(value, float).round(4).tolist()
            for name, value in self.weighting._asdict().items()
            if not np.array_equal(value, self._field_defaults[name])
        }

    def validate_fields(self, space: RankingSpace) -> None:
        if self.ranking is not None and self.ranking not in space:
            raise ValueError(
                f"ranking {self.ranking!r} is not a permutation of {len(space)} class ids; to act "
                "with one score per class, use squall.envs.BOX_ENV_ID"
            )
        for name in _VECTOR_FIELDS:
            if (values := getattr(self, name)) is None:
                continue
            if values.shape != space.shape:
                raise ValueError(f"{name} must have shape {space.shape}, not {values.shape}")
            if not np.isfinite(values).all():
                raise DivergedError(f"the agent diverged: {name} are not finite: {values}")
            if name != "logit_offsets" and values.min() < 0:
                raise ValueError(f"{name} must not be negative: {values}")
        if not 0 <= self.pasted_share <= 1:
            raise ValueError(f"pasted_share must be between 0 and 1, not {self.pasted_share}")
