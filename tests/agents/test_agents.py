import copy
import io
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from squall.agents import AGENTS, Transition
from squall.agents.controls import FinishedRun, RunContext
from squall.agents.heuscm.class_features import compute_class_features
from squall.agents.heuscm.fairness import compute_fair_targets
from squall.envs import Action, Column, RankingSpace
from squall.envs.observation.layout import make_observation_space
from squall.trainers.core.errors import DivergedError, InputError
from support import assert_identical

CLASS_COUNT = 8
CONTROLS = {"oracle", "replay", "same-area"}
LEARNERS = ["heuscm", "rllib-fair", "rllib-ppo"]
ASCENDING = [*range(1, CLASS_COUNT + 1)]
SPACE = make_observation_space(CLASS_COUNT, feature_dim=4)


def make_agent(name, seed=0, **settings):
    """Build an agent. Learners start from random weights unless `settings` has `pretrained`."""
    settings = {"pretrained": False} | settings if name in LEARNERS else settings
    return AGENTS.get_class(name)(AGENTS.parse_settings({"name": name, **settings}), SPACE, seed)


class SimulatedTraining:
    """Class scores that converge to a higher level while pasted, or a lower if `effect` < 0."""

    def __init__(self, effect=1.0, noise=0.001):
        self.ceilings = np.linspace(0.35, 1, CLASS_COUNT)
        self.scores = self.ceilings / 2
        self.effect = effect
        self.noise = noise
        self.rng = np.random.default_rng(0)

    def get_observation(self):
        observation = np.zeros(SPACE.shape, np.float32)
        observation[:, Column.SCORE] = self.scores + self.rng.normal(0, self.noise, CLASS_COUNT)
        observation[:, Column.SOURCE_SHARE] = self.ceilings / self.ceilings.sum()
        return observation

    def run_agent(self, agent, decision_count):
        observation, history = self.get_observation(), []
        for _ in range(decision_count):
            ranking = Action.from_value(agent.act(observation)).ranking
            order = self.rng.permutation(CLASS_COUNT) if ranking is None else ranking
            pasted = np.argsort(order) < CLASS_COUNT // 2
            asymptote = self.ceilings * (0.5 + 0.5 * self.effect * pasted)
            self.scores += 0.05 * (asymptote - self.scores)
            next_observation = self.get_observation()
            info = {"vector_reward": next_observation[:, Column.SCORE], "stage_ended": False}
            agent.observe(Transition(observation, ranking, next_observation, info))
            observation = next_observation
            history.append(self.scores.copy())
        return np.mean(history[-decision_count // 4 :], 0)


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("hardest", Column.CONFIDENCE, [3, 1, 0, 2]),
        ("easiest", Column.CONFIDENCE, [2, 0, 1, 3]),
        ("rare", Column.SOURCE_SHARE, [3, 1, 0, 2]),
    ],
)
def test_heuristics_rank_by_their_column(name, column, expected):
    observation = np.zeros((4, len(Column)), np.float32)
    observation[:, column] = [0.5, 0.3, 0.9, 0.1]
    assert make_agent(name).act(observation).tolist() == expected


def test_ael_keeps_pseudo_labels_in_proportion_to_missing_confidence():
    observation = np.zeros((3, len(Column)), np.float32)
    observation[:, Column.SOURCE_CONFIDENCE] = [0.9, 0.5, 0.75]
    assert make_agent("ael").act(observation).keep_rates == pytest.approx([0.2, 1, 0.5])


def test_blda_ranks_under_predicted_classes_first():
    observation, confusion = np.zeros(SPACE.shape, np.float32), np.eye(CLASS_COUNT)
    confusion[5, [5, 2]] = 0.4, 0.6
    observation[:, -CLASS_COUNT:] = confusion
    assert make_agent("blda").act(observation)[[0, -1]].tolist() == [5, 2]


def test_weakest_ranks_by_latest_reward_after_resume():
    agent, resumed, observation = make_agent("weakest"), make_agent("weakest"), np.zeros((4, 1))
    assert agent.act(observation) is None
    rewards = {"vector_reward": np.array([0.5, 0.3, 0.9, 0.1])}
    agent.observe(Transition(observation, None, observation, rewards))
    resumed.load_state_dict(agent.state_dict())
    assert resumed.act(observation).tolist() == [3, 1, 0, 2]
    format_2_state = {"rng": agent.rng.bit_generator.state, "latest_reward": [1.0, 2, 3, 0]}
    resumed.load_state_dict(format_2_state)
    assert resumed.act(observation).tolist() == [3, 0, 1, 2]


@pytest.mark.parametrize("name", sorted(AGENTS.entries.keys() - CONTROLS))
def test_every_agent_resumes_exactly(name, caplog):
    agent, saved = make_agent(name), io.BytesIO()
    SimulatedTraining().run_agent(agent, 21)
    torch.save(agent.state_dict(), saved)
    restored = make_agent(name, seed=5)
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert np.array_equal(
        SimulatedTraining().run_agent(agent, 30), SimulatedTraining().run_agent(restored, 30)
    )
    assert_identical(agent.state_dict(), restored.state_dict())
    ranking = Action.from_value(agent.act(SimulatedTraining().get_observation())).ranking
    assert ranking is None if name == "none" else ranking in RankingSpace(CLASS_COUNT)
    assert "does not restore" not in caplog.text


@cache
def compute_final_scores(name, effect=1.0, **settings):
    return SimulatedTraining(effect).run_agent(make_agent(name, **settings), 1500)


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_with_zero_alpha_beats_random_mean(name):
    assert (
        compute_final_scores(name, alpha=0).mean() > compute_final_scores("random").mean() + 0.005
    )


@pytest.mark.parametrize("name", LEARNERS)
def test_larger_alpha_raises_worst_class_score(name):
    worst = [compute_final_scores(name, alpha=alpha).min() for alpha in (0, 4)]
    assert worst[0] < compute_final_scores("random").min() < worst[1] - 0.02


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_follows_reward_when_pasting_is_harmful(name):
    assert (
        compute_final_scores(name, -0.8).min() > compute_final_scores("random", -0.8).min() + 0.02
    )


@pytest.mark.parametrize("name", ["heuscm", "rllib-fair"])
def test_learner_is_unbiased_by_regression_to_the_mean(name):
    """A low score is partly noise, so it rises on average for any ranking."""
    simulation, agent = SimulatedTraining(-0.8, noise=0.02), make_agent(name)
    assert simulation.run_agent(agent, 1500).min() > compute_final_scores("random", -0.8).min()


@pytest.mark.parametrize("switch", ["state_encoder", "key_features", "fair_gradient", None])
def test_each_heuscm_switch_changes_the_update(switch):
    full, ablated = make_agent("heuscm"), make_agent("heuscm", **{switch: False} if switch else {})
    ablated.policy.load_state_dict(full.policy.state_dict(), strict=False)
    assert_identical(full.policy.class_gen.state_dict(), ablated.policy.class_gen.state_dict())
    collector = make_agent("heuscm", decisions_per_update=99)
    SimulatedTraining().run_agent(collector, 16)
    for agent in (full, ablated):
        for _ in range(3):
            agent.update_policy([torch.utils.data.default_collate(collector.rollout_buffer)])
    learned = (agent.policy.class_gen.actor[2].weight for agent in (full, ablated))
    assert torch.allclose(*learned, atol=1e-4) == (switch is None)


@pytest.mark.parametrize("name", LEARNERS)
def test_critic_tracks_reward_absent_from_observation(name):
    agent, reward = make_agent(name), np.linspace(-3, 5, CLASS_COUNT)
    observation = np.zeros(SPACE.shape, np.float32)
    for _ in range(33):
        info = {"vector_reward": reward, "stage_ended": False}
        agent.observe(Transition(observation, agent.act(observation), observation, info))
    assert agent.diagnostics()["value"] == pytest.approx(reward, abs=0.02)


@pytest.mark.parametrize("name", LEARNERS)
def test_diverged_policy_raises_error(name):
    with pytest.raises(DivergedError, match=f"agent '{name}' diverged"):
        SimulatedTraining().run_agent(make_agent(name, learning_rate=1e30), 80)


def test_advantages_do_not_cross_episode_boundaries(monkeypatch):
    collector, returns = make_agent("rllib-fair", decisions_per_update=99), []
    SimulatedTraining().run_agent(collector, 16)
    first, second = (
        torch.utils.data.default_collate(collector.rollout_buffer[n : n + 8]) for n in (0, 8)
    )

    def record_targets(*arguments):
        returns.append((targets := compute_fair_targets(*arguments))[1])
        return targets

    monkeypatch.setattr("squall.agents.rllib.learner.compute_fair_targets", record_targets)
    for slope in (0, 1):
        rewards = second["reward"] + slope * torch.arange(8)[:, None]
        make_agent("rllib-fair").update_policy([first, second | {"reward": rewards}])
    assert torch.equal(returns[0][:8], returns[1][:8])
    assert not torch.equal(returns[0][8:], returns[1][8:])


@pytest.mark.parametrize("name", ["heuscm", "rllib-fair"])
def test_paired_rollouts_cancel_noise_that_hides_the_effect_of_a_ranking(name):
    """Only the class with the highest `SCORE` gains from its rank, by 1% of the shared noise."""
    agent, rng = make_agent(name, alpha=0, learning_rate=0.02), np.random.default_rng(0)
    observation = SimulatedTraining().get_observation()
    observations = torch.tensor(observation).expand(4, -1, -1)
    for _ in range(30):
        noise, rollouts = rng.random((4, CLASS_COUNT)), []
        for _ in range(2):
            rankings = np.stack([agent.act(observation) for _ in range(4)])
            gains = np.zeros_like(noise)
            gains[:, -1] = -0.01 * rankings.argsort(1)[:, -1] / CLASS_COUNT
            rollout = {"observation": observations, "next_observation": observations}
            rollout |= {"ranking": torch.tensor(rankings), "cut": torch.arange(4) == 3}
            rollouts.append(rollout | {"reward": torch.tensor(noise + gains.cumsum(0)).float()})
        pairs = zip(rollouts, rollouts[::-1], strict=True)
        agent.update_policy([own | {"paired_reward": other["reward"]} for own, other in pairs])
    assert agent.policy(observations[0])[0].argmax() == CLASS_COUNT - 1


def test_shipped_policy_is_default_and_adapts():
    agent = AGENTS.get_class("heuscm")(AGENTS.parse_settings("heuscm"), SPACE, seed=0)
    assert agent.shipped_policy.stat().st_size < 2**20
    assert_identical(agent.policy.state_dict(), load_file(agent.shipped_policy))
    assert (
        SimulatedTraining(-0.8).run_agent(agent, 1500).min()
        > compute_final_scores("random", -0.8).min() + 0.02
    )


def test_disabled_component_leaves_other_weights_pretrained():
    full, ablated = (make_agent("heuscm", pretrained=True, key_features=on) for on in (True, False))
    assert_identical(full.policy.class_gen.state_dict(), ablated.policy.class_gen.state_dict())


def test_vae_decoder_is_frozen_after_warm_up():
    agent, states = (
        make_agent("heuscm"),
        compute_class_features(torch.tensor(SimulatedTraining().get_observation())),
    )
    vae = agent.policy.vae
    untrained = vae.compute_reconstruction_loss(states)
    SimulatedTraining().run_agent(agent, 16)
    assert vae.compute_reconstruction_loss(states) < untrained / 4
    before = copy.deepcopy(vae)
    SimulatedTraining().run_agent(agent, 16)
    assert_identical(vae.decoder.state_dict(), before.decoder.state_dict())
    assert not vae.encoder[0].weight.equal(before.encoder[0].weight)


@pytest.mark.parametrize("alpha", [0, 1, 4])
def test_zero_rewards_keep_policy_finite(alpha):
    agent, simulation = make_agent("heuscm", alpha=alpha), SimulatedTraining()
    simulation.ceilings[0] = simulation.scores[0] = 0
    simulation.run_agent(agent, 40)
    assert all(value.isfinite().all() for value in agent.policy.parameters())


@pytest.mark.parametrize("name", LEARNERS)
def test_saved_policy_loads_for_other_class_counts_and_backbones(tmp_path, name):
    trained = make_agent(name)
    SimulatedTraining().run_agent(trained, 40)
    trained.save_artifacts(tmp_path)
    frozen, learning = (make_agent(name, 1, policy=tmp_path, frozen=f) for f in (True, False))
    for agent in (frozen, learning):
        SimulatedTraining().run_agent(agent, 20)
    assert_identical(frozen.policy.state_dict(), trained.policy.state_dict())
    assert not all(
        map(torch.equal, learning.policy.parameters(), trained.policy.parameters(), strict=True)
    )
    space = make_observation_space(3, feature_dim=9)
    other = AGENTS.get_class(name)(frozen.settings, space, 0)
    assert Action.from_value(other.act(np.abs(space.sample()))).ranking in RankingSpace(3)


def make_control(name, runs, seed=0, remaining_steps=4, **settings):
    """Build a control. `runs` has (agent, seed, ranks) for two decisions of four steps."""
    parameters = [{}, {"logit_offsets": ASCENDING}]
    finished = [
        FinishedRun(agent, run_seed, {"step": [14, 18], "rank": ranks, "levers": parameters})
        for agent, run_seed, ranks in runs
    ]
    trainer, config = SimpleNamespace(step=8 - remaining_steps), SimpleNamespace(total_steps=8)
    control = make_agent(name, seed, rankings="sweep", **settings)
    control.attach_run(
        RunContext(lambda _: finished, SimpleNamespace(trainer=trainer, config=config))
    )
    return control


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([("rare", 0)], "no finished heuscm run with seed 0"),
        ([("heuscm", 0)], "needs heuscm runs for 2 seeds"),
        ([("heuscm", 0), ("heuscm", 0)], "several heuscm runs with seed 0"),
        ([("heuscm", 0), ("heuscm", 1)], "do not rank 8 classes"),
    ],
)
def test_replay_rejects_sweep_without_unique_matching_run(runs, message):
    with pytest.raises(InputError, match=message):
        make_control("replay", [(*run, [None, None]) for run in runs])


def test_controls_replay_ranking_or_match_pasted_area():
    runs = [
        ("heuscm", 0, [ASCENDING, ASCENDING[::-1]]),
        ("heuscm", 7, [ASCENDING[::-1], ASCENDING]),
        ("none", 0, [None, None]),
    ]
    observation = SimulatedTraining().get_observation()
    for seed, expected in ((0, ASCENDING), (7, ASCENDING[::-1])):
        action = make_control("replay", runs, seed).act(observation)
        assert (action.ranking + 1).tolist() == expected
        assert action.logit_offsets is None
    for name in ("replay", "same-area"):
        assert make_control(name, runs, offsets=True).act(observation).logit_offsets == ASCENDING
    assert (
        make_control("replay", runs, remaining_steps=8, offsets=True).act(observation).logit_offsets
        is None
    )
    agent, frequencies = make_control("same-area", runs), observation[:, Column.SOURCE_SHARE]
    rankings = [agent.act(observation).ranking for _ in range(5)]
    assert len(set(map(tuple, rankings))) > 1
    assert [frequencies[r[:4]].sum() for r in rankings] == pytest.approx(
        [frequencies[4:].sum()] * 5, abs=0.04
    )


@pytest.mark.parametrize("name", LEARNERS)
def test_update_uses_every_rollout(name):
    collector = make_agent(name, decisions_per_update=99)
    SimulatedTraining().run_agent(collector, 16)
    halves = [torch.utils.data.default_collate(collector.rollout_buffer[n : n + 8]) for n in (0, 8)]
    learners = make_agent(name), make_agent(name)
    learners[0].update_policy(halves)
    learners[1].update_policy(halves[:1])
    assert not all(
        map(torch.equal, *(agent.policy.parameters() for agent in learners), strict=True)
    )
