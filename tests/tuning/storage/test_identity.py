"""The identity of a run: its config and the contents of its data, weights and code."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.tuning.config import load_config
from squall.tuning.storage import inputs
from squall.tuning.storage.comparability import validate_comparable
from squall.tuning.storage.identity import RunIdentity, compute_identity
from support import ROOT, TINY, call_cli, read_model_bytes, write_config

SHORT = {"source_steps": 1, "steps": 2, "retention": "none", "method": "dacs"}
AGENT_MODULE = """
import numpy as np
from pathlib import Path
from squall.agents import Agent
from squall.trainers.core.registry import Choice
from my_helpers import turn

FIRST = 1

class Options(Choice):
    policy: str = "greedy"
    table: Path | None = None

class CustomAgent(Agent):
    settings: Options

    def act(self, observation):
        return turn(np.arange(self.classes), FIRST)

"""
HELPER_MODULE = (
    "import numpy as np\ndef turn(order, by):\n    return np.roll(order, by)\nUNUSED = 1"
)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Yield a function that writes two plug-in modules and removes them from `sys.modules`."""

    def write_modules(agent_source=AGENT_MODULE, helper_source=HELPER_MODULE):
        for name, text in (("my_agents", agent_source), ("my_helpers", helper_source)):
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    write_modules()
    yield write_modules
    write_modules()


def overwrite_image(path):
    """Overwrite an image with zeros, preserving its modification time."""
    times = path.stat()
    Image.new("L", Image.open(path).size).save(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_edited_data_is_rejected_and_moved_data_is_accepted(tree, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert call_cli("train", write_config(tmp_path / "own.yaml", tree | SHORT)) == 0
    (run,) = (tmp_path / "runs").iterdir()
    results = (run / "results.json").read_bytes()

    shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "data")
    moved = json.loads(json.dumps(tree | SHORT).replace(str(tmp_path / "data"), "moved"))
    assert call_cli("train", write_config(tmp_path / "own.yaml", moved)) == 0
    assert list((tmp_path / "runs").iterdir()) == [run]
    assert load_config(run / "config.yaml").source.images == tmp_path / "moved/clear/images"

    overwrite_image(tmp_path / "moved/fog-val/labels/25.png")
    assert call_cli("train", "own.yaml", "--out", run) == 2
    assert "labels of target fog (val): changed" in capsys.readouterr().err
    assert (run / "results.json").read_bytes() == results


def test_edited_plugin_class_is_rejected(plugin, tmp_path, capsys):
    config = write_config(tmp_path / "own.yaml", TINY | SHORT | {"agent": "my_agents:CustomAgent"})
    assert call_cli("train", config, "--out", tmp_path / "run") == 0
    plugin(AGENT_MODULE.replace("FIRST = 1", "FIRST = 2"))
    assert call_cli("train", config, "--out", tmp_path / "run") == 2
    assert "code of my_agents:CustomAgent: changed" in capsys.readouterr().err


def test_only_path_typed_settings_are_resolved_and_fingerprinted(plugin, tmp_path):
    agent = {"name": "my_agents:CustomAgent", "policy": "greedy", "table": "ranks.csv"}
    path = write_config(tmp_path / "configs/own.yaml", TINY | {"agent": agent})
    table = tmp_path / "configs/ranks.csv"
    table.write_text("1,2")
    config = load_config(path)
    assert (config.agent.policy, config.agent.table) == ("greedy", table)
    assert load_config(path, ["agent.table=[a] #1"]).agent.table == Path.cwd() / "[a] #1"
    before = compute_identity(config)
    table.write_text("2,1")
    assert list(compute_identity(config).compute_changes(before)) == ["agent.table.contents"]


def test_fingerprint_of_a_deleted_input_is_retained(plugin, tmp_path, capsys):
    table = tmp_path / "ranks.csv"
    agent = {"name": "my_agents:CustomAgent", "table": table.name}
    config = write_config(tmp_path / "own.yaml", TINY | SHORT | {"agent": agent})
    table.write_text("1,2")
    assert call_cli("train", config, "--out", tmp_path / "run") == 0
    table.unlink()
    assert call_cli("train", config, "--out", tmp_path / "run") == 0
    table.write_text("2,1")
    assert call_cli("train", config, "--out", tmp_path / "run") == 2
    assert "contents of agent.table: changed" in capsys.readouterr().err


def test_weights_are_identified_by_content(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1/finished", tmp_path / "run")

    def identify_files(start, policy):
        agent = {"name": "heuscm", "policy": policy}
        return compute_identity(load_config(TINY | {"start": start, "agent": agent}))

    first = identify_files(run, run)
    (run / "notes.txt").write_text("unrelated file")
    copies = [shutil.copy(run / f"{n}.safetensors", tmp_path) for n in ("model", "policy")]
    assert identify_files(*copies).key == identify_files(run, run).key == first.key
    content = bytearray(read_model_bytes(run))
    content[-1] ^= 1
    (run / "model.safetensors").write_bytes(content)
    assert list(identify_files(run, run).compute_changes(first)) == ["start.contents"]


def test_comparable_runs_differ_only_in_swept_inputs(tree, tmp_path):
    def compute_fingerprints(*overrides):
        return compute_identity(load_config(tree, overrides)).fingerprints

    runs = {"a": compute_fingerprints(), "b": compute_fingerprints("targets.fog.every=2")}
    validate_comparable(runs, ["targets.fog.every"])
    with pytest.raises(InputError, match="images of target fog: changed between a and b"):
        validate_comparable(runs, ["agent"])
    overwrite_image(tmp_path / "data/fog-val/labels/25.png")
    with pytest.raises(InputError, match=r"labels of target fog \(val\): changed between a and c"):
        validate_comparable(
            runs | {"c": compute_fingerprints("targets.fog.every=3")}, ["targets.fog.every"]
        )


@pytest.mark.parametrize("names", [["n (val)"], ["n", "n (val)"]])
def test_every_split_of_a_target_named_val_is_fingerprinted(tree, tmp_path, names):
    targets = [
        target | {"name": name} for target, name in zip(tree["targets"], names, strict=False)
    ]
    config = load_config(tree | {"targets": targets})
    original = compute_identity(config)
    key_paths = {entry["place"] for entry in original.fingerprints.values()}
    assert len(key_paths - {"source"}) == 2 * len(names)
    overwrite_image(next(config.targets[-1].images.iterdir()))
    changes = compute_identity(config).compute_changes(original)
    assert list(changes) == [f"targets.{len(names) - 1}.images"]


def test_format_2_fingerprint_of_a_target_named_val_is_verified(tree):
    config = load_config(tree | {"targets": [tree["targets"][0] | {"name": "n (val)"}]})
    record = compute_identity(config).to_stored()
    fingerprints = {k.removesuffix(" (train)"): v for k, v in record["fingerprints"].items()}
    stored = RunIdentity.from_stored(record | {"format": 2, "fingerprints": fingerprints})
    assert not compute_identity(config).compute_changes(stored)
    overwrite_image(next(config.targets[0].images.iterdir()))
    assert list(compute_identity(config).compute_changes(stored)) == ["targets.0.images"]


def test_hub_location_is_pinned_once_per_command(monkeypatch):
    commits = iter("abc")
    monkeypatch.setattr(inputs, "pin_hub_revision", lambda name: f"{name}@{next(commits)}")
    monkeypatch.setattr(inputs, "compute_weights_digest", lambda location, is_encoder: location)
    config, fingerprinter = load_config(TINY | {"guide": "hf-hub:me/model"}), inputs.Fingerprinter()
    first = compute_identity(config, fingerprinter)
    second = compute_identity(config.model_copy(update={"seed": 1}), fingerprinter)
    assert first.config["guide"] == second.config["guide"] == "hf-hub:me/model@a"
    assert first.fingerprints == second.fingerprints
    assert list(compute_identity(config).compute_changes(first)) == ["guide.contents"]
