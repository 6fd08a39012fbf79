import pytest
from scipy import stats

from reports import (
    MEAN_MIOU,
    filter_rows,
)
from support import call_cli


def test_class_tables_and_curves_aggregate_all_seeds(sweep):
    assert call_cli("report", sweep) == 0
    report, road_in_fog = sweep / "report", {"class": "road", "weather": "fog"}
    low, high = stats.ttest_rel(MEAN_MIOU["rare"], MEAN_MIOU["none"]).confidence_interval()
    (gain,) = filter_rows(report / "class-differences.csv", settings="agent=rare", **road_in_fog)
    assert [float(gain[key]) for key in ("difference", "95% margin")] == pytest.approx(
        [(high + low) / 2, (high - low) / 2], abs=1e-3
    )
    (score,) = filter_rows(report / "classes.csv", settings="agent=rare", **road_in_fog)
    assert (score["final IoU"], score["forgetting"]) == ("44.833", "0.0")
    (pair,) = filter_rows(
        report / "pairs.csv", settings="agent=random", baseline="agent=rare", measure="mean mIoU"
    )
    assert pair["difference"] == "-2.0"
    (rank,) = filter_rows(report / "ranks.csv", settings="agent=rare", **road_in_fog)
    assert rank["mean rank"] == "2.0"
    road = {"settings": "agent=rare", "class": "road"}
    rewards = filter_rows(report / "curves.csv", measure="reward", **road)
    assert {(r["lowest"], r["mean"], r["highest"]) for r in rewards} == {("0.0", "0.25", "0.5")}
    iou = filter_rows(report / "curves.csv", measure="IoU", **road)
    assert [row["step"] for row in iou] == ["6", "10", "12", "16", "18"]
