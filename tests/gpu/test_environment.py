"""Observations and rewards on a GPU must match the CPU's."""

import numpy as np
import pytest

from gpu_support import CACHED, PLAIN
from squall.envs import CurriculumEnv
from squall.envs.rewards import REWARDS
from support import TINY, make_tiny_config

pytestmark = pytest.mark.gpu

TARGETS = [TINY["targets"][0] | {"labelled": {"scenes": 4, "offset": 30}}]
SETTINGS = PLAIN | {"targets": TARGETS, "retention": "none", "source_steps": 0, "steps": 4}


def run_decision(**changes):
    env = CurriculumEnv(make_tiny_config(**SETTINGS | changes))
    env.reset(seed=0)
    observation, *_, info = env.step(None)
    return observation, info["vector_reward"]


@pytest.mark.parametrize("inputs", [{}, CACHED], ids=["pixels", "tokens"])
@pytest.mark.parametrize("reward", sorted(set(REWARDS.entries) - {"guide-agreement"}))
def test_decision_matches_cpu(reward, inputs):
    gpu, cpu = (run_decision(reward=reward, device=device, **inputs) for device in ("cuda", "cpu"))
    for actual, expected in zip(gpu, cpu, strict=True):
        assert np.linalg.norm(actual - expected) <= 0.1 * np.linalg.norm(expected)
