import numpy as np
import pytest
from scipy import stats

from squall.tuning.report.intervals import compute_paired_difference


def test_interval_matches_scipy_on_common_seeds():
    difference = compute_paired_difference({0: 42, 1: 45, 2: 47.5, 9: 0}, {2: 45, 1: 43, 0: 40.3})
    low, high = stats.ttest_rel([42, 45, 47.5], [40.3, 43, 45]).confidence_interval()
    assert (
        difference.pair_count,
        difference.mean - difference.margin,
        difference.mean + difference.margin,
    ) == pytest.approx((3, low, high))
    assert (
        compute_paired_difference({0: 50}, {0: 1}).describe_outcome("better", "worse")
        == "too few seeds"
    )


def test_required_seed_count_has_80_percent_power():
    differences = {0: 3.0, 1: -1.0, 2: 1.0}
    difference = compute_paired_difference(differences, dict.fromkeys(differences, 0))
    seeds = difference.required_seed_count
    assert f"needs about {seeds} seeds" in difference.describe_outcome("better", "worse")
    trials = np.random.default_rng(0).normal(1, 2, (4000, seeds))
    assert (stats.ttest_1samp(trials, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(0.8, 0.05)
    assert (
        compute_paired_difference(differences, differences).describe_outcome("better", "worse")
        == "identical"
    )
