"""Logit offsets and the oracle."""

import numpy as np
import pytest
import torch

from squall.agents import AGENTS, make_agent, run_decision
from squall.agents.controls import FinishedRun, RunContext
from squall.agents.oracle_labels import LabelledPixels
from squall.envs import Action, Column, CurriculumEnv
from squall.trainers.data.dataset import open_data
from support import TINY, make_tiny_config


def test_oracle_offsets_cancel_logit_bias():
    rng = torch.Generator().manual_seed(0)
    labels, bias = torch.randint(6, (2000,), generator=rng), torch.randn(6, generator=rng) / 2
    logits = 2 * torch.eye(6)[:, labels] + torch.randn(6, 2000, generator=rng) + bias[:, None]
    assert np.corrcoef(LabelledPixels(logits, labels).optimize_offsets(), bias)[0, 1] < -0.9


@pytest.mark.parametrize("name", ["balanced", "heuscm", "rllib-fair", "oracle"])
def test_requested_offsets_are_applied_exactly_once(name):
    deployed, settings = [], name if name == "balanced" else {"name": name, "offsets": True}
    for adjustment in (0, 0.5):
        method = TINY["method"] | {"logit_adjustment": adjustment}
        config = make_tiny_config(
            agent=settings, method=method, stages=["fog"], steps=4, source_steps=0
        )
        data, scoring = open_data(config)
        env = CurriculumEnv(config, data)
        run = RunContext(list, env, scoring.targets)
        agent = make_agent(config.agent, env.observation_space, 0, run)
        observation, _ = env.reset(seed=0)
        while not env.trainer.finished:
            observation = run_decision(env, agent, observation).next_observation
        deployed.append(
            env.trainer.get_model()
            .predictor.build_expert_network(0)
            .logit_offsets.flatten()
            .numpy()
        )
    assert deployed[0] == pytest.approx(deployed[1], abs=0.01)
    assert deployed[0].std() > 0.1


@pytest.fixture(scope="module")
def mic_env():
    config = make_tiny_config(stages=["fog"], steps=2, source_steps=0)
    data, scoring_data = open_data(config)
    env = CurriculumEnv(config, data)
    env.reset(seed=0)
    return env, scoring_data.targets


@pytest.mark.parametrize("name", sorted(AGENTS.entries.keys() - {"balanced", "ael"}))
def test_agents_set_only_the_ranking_by_default(name, mic_env):
    env, splits = mic_env
    curriculum = {"step": [4], "rank": [[*range(1, 12)]], "levers": [{"pasted_share": 0.9}]}
    runs = [FinishedRun("heuscm", seed, curriculum) for seed in (0, 1)]
    settings = {"name": name} | ({"rankings": "sweep"} if name in ("replay", "same-area") else {})
    context = RunContext(lambda _: runs, env, splits)
    agent = make_agent(AGENTS.parse_settings(settings), env.observation_space, 0, context)
    observation = env.get_observation()
    assert observation[:, Column.MISSING_OFFSET].any()
    assert Action.from_value(agent.act(observation)).get_action_parameters() == {}
