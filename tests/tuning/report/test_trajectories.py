import shutil

import numpy as np
import pandas as pd
import pytest

from squall.agents import Agent
from squall.envs import Column, StateColumn
from squall.trainers.core.errors import InputError
from squall.tuning import load_trajectories
from squall.tuning.run.train import execute_run
from squall.tuning.storage.run_directory import RunDirectory
from support import ROOT, make_tiny_config

TRANSITIONS = []


class RecordingAgent(Agent):
    def act(self, observation):
        return self.rng.permutation(self.classes)

    def observe(self, transition):
        TRANSITIONS.append(transition)


class ClassId(StateColumn):
    def measure(self, observation):
        return np.arange(len(observation))


def test_rows_equal_the_transitions_across_a_resume(tmp_path):
    def interrupt_run(_, step):
        if step == 14:
            raise KeyboardInterrupt

    config = make_tiny_config(
        agent=f"{__name__}:RecordingAgent", state_columns=[f"{__name__}:ClassId"]
    )
    arguments = config, RunDirectory(tmp_path), tmp_path / "cache"
    with pytest.raises(KeyboardInterrupt):
        execute_run(*arguments, interrupt_run)
    assert load_trajectories(tmp_path)["step"].max() == 14
    execute_run(*arguments, lambda *_: None)
    frame = load_trajectories(str(tmp_path))
    assert frame["stage"].tolist() == ["night"] * 33 + ["fog"] * 33
    for transition, (step, rows) in zip(TRANSITIONS, frame.groupby("step"), strict=True):
        assert (step, tuple(rows["class"])) == (transition.info["step"], config.class_set.names)
        assert np.array_equal(np.argsort(rows["rank"]), transition.ranking)
        assert np.array_equal(rows["reward"], transition.info["vector_reward"])
        assert np.array_equal(rows["entropy"], transition.observation[:, Column.ENTROPY])
        assert rows[config.state_columns[0].name].tolist() == list(range(11))


def test_sweep_rows_have_the_swept_keys(sweep):
    counts = load_trajectories(sweep).groupby(["agent", "seed"]).size()
    assert (len(counts), set(counts)) == (11, {6 * 11})


def test_format_1_run_has_rewards_without_observations():
    directory = RunDirectory(ROOT / "tests/fixtures/format-1/finished")
    frame, rewards = (
        load_trajectories(directory.path),
        directory.read_results()["curriculum"]["reward"],
    )
    assert frame["reward"].tolist() == pytest.approx(np.ravel(rewards))
    assert pd.isna(frame["entropy"]).all()


def test_damaged_file_is_named(run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    (directory / "trajectory.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=r"trajectory\.npz: damaged"):
        load_trajectories(directory)
