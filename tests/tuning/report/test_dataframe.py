import numpy as np
import pytest

from reports import (
    MEAN_MIOU,
)
from squall.tuning.report.dataframe import load_results
from squall.tuning.storage.run_directory import RunDirectory


def test_load_results_returns_one_row_per_run(run, sweep):
    frame = load_results(str(sweep))
    assert len(frame) == 12
    assert frame.groupby("agent")["mean_miou"].mean().dropna().to_dict() == pytest.approx(
        {agent: np.mean(scores) for agent, scores in MEAN_MIOU.items()}
    )
    assert frame["seed"].tolist() == [0, 1, 2] * 4
    assert frame["status"].tolist()[-3:] == ["failed", "unfinished", "waiting"]
    (row,), results = load_results(run).to_dict("records"), RunDirectory(run).read_results()
    assert (row["agent"], row["miou/fog"]) == ("rare", results["miou"][-1][1])
    assert row["iou/road"] == pytest.approx(np.mean([iou[0] for iou in results["iou"][-1]]))
