"""The environment with vector wrappers, custom rewards and custom state columns."""

import copy
import io

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from squall.envs import BOX_ENV_ID, ENV_ID, Action, Column, CurriculumEnv, Reward, StateColumn
from squall.trainers.core.errors import DivergedError, InputError
from squall.trainers.model import Model
from support import TINY, make_tiny_config

SHORT_CONFIG = TINY | {"steps": 2, "source_steps": 1, "retention": "none"}


class StepCounter(StateColumn):
    steps = 0

    def update(self, result):
        self.steps += 1

    def measure(self, observation):
        return np.full(len(observation), self.steps)


class ExplicitStepCounter(StepCounter):
    def state_dict(self):
        return {"count": self.steps}

    def load_state_dict(self, state):
        self.steps = state["count"]


class NegatedCustomColumn(Reward):
    def measure(self, observation):
        return -observation[:, len(Column)]


class ScalarReward(Reward):
    def measure(self, observation):
        return 1.0


@pytest.mark.filterwarnings("error")
def test_box_environment_passes_check_env():
    check_env(gymnasium.make(BOX_ENV_ID, config=SHORT_CONFIG).unwrapped)


def test_box_action_equals_ranking_by_descending_score(tiny_data):
    ranked, scored = (
        gymnasium.make(i, config=SHORT_CONFIG, data=tiny_data) for i in (ENV_ID, BOX_ENV_ID)
    )
    scores = np.random.default_rng(0).normal(0, 3, 11)
    for env in (ranked, scored):
        env.reset(seed=1)
    assert np.array_equal(ranked.step((-scores).argsort())[0].ravel(), scored.step(scores)[0])
    with pytest.raises(DivergedError):
        scored.step(scores * np.nan)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        (ENV_ID, "sync"),
        (BOX_ENV_ID, "sync"),
        pytest.param(ENV_ID, "async", marks=pytest.mark.slow),
    ],
)
def test_vector_environment_reports_scores_in_last_info(name, mode):
    envs = gymnasium.make_vec(name, 2, mode, config=SHORT_CONFIG, render_mode="rgb_array", crop=40)
    envs.reset(seed=0)
    assert envs.render()[0].shape == (40, 40, 3)
    *_, first = envs.step(envs.action_space.sample())
    observations, _, terminated, _, last = envs.step(envs.action_space.sample())
    assert terminated.all() and observations in envs.observation_space
    assert "mean_miou" not in first
    assert last["mean_miou"] == pytest.approx((last["miou"]["night"] + last["miou"]["fog"]) / 2)
    envs.step(envs.action_space.sample())
    envs.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "load_config"),
        ({"config": "demo"}, "load_config"),
        ({"config": {"base": "demo"}}, "load_config"),
        ({"config": SHORT_CONFIG, "stepz": 3}, "did you mean 'steps'"),
        ({"config": make_tiny_config(), "reward": "prototype"}, "did you mean 'prototypes'"),
    ],
)
def test_invalid_config_error_names_the_fix(arguments, message):
    with pytest.raises(InputError, match=message):
        gymnasium.make(ENV_ID, **arguments)


def test_action_is_validated_and_applied(tiny_data):
    env = CurriculumEnv(make_tiny_config(), tiny_data)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(None)
    env.reset(seed=0)
    for action, message in (
        (np.linspace(0, 1, 11), "BOX_ENV_ID"),
        (Action(logit_offsets=[1, 2]), "must have shape"),
        (Action(loss_weights=-np.ones(11)), "negative"),
        (Action(pasted_share=2), "between 0 and 1"),
    ):
        with pytest.raises(ValueError, match=message):
            env.step(action)
    info = env.step(Action(loss_weights=np.zeros(11), pasted_share=0))[4]
    assert info["losses"]["mix"] == 0 and not info["pasted"].any()


@pytest.mark.parametrize("column", ["StepCounter", "ExplicitStepCounter"])
def test_custom_column_and_reward_resume(tiny_data, column):
    custom = {
        "reward": f"{__name__}:NegatedCustomColumn",
        "state_columns": [f"{__name__}:{column}"],
    }
    env, resumed = (CurriculumEnv(make_tiny_config(**custom), tiny_data) for _ in range(2))
    env.reset(seed=0)
    observation, reward, *_ = env.step(None)
    assert reward == -2 and observation in env.observation_space
    torch.save(env.state_dict(), saved := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert np.array_equal(resumed.get_observation(), observation)
    assert resumed.step(None)[1] == -4


def test_scalar_reward_is_rejected(tiny_data):
    env = CurriculumEnv(make_tiny_config(reward=f"{__name__}:ScalarReward"), tiny_data)
    env.reset(seed=0)
    with pytest.raises(InputError, match="one value for each of 11 classes"):
        env.step(None)


def test_prototype_reward_averages_alignment_and_separation(tiny_data):
    env = CurriculumEnv(make_tiny_config(reward="prototypes"), tiny_data)
    env.reset(seed=0)
    observation, *_, info = env.step(None)
    total = observation[:, Column.ALIGNMENT] + observation[:, Column.SEPARATION]
    assert info["vector_reward"] == pytest.approx(total / 2)


def test_source_reward_is_soft_iou_on_labelled_crops(tiny_data):
    env = CurriculumEnv(make_tiny_config(reward="restyled-source", retention="squall"), tiny_data)
    env.reset(seed=0)
    rewards = env.step(None)[4]["vector_reward"]
    assert rewards in env.reward_space
    reward = env.observer.reward
    labels = reward._crops[1]
    perfect = 50 * (labels[:, None] == torch.arange(11)[:, None, None]).float()
    env.trainer.student.register_forward_hook(lambda _, __, output: output._replace(logits=perfect))
    present = np.isin(np.arange(11), labels)
    assert reward.measure(env.get_observation()) == pytest.approx(1.0 * present, abs=0.01)
    assert rewards[present].max() < 0.9
    with pytest.raises(InputError, match="needs source images"):
        make_tiny_config(reward="restyled-source", source_free=True)


def test_guide_reward_is_soft_iou_and_does_not_affect_training(tiny_data, tmp_path):
    plain = CurriculumEnv(make_tiny_config(), tiny_data)
    guide = copy.deepcopy(plain.network)
    with torch.no_grad():
        guide.classifier.bias[3] += 100
    Model(guide, "scenes", 64).save(tmp_path / "guide.safetensors")
    reward = {"name": "guide-agreement", "guide": str(tmp_path / "guide.safetensors"), "crops": 3}
    guided = CurriculumEnv(make_tiny_config(reward=reward), tiny_data, plain.network)
    for env in (plain, guided):
        env.reset(seed=0)
        rewards = env.step(None)[4]["vector_reward"]
    assert guided.network.classifier.weight.equal(plain.network.classifier.weight)
    assert np.flatnonzero(rewards).tolist() == [3] and rewards[3] < 0.9
    with torch.no_grad():
        guided.trainer.student.classifier.bias[3] += 100
    assert guided.observer.reward.measure(guided.get_observation())[3] == pytest.approx(1, abs=0.01)


def test_state_excludes_refign_reference_images():
    env = CurriculumEnv(make_tiny_config(method="refign", stages=["night"], steps=12))
    env.reset(seed=0)
    state, teacher, results, skipped = env.observer.state, env.trainer.method.teacher, [], 0
    # Replace the teacher's features with the mean brightness of its first input image.
    teacher.register_forward_hook(
        lambda _, images, output: output._replace(
            features=output.features * 0 + images[0][0].mean()
        )
    )
    update = state.record_step
    state.record_step = lambda result: (results.append(result), update(result))
    for _ in range(5):
        env.step(None)
    for result in (result for result in results if result.losses):
        night = result.step.batch["target"]
        assert night.references[0].mean() - night.images[0].mean() > 0.02
        skipped += result.target is None
        if result.target is not None:
            feature_mean = result.target.features.float().mean()
            assert abs(feature_mean - night.images[0].mean()) < 0.005
    assert 0 < skipped < 10
