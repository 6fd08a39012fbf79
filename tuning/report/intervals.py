"""Paired t-intervals over seeds, and the seed count that a significant result would need."""

import statistics
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ...trainers.inference.metrics import compute_optional_mean

_CONFIDENCE, _POWER = 0.95, 0.8
_MAX_SEED_COUNT = 100
_SEED_COUNTS = np.arange(2, _MAX_SEED_COUNT + 1)
# For each seed count, the smallest effect size that the test detects with probability `_POWER`.
_MIN_EFFECT_SIZES = (
    stdtrit(_SEED_COUNTS - 1, (1 + _CONFIDENCE) / 2) + stdtrit(_SEED_COUNTS - 1, _POWER)
) / _SEED_COUNTS**0.5


def compute_margin(deviation: Any, sample_count: Any) -> Any:
    """Return the half-width of the 95% t-interval, for scalars or arrays."""
    return stdtrit(sample_count - 1, (1 + _CONFIDENCE) / 2) * deviation / sample_count**0.5


class Difference(NamedTuple):
    pair_count: int
    mean: float | None = None
    margin: float | None = None

    @property
    def sign(self) -> int:
        """The sign of `mean` if the interval excludes zero, else 0."""
        if self.mean is None or self.margin is None or abs(self.mean) <= self.margin:
            return 0
        return 1 if self.mean > 0 else -1

    @property
    def required_seed_count(self) -> int | None:
        """The total seed count needed at the measured effect size, capped at the maximum + 1."""
        if self.sign or self.mean is None or not self.margin:
            return None
        deviation = self.margin / compute_margin(1, self.pair_count)
        sufficient = _SEED_COUNTS[_MIN_EFFECT_SIZES * deviation <= abs(self.mean)]
        return int(sufficient[0]) if len(sufficient) else _MAX_SEED_COUNT + 1

    def describe_outcome(self, if_higher: str, if_lower: str) -> str:
        if self.margin is None:
            return "too few seeds" if self.pair_count else "no seed in common"
        if self.sign:
            return if_higher if self.sign > 0 else if_lower
        if not (count := self.required_seed_count):
            return "identical"
        estimate = f"about {count}" if count <= _MAX_SEED_COUNT else f"over {_MAX_SEED_COUNT}"
        return f"not significant (needs {estimate} seeds)"

    def __str__(self) -> str:
        if self.mean is None:
            return "n/a"
        if self.margin is None:
            return f"{self.mean:+z.1f}"
        low, high = self.mean - self.margin, self.mean + self.margin
        return f"{self.mean:+z.1f} [{low:+z.1f}, {high:+z.1f}]"


def compute_paired_difference(values: dict[int, float], baseline: dict[int, float]) -> Difference:
    """Subtract `baseline` from `values` on the seeds that both have."""
    differences = [value - baseline[seed] for seed, value in values.items() if seed in baseline]
    if (count := len(differences)) < 2:
        return Difference(count, compute_optional_mean(differences))
    margin = compute_margin(statistics.stdev(differences), count)
    return Difference(count, statistics.fmean(differences), float(margin))
