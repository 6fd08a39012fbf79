import pytest
from scipy import stats

from reports import PageParser, filter_rows, read_csv
from support import call_cli


def read_effects(sweep):
    assert call_cli("report", sweep) == 0
    return {
        row["effect"]: (int(row["pairs"]), float(row["difference"]))
        for row in filter_rows(sweep / "report/effects.csv", measure="mean mIoU")
    }


def test_each_key_has_mean_and_conditional_effects(factorial_sweep):
    assert read_effects(factorial_sweep) == {
        "retention=squall vs none": (3, 12),
        "retention=squall vs none, with agent=none": (3, 10),
        "retention=squall vs none, with agent=heuscm": (3, 14),
        "agent=heuscm vs none": (3, 5),
        "agent=heuscm vs none, with retention=none": (3, 3),
        "agent=heuscm vs none, with retention=squall": (3, 7),
    }
    text = PageParser(factorial_sweep / "report/index.html").text
    assert text.index("agent=heuscm vs none") < text.index("Final scores")


def test_class_effect_has_one_sample_per_seed(factorial_sweep):
    assert call_cli("report", factorial_sweep) == 0
    path = factorial_sweep / "report/class-effects.csv"
    road, car, _ = filter_rows(path, effect="agent=heuscm vs none", weather="fog")
    low, high = stats.ttest_1samp([8, 10, 12], 0).confidence_interval()
    assert (road["class"], road["pairs"], road["difference"]) == ("road", "3", "10.0")
    assert float(road["95% margin"]) == pytest.approx((high - low) / 2, abs=1e-3)
    assert (car["class"], car["difference"]) == ("car", "0.0")


def test_mean_effect_omits_a_seed_that_one_arm_lacks(factorial_sweep):
    (factorial_sweep / "run-11/results.json").unlink()
    effects = read_effects(factorial_sweep)
    assert effects["agent=heuscm vs none"] == (2, 4.5)
    assert effects["agent=heuscm vs none, with retention=none"] == (3, 3)
    path = factorial_sweep / "report/class-effects.csv"
    road = filter_rows(path, effect="agent=heuscm vs none", weather="fog")[0]
    assert (road["pairs"], road["difference"]) == ("2", "9.0")


def test_effect_with_one_pair_names_the_other_settings(factorial_sweep):
    for index in (9, 10, 11):
        (factorial_sweep / f"run-{index}/results.json").unlink()
    assert read_effects(factorial_sweep) == {
        "retention=squall vs none, with agent=none": (3, 10),
        "agent=heuscm vs none, with retention=none": (3, 3),
    }


def test_single_key_has_no_separate_effects(sweep):
    assert call_cli("report", sweep) == 0
    assert read_csv(sweep / "report/effects.csv") == []
