"""Consistency of the inputs across the runs of a sweep, and reuse of its workers."""

import gc
import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from squall.tuning.config import load_config
from squall.tuning.run.train import execute_run
from squall.tuning.storage.finished_runs import read_finished_runs
from squall.tuning.storage.identity import compute_identity
from squall.tuning.storage.inputs import ChangedInputError
from squall.tuning.storage.run_directory import RunDirectory
from squall.tuning.storage.sweep_directory import SweepDirectory
from squall.tuning.sweeps.sweep_runs import SweepRuns
from squall.tuning.sweeps.trial_spec import _validate_inputs
from support import ROOT, TINY, call_cli, write_config

STORED_RUNS = ROOT / "tests/fixtures/format-2"
SHORT = {"source_steps": 0, "steps": 2, "retention": "none", "method": "dacs"}
AGENT_MODULE = """
import numpy as np
from squall.agents import Agent

class CustomAgent(Agent):
    def act(self, observation):
        return {}
"""
LEAK_CHECKING_MODULE = """
import gc
import torch
from squall.agents import Agent
from squall.tuning.run.loop import Run

gc.disable()

class CustomAgent(Agent):
    def act(self, observation):
        types = [type(value) for value in gc.get_objects()]
        assert (types.count(Run), types.count(torch.optim.AdamW)) == (1, 1)
"""


@pytest.fixture(autouse=True)
def import_path(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("swept_agent", None)


def call_sweep(tmp_path, raw_config, **axes):
    config = write_config(tmp_path / "c.yaml", raw_config | SHORT | {"sweep": axes})
    return call_cli("sweep", config, "--out", tmp_path / "out")


def get_started_runs(trials):
    return [settings["run"] for settings in trials]


def read_listed_runs(out):
    return list(json.loads((out / "sweep.json").read_text())["runs"])


def write_agent(tmp_path, action):
    (tmp_path / "swept_agent.py").write_text(AGENT_MODULE.format(action))
    sys.modules.pop("swept_agent", None)


@pytest.mark.slow
def test_edited_labels_are_rejected_and_moved_data_resumes(tmp_path, tree, trials, capsys):
    assert call_sweep(tmp_path, tree, agent=["none"]) == 0
    label = next((tmp_path / "data/fog-val/labels").iterdir())
    original = label.read_bytes()
    Image.fromarray(np.zeros_like(np.asarray(Image.open(label)))).save(label)
    assert call_sweep(tmp_path, tree, agent=["none", "random"]) == 2
    assert "labels of target fog (val): changed" in capsys.readouterr().err

    label.write_bytes(original)
    (tmp_path / "data").rename(tmp_path / "moved")
    moved = json.loads(json.dumps(tree).replace(f"{tmp_path}/data/", f"{tmp_path}/moved/"))
    assert call_sweep(tmp_path, moved, agent=["none", "random"]) == 0
    assert get_started_runs(trials) == ["agent=none", "agent=random"]
    assert f"{tmp_path}/moved/" in (tmp_path / "out/agent=none/run.json").read_text()


@pytest.mark.slow
def test_edited_agent_reruns_only_its_own_arm(tmp_path, trials, capsys):
    def call_edited_sweep(action):
        write_agent(tmp_path, action)
        return call_sweep(tmp_path, TINY, agent=["none", "swept_agent:CustomAgent"])

    output_directory = tmp_path / "out"
    assert call_edited_sweep("1 / 0") == 1
    assert call_edited_sweep("np.arange(self.classes)") == 0
    assert call_edited_sweep("np.arange(self.classes)[::-1]") == 0
    baseline, failed, ascending, descending = get_started_runs(trials)
    assert f"superseded runs stay on disk: {ascending}" in capsys.readouterr().err
    assert read_listed_runs(output_directory) == [baseline, descending]
    assert (output_directory / failed / "failure.txt").exists()
    _, replayed = read_finished_runs(output_directory)
    assert replayed.curriculum["rank"][0] == list(range(11, 0, -1))

    assert call_edited_sweep("np.arange(self.classes)") == 0
    assert (len(trials), read_listed_runs(output_directory)) == (4, [baseline, ascending])

    directory = SweepDirectory(output_directory)
    directory.manifest.selects = True
    directory.save_manifest()
    assert call_edited_sweep("None") == 2
    assert "code of swept_agent:CustomAgent: changed" in capsys.readouterr().err


@pytest.mark.slow
def test_added_seeds_are_the_only_new_runs_and_changed_config_is_rejected(tmp_path, trials, capsys):
    (directory := tmp_path / "out/tune/2026-01-02_03-04-05_000006").mkdir(parents=True)
    for name in ("tuner.pkl", "notes.txt"):
        (directory / name).write_text("secret")
    assert call_sweep(tmp_path, TINY, agent=["none"]) == 0
    # Format 2 stored the callbacks' secrets in Tune's pickle.
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]
    recomputing = TINY | {"recompute_activations": True}
    assert call_sweep(tmp_path, recomputing, agent=["none"], seed=[0, 1]) == 0
    assert get_started_runs(trials) == ["agent=none", "agent=none,seed=1"]
    assert trials[1]["seed"] == 1
    assert call_sweep(tmp_path, TINY | {"crop": 40}, agent=["none"]) == 2
    assert "crop: was 32, is now 40" in capsys.readouterr().err


@pytest.mark.slow
def test_format_1_sweep_resumes(tmp_path, trials):
    shutil.copytree(ROOT / "tests/fixtures/format-1-sweep", tmp_path, dirs_exist_ok=True)
    arguments = "sweep.yaml", "--out", "out", "--set", "sweep.agent=[none, random, rare]"
    assert [call_cli("sweep", *arguments), call_cli("sweep", *arguments)] == [0, 0]
    assert get_started_runs(trials) == ["agent=rare"]
    assert read_listed_runs(tmp_path / "out") == ["agent=none", "agent=random", "agent=rare"]
    assert call_cli("sweep", *arguments, "--set", "crop=40") == 2


@pytest.mark.parametrize("text", ['{"format": 1, "mine": true}', "[1, 2]"])
def test_user_file_named_sweep_json_is_not_overwritten(tmp_path, text):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sweep.json").write_text(text)
    assert call_sweep(tmp_path, TINY) == 2
    assert (tmp_path / "out/sweep.json").read_text() == text


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])


def copy_input(tmp_path, key):
    """Copy a stored file, and return its path and the config that uses it under `key`."""
    name = "finished/policy" if key == "agent.policy" else "interrupted/unadapted"
    path = tmp_path / "input.safetensors"
    shutil.copy(STORED_RUNS / f"{name}.safetensors", path)
    return path, TINY | {
        "start": {"start": str(path)},
        "guide": {"guide": str(path)},
        "agent.policy": {"agent": {"name": "heuscm", "policy": str(path)}},
    }[key]


def call_after_each_run(monkeypatch, action):
    end_run = SweepRuns.end_run
    monkeypatch.setattr(SweepRuns, "end_run", lambda *arguments: [end_run(*arguments), action()][0])


@pytest.mark.parametrize("key", ["start", "guide", "agent.policy"])
def test_replaced_file_is_detected_before_and_within_a_trial(tmp_path, key):
    path, raw_config = copy_input(tmp_path, key)
    identity = compute_identity(config := load_config(raw_config | SHORT))
    flip_last_bit(path)
    message, directory = f"contents of {key}: changed since the command", tmp_path / "run"
    with pytest.raises(ChangedInputError, match=message):
        _validate_inputs(config, identity.fingerprints, tmp_path)
    with pytest.raises(ChangedInputError, match=message):
        execute_run(config, RunDirectory(directory), tmp_path, lambda *_: None, identity=identity)
    assert not list(directory.glob("checkpoints/*.pt"))


@pytest.mark.slow
def test_labels_edited_during_a_search_stop_the_sweep(tmp_path, tree, trials, monkeypatch, capsys):
    first, second = (tmp_path / "data/fog-val/labels").iterdir()
    call_after_each_run(monkeypatch, lambda: first.write_bytes(second.read_bytes()))
    # The second sample is drawn after the edit.
    raw_config = tree | {"search": {"algorithm": "optuna", "samples": 2}}
    assert call_sweep(tmp_path, raw_config, state_decay={"uniform": [0.1, 0.9]}) == 2
    assert "labels of target fog (val): changed since the command" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/*/results.json"))) == 1


@pytest.mark.slow
def test_plugin_edited_during_a_sweep_stops_the_sweep(tmp_path, trials, monkeypatch, capsys):
    write_agent(tmp_path, "np.arange(self.classes)")
    call_after_each_run(monkeypatch, lambda: write_agent(tmp_path, "np.arange(self.classes)[::-1]"))
    assert call_sweep(tmp_path, TINY | {"agent": "swept_agent:CustomAgent"}, seed=[0, 1]) == 2
    assert "swept_agent" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/*/results.json"))) == 1


@pytest.mark.slow
def test_runs_share_one_guide_and_a_reused_worker_frees_the_previous_run(tmp_path, trials):
    (tmp_path / "swept_agent.py").write_text(LEAK_CHECKING_MODULE)
    guide = {"model": {"channels": 8}, "agent": "none"}
    raw_config = TINY | {"guide": guide, "agent": "swept_agent:CustomAgent", "stages": ["night"]}
    try:
        assert call_sweep(tmp_path, raw_config, state_decay=[0.5, 0.6]) == 0
    finally:
        gc.enable()
    assert len(list(tmp_path.glob("out/.squall-cache/guides/*/model.safetensors"))) == 1
