"""The action space."""

from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete
from gymnasium.vector.utils import batch_space


class RankingSpace(MultiDiscrete):
    """The permutations of the class ids. `batch` is the leading shape in a vector environment."""

    def __init__(
        self, class_count: int, seed: int | None = None, batch: tuple[int, ...] = ()
    ) -> None:
        super().__init__(np.full((*batch, class_count), class_count), seed=seed)

    def sample(self, mask: Any = None, probability: Any = None) -> np.ndarray:
        if mask is not None or probability is not None:
            raise ValueError(
                "RankingSpace.sample is uniform: `mask` and `probability` must be None"
            )
        return self.np_random.permuted(np.indices(self.shape)[-1], axis=-1)

    def contains(self, x: Any) -> bool:
        return super().contains(x) and bool((np.sort(x) == np.arange(self.shape[-1])).all())

    def __repr__(self) -> str:
        batch = f", batch={self.shape[:-1]}" if self.shape[:-1] else ""
        return f"RankingSpace({self.shape[-1]}{batch})"


@batch_space.register(RankingSpace)
def _batch_ranking_space(space: RankingSpace, n: int = 1) -> RankingSpace:
    return RankingSpace(space.shape[-1], batch=(n, *space.shape[:-1]))
