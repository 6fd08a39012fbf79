import numpy as np
import pytest

from reports import PageParser, read_csv
from squall.envs import CurriculumEnv
from squall.trainers.core.errors import InputError
from squall.tuning import load_trajectories, train
from squall.tuning.report import contents
from squall.tuning.storage.run_directory import RunDirectory
from support import TINY, call_cli, make_tiny_config

ORACLE = TINY | {"reward": "oracle-iou", "retention": "none", "agent": "weakest"}


def test_reward_is_the_scored_iou_and_every_output_says_oracle(tmp_path, capsys, monkeypatch):
    assert train(ORACLE, tmp_path)["oracle"].all()
    assert f"{tmp_path.name} (oracle)" in capsys.readouterr().out
    results, decisions = RunDirectory(tmp_path).read_results(), load_trajectories(tmp_path)
    for step, iou in ((12, results["iou"][1][0]), (18, results["iou"][2][1])):
        rewards = decisions.query(f"step == {step} and oracle")["reward"]
        assert rewards.any()
        assert rewards.tolist() == pytest.approx([(value or 0) / 100 for value in iou], abs=1e-6)

    monkeypatch.setattr(contents, "render_figures", lambda *_: [])
    assert call_cli("report", tmp_path) == 0
    report = tmp_path / "report"
    assert "read the labels of the frames" in PageParser(report / "index.html").text
    assert "all runs (oracle) &" in (report / "tables.tex").read_text()
    for path in report.glob("*.csv"):
        assert all("oracle" in str(row.values()) for row in read_csv(path)), path
    assert all(b"oracle" in path.read_bytes() for path in tmp_path.rglob("events.out.*"))


def test_environment_opens_the_labels_itself():
    env = CurriculumEnv(ORACLE, steps=2, stages=["fog"])
    env.reset(seed=0)
    info = env.step(None)[4]
    assert np.any(info["vector_reward"]) and info["vector_reward"] in env.reward_space


def test_target_without_val_is_rejected():
    targets = [TINY["targets"][0], TINY["targets"][1] | {"val": None}]
    with pytest.raises(InputError, match="reward 'oracle-iou' needs a `val` for fog"):
        make_tiny_config(reward="oracle-iou", targets=targets)
