"""The examples of docs/environment.md."""

import re
import subprocess
import sys

import pytest

from squall.envs import Column
from support import ROOT, TINY, call_cli, write_config


def find_example(keyword):
    page = (ROOT / "docs/environment.md").read_text("utf-8")
    return next(code for code in re.findall("```python\n(.*?)```", page, re.S) if keyword in code)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["stable_baselines3", "ray.rllib"])
def test_library_ppo_trains_on_box_environment(tmp_path, library):
    command = [sys.executable, "-c", find_example(library)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert "16" in process.stdout.replace(".0", "").splitlines()


def test_learning_agent_trains_on_custom_reward_and_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_signals.py").write_text(find_example("my_signals"))
    signals = {"reward": "my_signals:Certainty", "state_columns": ["my_signals:PredictedShare"]}
    agent = {"agent": {"name": "heuscm", "decisions_per_update": 2}, "stages": ["fog"]}
    config = write_config(tmp_path / "c.yaml", TINY | signals | agent)
    assert call_cli("train", config, "--out", "run") == 0


def test_every_column_is_documented():
    page = (ROOT / "docs/environment.md").read_text("utf-8")
    assert [column.name for column in Column if f"`{column.name}`" not in page] == []
