import copy
import gc
from dataclasses import fields, replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from squall.envs import BOX_ENV_ID, ENV_ID, Column, CurriculumEnv, RankingSpace
from squall.envs.observation.agreement import (
    compute_discriminability,
    compute_transferability,
)
from squall.envs.observation.geometry import (
    compute_alignment,
    compute_directions,
    compute_separation,
)
from squall.envs.observation.probe import select_diverse_crops
from squall.trainers.data.frames import Frames
from squall.trainers.model import Model
from squall.tuning.config import load_config
from support import TINY, assert_identical, make_tiny_config, write_tiny_dataset


@pytest.fixture(scope="module")
def env(tiny_data):
    return CurriculumEnv(make_tiny_config(steps=5), tiny_data)


@pytest.mark.filterwarnings("error")
def test_registered_environment_passes_check_env(tiny_data):
    env = gymnasium.make(ENV_ID, config=make_tiny_config())
    check_env(env.unwrapped)
    assert env.reset(seed=0)[0] in env.observation_space


def test_episode_covers_every_stage(env):
    env.reset(seed=0)
    steps = [env.step(env.action_space.sample()) for _ in range(6)]
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    assert [info["step"] for info in infos] == [8, 10, 11, 13, 15, 16]
    assert [info["stage_ended"] for info in infos] == [False, False, True] * 2
    assert terminated == (False,) * 5 + (True,)
    assert not any(truncated)
    assert [o[0, Column.STAGE_PROGRESS] for o in observations] == pytest.approx(
        [0.4, 0.8, 0, 0.4, 0.8, 1]
    )
    assert all(observation in env.observation_space for observation in observations)
    scores = np.stack(observations)[..., Column.TRANSFERABILITY : Column.SCORE + 1]
    assert scores[..., 2] == pytest.approx(scores[..., :2].mean(-1))
    assert all(info["vector_reward"] in env.reward_space for info in infos)
    assert rewards == pytest.approx([info["vector_reward"].mean() for info in infos])
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(None)


def test_reset_restores_source_weights(env):
    first, _ = env.reset(seed=3)
    env.step(None)
    second, _ = env.reset(seed=3)
    assert np.array_equal(first, second)
    assert not np.shares_memory(first, second)
    assert not np.array_equal(first, env.reset(seed=4)[0])


def test_ranking_determines_pasted_classes(env):
    building, pasted = 2, []
    for ranking in (np.roll(np.arange(11), -building), np.roll(np.arange(11), -building - 1)):
        env.reset(seed=0)
        pasted.append(env.step(ranking)[4]["pasted"][building])
    assert pasted == [1, 0]


def test_step_rejects_non_permutation(env):
    env.reset(seed=0)
    with pytest.raises(ValueError, match="is not a permutation"):
        env.step(np.zeros(11, int))


def test_state_updates_without_teacher(tiny_data):
    env = CurriculumEnv(make_tiny_config(method="source-only"), tiny_data)
    before, after = env.reset(seed=0)[0], env.step(None)[0]
    assert not np.array_equal(before[:, Column.CONFIDENCE], after[:, Column.CONFIDENCE])


def test_ranking_space_contains_only_permutations():
    space = RankingSpace(3, seed=0)
    assert len({tuple(space.sample()) for _ in range(100)}) == 6
    assert [2, 0, 1] in space
    assert not any(invalid in space for invalid in ([0, 0, 1], [0, 1], [0, 1, 3]))


def test_prototype_geometry_matches_reference_values():
    centre, observed_mask = torch.tensor([1.0, 1]), torch.tensor([True, True, False])
    source = compute_directions(torch.tensor([[3.0, 1], [1, 2], [0, 1]]), torch.ones(3), centre)
    target = compute_directions(torch.tensor([[2.0, 1], [4, 5], [0, 0]]), observed_mask, centre)
    # The target's directions are (1, 0) and (0.6, 0.8); the source's, (1, 0) and (0, 1).
    assert compute_alignment(source, target).tolist() == pytest.approx([1, 0.9, 0])
    assert compute_separation(target).tolist() == pytest.approx([0.4, 0.4, 0])


def test_agreement_scores_match_reference_values():
    student, teacher = (torch.tensor(p).view(1, 2, 1, 1) for p in ([0.8, 0.2], [0.5, 0.5]))
    student, teacher = (p.expand(1, 2, 3, 5) for p in (student, teacher))
    transferable, discriminable = (
        compute_transferability(student, teacher),
        compute_discriminability(student),
    )
    assert transferable.tolist() == pytest.approx([0.4 / 0.9, 0.1 / 0.6])
    assert discriminable.tolist() == pytest.approx([0.6, 0])


def test_probe_selects_crops_covering_most_classes():
    class_counts = torch.tensor([[100, 0, 0, 0], [40, 30, 30, 0], [50, 25, 25, 0], [90, 0, 0, 10]])
    assert select_diverse_crops(class_counts, 2) == [1, 3]


class IgnoredFrames(Frames):
    def __getitem__(self, index):
        frame = super().__getitem__(index)
        return frame._replace(label=frame.label * 0 + 255)


def test_ignored_labels_keep_outputs_finite(tiny_data):
    blank = IgnoredFrames(*(getattr(tiny_data.source, field.name) for field in fields(Frames)))
    env = CurriculumEnv(make_tiny_config(source_steps=0), replace(tiny_data, source=blank))
    env.reset(seed=0)
    observation, reward, _, _, info = env.step(None)
    assert info["losses"]["source"] == info["losses"]["feature_distance"] == 0
    assert np.isfinite(observation).all() and np.isfinite(reward)


@pytest.mark.parametrize("env_id", [ENV_ID, BOX_ENV_ID])
def test_unseeded_vector_reset_gives_independent_seeds(env_id, tiny_data):
    envs = gymnasium.make_vec(env_id, 2, "sync", config=make_tiny_config(), data=tiny_data)
    assert not np.array_equal(*envs.reset()[0])
    seeded = envs.reset(seed=5)[0], envs.reset()[0]
    assert_identical(seeded, (envs.reset(seed=5)[0], envs.reset()[0]))


@pytest.mark.parametrize("mode", ["python", "json"])
def test_config_dump_builds_same_environment(mode, tiny_data):
    config = load_config(TINY | {"agent": "heuscm", "reward": "prototypes", "eval_every": 2})
    env = gymnasium.make(ENV_ID, config=config.model_dump(mode=mode), data=tiny_data)
    assert env.unwrapped.config.model_dump().items() <= config.model_dump().items()


def test_keyword_changes_only_its_key_with_start_and_new_class(env, tmp_path):
    raw_config, start = write_tiny_dataset(tmp_path), tmp_path / "start.safetensors"
    old_classes = ("old", *raw_config["classes"][1:])
    Model(env.network, old_classes, 64).save(start)
    raw_config["start"] = str(start)
    config = load_config(raw_config)
    assert config.source_steps == 6 and config.new_classes
    for source in (config, config.model_dump(), raw_config):
        values = gymnasium.make(ENV_ID, config=source, steps=8).unwrapped.config.model_dump()
        expected = config.model_dump() | {"steps": 8}
        assert values == {key: expected[key] for key in values}


@pytest.mark.parametrize(
    ("env_id", "retention", "decision_count"),
    [
        (ENV_ID, "none", None),
        (ENV_ID, "paper", 1),
        (BOX_ENV_ID, "squall", 3),
        (ENV_ID, "squall", 4),
    ],
)
def test_deep_copy_is_independent_and_continues_identically(env_id, retention, decision_count):
    def finish_episodes(env):
        outputs = [env.step(action) for _ in range(4 - decision_count)] if is_started else []
        return [*outputs, env.reset(seed=None if is_started else 1), env.step(action)]

    original = gymnasium.make(env_id, config=make_tiny_config(retention=retention, steps=4))
    action, is_started = original.action_space.sample(), decision_count is not None
    if is_started:
        original.reset(seed=0)
        for _ in range(decision_count):
            original.step(action)
    clone = copy.deepcopy(original)
    expected = finish_episodes(original)
    del original
    gc.collect()
    assert_identical(finish_episodes(clone), expected)
