import pytest

from squall.tuning.tracking.scores import Scores


def make_scores(miou, domains, stages=None, **fields):
    iou = [[None if score is None else [score] for score in row] for row in miou]
    stages = stages or [[name] for name in domains]
    return Scores(domains, ["road"], stages, iou, [None] * len(iou), **fields)


def test_forgetting_matches_the_published_mic_row():
    final = [34.7, 65.8, 78.4, 65.2]
    rows = [[0] * 4, [41.9, 0, 0, 0], [0, 68.6, 0, 0], [0, 0, 79.7, 0], final]
    scores = make_scores(rows, ["night", "rain", "fog", "snow"])
    assert scores.compute_forgetting() == pytest.approx(11.3)
    assert scores.compute_mean_miou() == pytest.approx(61.025)


def test_peak_forgetting_is_not_offset_by_later_gains():
    scores = make_scores([[90, 0, 0], [30, 0, 0], [45, 50, 0], [40, 44, 60]], ["a", "b", "c"])
    assert scores.compute_forgetting() == pytest.approx(-10 + 6)
    assert scores.compute_peak_forgetting() == pytest.approx(5 + 6)


def test_aggregates_exclude_unscored_and_untrained_targets():
    rows = [[10, None, 5], [30, None, 5], [20, None, 99]]
    scores = make_scores(rows, ["a", "b", "only scored"], [["a"], ["b"]])
    assert (scores.compute_mean_miou(), scores.compute_forgetting()) == (20, 10)
    assert scores.find_worst_class() == (20, "road")


def test_aggregates_are_none_without_labels():
    results = make_scores([[None], [None]], ["a"]).to_results()
    assert [results[key] for key in ("mean_miou", "forgetting", "peak_forgetting")] == [None] * 3


@pytest.mark.parametrize(
    ("box_domains", "expected"),
    [(["a"], [40, 0, 70, 10]), (["a", "b"], [55, 10, None, None]), ([], [55, 10, None, None])],
)
def test_box_and_mask_targets_are_aggregated_separately(box_domains, expected):
    scores = make_scores([[60, 20], [80, 30], [70, 40]], ["a", "b"], box_domains=box_domains)
    results = Scores.from_results(scores.to_results()).to_results()
    keys = "mean_miou", "forgetting", "box_miou", "box_forgetting"
    assert [results[key] for key in keys] == expected
