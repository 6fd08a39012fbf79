from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from squall.agents.heuscm.agent import HeuSCM
from squall.tuning.config.schema import Resources
from squall.tuning.pretrain import actors, pretraining
from squall.tuning.pretrain.episodes import EpisodeRunner, PracticeRun
from squall.tuning.storage.identity import compute_identity
from squall.tuning.sweeps.plugin_bundle import PluginBundle
from support import (
    TINY,
    assert_identical,
    call_cli,
    make_tiny_config,
    run_cli_process,
    write_config,
    write_tiny_dataset,
)

LEARNING_CONFIG = TINY | {"agent": "heuscm", "agent.decisions_per_update": 2, "source_steps": 0}


class InProcessActorPool:
    """An `ActorPool` with one CPU actor in the test process."""

    def __init__(self, runs, cache_directory, actor_count, completed_updates):
        self.actor, identities = actors._Actor(), [run.identity for run in runs]
        bundle, resources = PluginBundle.from_configs([runs[0].config]), Resources(cpus=1, gpus=0)
        self.actor.load_runs(bundle, identities, resources, cache_directory, completed_updates)

    def collect_pairs(self, weights):
        return [self.actor.collect_pair(weights)]

    def close(self):
        pass


@pytest.fixture
def run_pretraining(monkeypatch, tmp_path):
    monkeypatch.setattr(pretraining, "ray_session", nullcontext)
    monkeypatch.setattr(actors, "ActorPool", InProcessActorPool)

    def run_command(raw_config, *others, updates=1):
        config = write_config(tmp_path / "c.yaml", raw_config)
        options = "--out", tmp_path / "out", "--updates", updates
        return call_cli("pretrain", config, *others, *options)

    return run_command


@pytest.mark.slow
def test_pretrained_policy_resumes_and_loads_in_sweep(tmp_path):
    config = write_config(
        tmp_path / "c.yaml", TINY | {"agent": "rllib-fair", "agent.decisions_per_update": 4}
    )
    policy, policies = tmp_path / "out/policy.safetensors", []
    for updates in (2, 3):
        code, output = run_cli_process(
            "pretrain", config, "--out", policy.parent, "--updates", updates
        )
        assert code == 0, output
        policies.append(policy.read_bytes())
    assert "update 3 of 3" in output and "update 2 of" not in output
    assert "Computing on CPU" in output
    assert policies[0] != policies[1]
    overrides = "--set", f"agent.policy={policy}", "--set", "agent.frozen=true"
    code, output = run_cli_process("sweep", config, *overrides, "--out", tmp_path / "sweep")
    assert code == 0, output
    assert (tmp_path / "sweep/run/policy.safetensors").read_bytes() == policies[1]


@pytest.mark.parametrize("agent", ["heuscm", "rllib-fair"])
def test_one_policy_trains_on_runs_with_different_classes(run_pretraining, tmp_path, capsys, agent):
    config = LEARNING_CONFIG | {"agent": agent, "steps": 4, "stages": ["fog"]}
    other = write_config(tmp_path / "other.yaml", config | {"classes": ["background", "car"]})
    config |= {"sweep": {"method.name": ["mic", "dacs"]}}
    assert run_pretraining(config, other, updates=3) == 0
    assert sorted(pd.read_csv(tmp_path / "out/returns.csv")["run"]) == [0, 1, 2]
    assert run_pretraining(config, other, updates=4) == 0
    assert pd.read_csv(tmp_path / "out/returns.csv")["update"].tolist() == [1, 2, 3, 4]
    assert run_pretraining(config, updates=5) == 2
    assert "repeat the original command" in capsys.readouterr().err


def test_paired_rollouts_are_equal_if_their_rankings_are(tmp_path, monkeypatch):
    monkeypatch.setattr(HeuSCM, "act", lambda agent, _: np.arange(agent.classes))
    config = make_tiny_config(agent={"name": "heuscm", "decisions_per_update": 2}, source_steps=0)
    runner = EpisodeRunner([PracticeRun(config, compute_identity(config))], tmp_path, seed=0)
    weights = load_file(HeuSCM.shipped_policy)
    # The second pair starts within the first stage, and ends in the second.
    for expected_step in (4, 8):
        first, second = runner.collect_pair(weights).rollouts
        assert_identical(first, second)
        assert runner.env.trainer.step == expected_step


def test_agent_without_policy_is_rejected(run_pretraining, capsys):
    assert run_pretraining(TINY) == 2
    assert "has no policy" in capsys.readouterr().err


def test_learner_needs_no_gpu(run_pretraining, tmp_path):
    assert run_pretraining(LEARNING_CONFIG | {"device": "cuda"}) == 0
    assert (tmp_path / "out/policy.safetensors").exists()


@pytest.mark.parametrize("name", ["policy.safetensors", "checkpoints/step-000000001.pt"])
def test_user_files_are_not_overwritten(run_pretraining, tmp_path, name):
    (user_file := tmp_path / "out" / name).parent.mkdir(parents=True)
    user_file.write_text("user content")
    assert run_pretraining(LEARNING_CONFIG) == 2
    assert user_file.read_text() == "user content"


def test_resume_rejects_changed_data(run_pretraining, tmp_path, capsys):
    raw_config = write_tiny_dataset(tmp_path / "data")
    raw_config |= {
        key: LEARNING_CONFIG[key] for key in ("agent", "agent.decisions_per_update", "source_steps")
    }
    assert run_pretraining(raw_config) == 0
    first, second, *_ = (tmp_path / "data/night/images").iterdir()
    first.write_bytes(second.read_bytes())
    assert run_pretraining(raw_config, updates=2) == 2
    assert "images of target night: changed" in capsys.readouterr().err


def test_diverged_policy_exits_with_failure(run_pretraining, tmp_path, capsys):
    assert run_pretraining(LEARNING_CONFIG | {"agent.learning_rate": 1e30}) == 1
    assert "diverged" in capsys.readouterr().err
    assert not (tmp_path / "out/policy.safetensors").exists()
