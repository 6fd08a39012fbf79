"""The agent interface, and the learning agent of docs/agents.md."""

import re

import numpy as np
import pytest

from squall.agents import AGENTS, Transition
from squall.envs.observation.layout import make_observation_space
from squall.tuning import load_results
from squall.tuning.storage.run_directory import RunDirectory
from support import ROOT, TINY, call_cli, read_model_bytes, write_config

PAGE = (ROOT / "docs/agents.md").read_text("utf-8")


@pytest.fixture
def bandit_class(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_bandit.py").write_text(re.search("(# my_bandit.py.*?)```", PAGE, re.S)[1])
    return AGENTS.get_class("my_bandit:Bandit")


def test_every_transition_field_is_documented():
    assert [name for name in Transition._fields if f"| `{name}` |" not in PAGE] == []


def test_documented_bandit_learns_which_classes_gain(bandit_class):
    space = make_observation_space(4, 1)
    agent = bandit_class(AGENTS.parse_settings("my_bandit:Bandit"), space, 0)
    observation, reward = space.sample(), np.zeros(4)
    for _ in range(30):
        ranking = agent.act(observation)
        pasted = np.argsort(ranking) < 2
        reward = reward + pasted * [-0.02, 0.01, -0.02, 0.03]
        info = {"vector_reward": reward, "pasted": pasted, "stage_ended": False}
        agent.observe(Transition(observation, ranking, observation, info))
    assert agent.act(observation)[:2].tolist() == [3, 1]


def test_agent_without_state_dict_resumes_exactly(bandit_class, tmp_path, monkeypatch):
    def act_or_interrupt(agent, observation):
        if next(countdown, None) is None:
            raise KeyboardInterrupt
        return original_act(agent, observation)

    raw_config = TINY | {"agent": {"name": "my_bandit:Bandit", "noise": 1e-5}}
    command = "train", write_config(tmp_path / "c.yaml", raw_config), "--out"
    assert call_cli(*command, tmp_path / "uninterrupted") == 0
    countdown, original_act = iter(range(4)), bandit_class.act
    with monkeypatch.context() as patch:
        patch.setattr(bandit_class, "act", act_or_interrupt)
        assert call_cli(*command, tmp_path / "resumed") != 0
    assert load_results(tmp_path / "resumed")["status"].item() == "unfinished"
    assert call_cli(*command, tmp_path / "resumed") == 0
    assert RunDirectory(tmp_path / "resumed").read_results()["resumed_from"] == [14]
    assert read_model_bytes(tmp_path / "resumed") == read_model_bytes(tmp_path / "uninterrupted")
