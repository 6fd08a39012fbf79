"""Protection of user files, and reporting of failed runs."""

import json
import os
import signal
import zipfile
from collections import deque

import numpy as np
import pytest
import torch

from squall.agents import Agent
from squall.tuning.storage.checkpoints import CheckpointStore
from support import TINY, assert_identical, call_cli, make_tiny_config, write_config

SHORT = TINY | {"source_steps": 1, "steps": 2, "retention": "none", "method": "dacs"}


def call_train(tmp_path, **changes):
    config = write_config(tmp_path / "own.yaml", SHORT | changes)
    return call_cli("train", config, "--out", tmp_path / "run")


def test_user_config_in_the_output_directory_is_not_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = write_config(tmp_path / "config.yaml", SHORT)
    text = config.read_text()
    assert call_cli("train", "config.yaml", "--out", ".") == 0
    assert config.read_text() == text
    assert "Computing on CPU" in capsys.readouterr().out
    write_config(config, SHORT | {"steps": 4})
    assert call_cli("train", "config.yaml", "--out", ".") == 2
    assert "steps: was 2, is now 4" in capsys.readouterr().err
    assert call_cli("train", "resolved-config.yaml", "--out", ".") == 0
    assert call_cli("report", ".") == 0


@pytest.mark.parametrize(
    "name",
    [
        *("policy.safetensors", "failure.txt", "stopped.txt", "results.json", "run.json"),
        *("previews/0-image.png", "checkpoints/step-000000001.pt"),
    ],
)
def test_conflicting_user_file_is_rejected_before_training(tmp_path, capsys, name):
    user_file = tmp_path / "run" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")
    assert call_train(tmp_path, agent="heuscm") == 2
    assert name.partition("/")[0] in capsys.readouterr().err
    assert user_file.read_text() == "user data"
    assert not (tmp_path / "run/tensorboard").exists()


def test_unsupported_url_is_rejected_as_output_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        call_cli("train", "demo", "--out", "memory://bucket/a")
    assert "URL that is not supported" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_damaged_checkpoints_are_renamed_without_overwriting(tmp_path):
    checkpoints = CheckpointStore(tmp_path / "checkpoints", make_tiny_config())
    for prefix in "ab":
        for step in (1, 2):
            checkpoints.save_state(step, {})
        for path in checkpoints.directory.glob("step-*"):
            path.write_text(prefix + path.stem[-1])
        assert checkpoints.load_latest() is None
    contents = sorted(path.read_text() for path in checkpoints.directory.iterdir())
    assert contents == ["a1", "a2", "b1", "b2"]


def test_bit_flip_in_the_zip_directory_never_loads_corrupt_weights(tmp_path, caplog):
    caplog.set_level("ERROR")
    checkpoints = CheckpointStore(tmp_path / "checkpoints", make_tiny_config())
    for step in (1, 2):
        checkpoints.save_state(step, {"step": step, "weights": torch.arange(9.0) + step})
    newest = tmp_path / "checkpoints/step-000000002.pt"
    intact, loaded_steps = newest.read_bytes(), set()
    with zipfile.ZipFile(newest) as archive:
        directory = range(archive.start_dir, len(intact))
    for index in directory:
        newest.write_bytes(
            intact[:index] + bytes([intact[index] ^ 1 << index % 8]) + intact[index + 1 :]
        )
        state = checkpoints.load_latest()
        assert_identical(state["weights"], torch.arange(9.0) + state["step"])
        loaded_steps.add(state["step"])
    assert loaded_steps == {1, 2}


class CountingAgent(Agent):
    """An agent with NumPy state that sends SIGTERM to its process if `terminate` is set."""

    terminate = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.counts = np.zeros(self.classes)

    def act(self, observation):
        self.counts += 1
        if CountingAgent.terminate and self.counts[0] == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return np.arange(self.classes)

    def state_dict(self):
        return {"counts": self.counts, "first": self.counts[0]}

    def load_state_dict(self, state):
        self.counts = state["counts"]

    def save_artifacts(self, directory):
        np.save(directory / "counts.npy", self.counts)


class DequeStateAgent(CountingAgent):
    def state_dict(self):
        return {"recent": deque()}


def test_sigterm_interrupts_and_numpy_state_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(CountingAgent, "terminate", True)
    assert call_train(tmp_path, agent=f"{__name__}:CountingAgent") == 130
    monkeypatch.undo()
    assert call_train(tmp_path, agent=f"{__name__}:CountingAgent") == 0
    assert json.loads((tmp_path / "run/results.json").read_text())["resumed_from"] == [3]
    assert np.load(tmp_path / "run/counts.npy")[0] == 2


def test_unloadable_agent_state_is_rejected_when_saved(tmp_path, capsys):
    assert call_train(tmp_path, agent=f"{__name__}:DequeStateAgent") == 2
    assert "collections.deque" in capsys.readouterr().err


@pytest.mark.parametrize("retention", ["none", "paper", "squall"])
def test_divergence_in_the_last_step_fails_the_run(tmp_path, capsys, retention):
    optimizer = {"learning_rate": 1e30, "warmup": 0}
    assert (
        call_train(tmp_path, steps=1, stages=["fog"], optimizer=optimizer, retention=retention) == 1
    )
    assert "learning rate" in capsys.readouterr().err
    assert {"failure.txt"} == {"failure.txt", "results.json", "model.safetensors"} & {
        path.name for path in (tmp_path / "run").iterdir()
    }


def test_diverged_agent_fails_the_run(tmp_path, capsys):
    agent = {"name": "heuscm", "learning_rate": 1e30, "decisions_per_update": 2}
    assert call_train(tmp_path, agent=agent, steps=4, steps_per_decision=1) == 1
    assert "policy" in capsys.readouterr().err
    assert not (tmp_path / "run/policy.safetensors").exists()


def test_gpu_reservation_conflicts_with_cpu_device(tmp_path, capsys):
    assert call_train(tmp_path, resources={"gpus": 1}) == 2
    assert "contradicts `resources.gpus: 1`" in capsys.readouterr().err


def test_collapsed_model_is_reported_and_not_saved(tmp_path, capsys):
    source_settings = {"source_steps": 150, "source_optimizer": {"learning_rate": 0.005}}
    divergent_settings = {"optimizer": {"learning_rate": 1.0, "warmup": 0}, "steps": 6}
    targets = [{"name": "clear", "scenes": 6}]
    settings = source_settings | divergent_settings
    model = {"name": "tiny", "channels": 8}
    assert call_train(tmp_path, model=model, targets=targets, **settings) == 1
    assert "collapsed on clear" in capsys.readouterr().err
    assert not (tmp_path / "run/model.safetensors").exists()
    assert (tmp_path / "run/unadapted.safetensors").exists()
