"""Directories of a released format open in every later release. Never regenerate the fixtures."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import yaml

from squall.agents import AGENTS
from squall.envs import Action
from squall.envs.observation.layout import make_observation_space
from squall.trainers.model import Model
from squall.tuning import load_results, load_trajectories
from squall.tuning.config import load_config
from squall.tuning.config.key_paths import get_setting_names
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.storage.guards import format_continue_command
from squall.tuning.storage.migration import COMPONENT_DEFAULTS, get_initial_format, migrate_record
from squall.tuning.storage.output_directory import resolve_config_and_output_directory
from squall.tuning.sweeps.plan import SweepPlan
from support import ROOT, call_cli, write_config

FIXTURES = ROOT / "tests/fixtures"
FORMATS = pytest.mark.parametrize(
    "stored", [FIXTURES / f"format-{version}" for version in (1, 2, 3)], ids=["1", "2", "3"]
)


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def assert_eval_matches_results(run, output_directory):
    assert call_cli("eval", run, "--out", output_directory) == 0
    scored = json.loads((output_directory / "eval.json").read_text())["domains"]
    scores = [scored[name]["miou"] for name in ("night", "fog")]
    assert scores == pytest.approx(read_results(run)["miou"][-1], abs=0.3)


@FORMATS
def test_finished_run_is_reported_evaluated_and_reused(tmp_path, stored):
    run = shutil.copytree(stored / "finished", tmp_path / "run")
    assert call_cli("report", run) == 0
    assert_eval_matches_results(run, tmp_path)
    assert Model.load(run).weathers == ("night", "fog")
    settings, space = (
        AGENTS.parse_settings({"name": "heuscm", "policy": run}),
        make_observation_space(11, 8),
    )
    action = AGENTS.get_class("heuscm")(settings, space, 0).act(np.abs(space.sample()))
    assert len(Action.from_value(action).ranking) == 11


@FORMATS
def test_interrupted_run_continues_to_same_score(tmp_path, stored):
    run = shutil.copytree(stored / "interrupted", tmp_path / "run")
    assert call_cli("train", run / "config.yaml", "--out", run) == 0
    assert read_results(run)["resumed_from"] == [68]
    # Floating-point rounding differs between machines.
    assert read_results(run)["mean_miou"] == pytest.approx(
        read_results(stored / "finished")["mean_miou"], abs=1
    )


def test_format_3_model_on_cached_features_keeps_its_scores(tmp_path):
    run = shutil.copytree(FIXTURES / "format-3/cached", tmp_path / "run")
    assert_eval_matches_results(run, tmp_path)


def test_format_3_trajectory_has_every_decision():
    decisions = load_trajectories(FIXTURES / "format-3/finished")
    assert decisions["step"].unique().tolist() == [62, 64, 66, 68, 70, 72]
    assert decisions[["rank", "reward", "entropy"]].notna().all(axis=None)


def run_suggested_command(output):
    """Run the command in the last line of `output`."""
    program, *arguments = shlex.split(output.splitlines()[-1])
    assert program == "squall"
    return call_cli(*arguments)


def write_original_config(run, path):
    """Write a config that relies on the defaults of the release that started `run`."""
    stored = yaml.safe_load((run / "config.yaml").read_text())
    original = {key: stored[key] for key in stored.keys() - {"retention", "state_decay"}}
    original["method"] = {"confidence_threshold": 0.1}
    original["agent"] = {"name": "heuscm", "decisions_per_update": 2}
    return write_config(path, original)


def test_format_2_run_continues_with_original_command(tmp_path):
    run = shutil.copytree(FIXTURES / "format-2/interrupted", tmp_path / "run")
    command = "train", write_original_config(run, tmp_path / "my.yaml"), "--out", run
    assert [call_cli(*command), call_cli(*command)] == [0, 0]
    assert read_results(run)["resumed_from"] == [68]
    assert load_config(run / "run.json").agent.offsets is True
    assert call_cli(*command, "--set", "retention.upgrade=0.5") == 0
    assert call_cli(*command, "--set", "agent.offsets=false") == 2


def test_format_1_run_rejects_new_defaults_and_names_working_command(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "format-1/interrupted", tmp_path / "old run")
    assert call_cli("train", write_original_config(run, tmp_path / "my.yaml"), "--out", run) == 2
    message = capsys.readouterr().err
    assert "method: was 'mic', is now 'squall'" in message
    assert run_suggested_command(message) == 0
    assert read_results(run)["resumed_from"] == [68]


def test_default_directory_is_continued_or_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(FIXTURES / "format-2/interrupted", tmp_path / "runs/my-run-123456")
    path = write_original_config(run, tmp_path / "my.yaml")
    assert resolve_config_and_output_directory(path, [], None, "run")[1] == run
    assert resolve_config_and_output_directory(path, ["seed=1"], None, "run")[1] != run
    assert f"squall train {run}/run.json --out {run}" in caplog.text


@FORMATS
def test_stored_config_is_valid_base_and_is_not_migrated_twice(stored):
    config = load_config({"base": stored / "finished/config.yaml", "seed": 5})
    assert (config.seed, config.agent.offsets) == (5, stored.name == "format-2")
    assert load_config(config) == config
    edited = config.model_dump() | {"agent": {"name": "heuscm"}}
    assert load_config(edited).agent == AGENTS.parse_settings("heuscm")


def test_earlier_defaults_name_existing_settings():
    for _, section, names, settings in COMPONENT_DEFAULTS:
        for name in names:
            assert settings.keys() <= get_setting_names(section, name), name


def test_only_stored_source_free_runs_keep_self_training():
    path = FIXTURES / "format-2/finished/config.yaml"
    stored = yaml.safe_load(path.read_text()) | {"source_free": True, "agent": {"name": "none"}}
    assert load_config(stored).method.source_free_mode == "self-training"
    assert load_config(path, ["source_free=true"]).method.source_free_mode == "recalibration"


@pytest.mark.slow
@pytest.mark.parametrize("config", ["sweep.yaml", "out/sweep.json"])
def test_format_2_sweep_finishes_the_runs_that_format_2_planned(tmp_path, trials, config):
    shutil.copytree(FIXTURES / "format-2-sweep", tmp_path, dirs_exist_ok=True)
    assert call_cli("sweep", config, "--out", "out") == 0
    assert call_cli("sweep", config, "--out", "out") == 0
    assert len(trials) == 3
    assert load_results("out")["status"].tolist() == ["finished"] * 4
    assert read_results(tmp_path / "out/method=squall,agent=heuscm")["resumed_from"] == [6]
    for expected in (tmp_path / "uninterrupted").iterdir():
        run = tmp_path / "out" / expected.name
        assert load_config(run / "config.yaml") == load_config(expected / "config.yaml")
        assert read_results(run)["mean_miou"] == pytest.approx(
            read_results(expected)["mean_miou"], abs=0.1
        )


@pytest.mark.slow
def test_format_3_sweep_starts_only_missing_runs(tmp_path, trials):
    shutil.copytree(FIXTURES / "format-3-sweep", tmp_path, dirs_exist_ok=True)
    shutil.rmtree("out/agent=heuscm")
    assert call_cli("sweep", "out/sweep.json", "--out", "out") == 0
    assert len(trials) == 1
    expected = load_results(FIXTURES / "format-3-sweep/out")["mean_miou"].tolist()
    assert load_results("out")["mean_miou"].tolist() == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
def test_format_1_sweep_names_command_that_starts_only_missing_runs(tmp_path, trials, capsys):
    shutil.copytree(FIXTURES / "format-1-sweep", tmp_path, dirs_exist_ok=True)
    expected = load_config("out/agent=random/config.yaml")
    shutil.rmtree("out/agent=random")
    assert call_cli("sweep", "sweep.yaml", "--out", "out", "--set", "crop=40") == 2
    message = capsys.readouterr().err
    assert [run_suggested_command(message), run_suggested_command(message)] == [0, 0]
    assert len(trials) == 1
    assert (
        load_config("out/agent=random/run.json").to_identity_dict() == expected.to_identity_dict()
    )


def test_format_1_sweep_values_are_parsed_from_run_names(tmp_path):
    manifest = json.loads((FIXTURES / "format-1-sweep/out/sweep.json").read_text())
    runs = {
        "a": {"retention": "paper+alpha=0.2+0.4+replay=false", "stages": "fog", "seed": "1"},
        "b": {"retention": "squall", "stages": "null", "seed": "2"},
    }
    path = tmp_path / "sweep.json"
    path.write_text(json.dumps(manifest | {"keys": list(runs["a"]), "runs": runs}))
    first, second = SweepPlan(load_raw_config(path)).boundary_runs
    assert [first.settings, second.settings] == list(runs.values())
    assert (first.config.retention.alpha, first.config.retention.replay) == ((0.2, 0.4), False)
    assert (second.config.seed, second.config.retention.own_statistics) == (2, 0.5)


def test_bytecode_fingerprints_of_format_2_are_dropped():
    record = json.loads((FIXTURES / "format-2/finished/run.json").read_text())
    data_keys = list(record["fingerprints"])
    record["fingerprints"]["code of plugin:Agent"] = {"content": "0", "place": "agent"}
    assert list(migrate_record(record, dict)["fingerprints"]) == data_keys


def test_pretraining_checkpoint_is_valid_config(tmp_path):
    record = json.loads((FIXTURES / "format-2/finished/run.json").read_text())
    (tmp_path / "checkpoints").mkdir()
    torch.save({"format": 2, "config": record}, tmp_path / "checkpoints/step-000000003.pt")
    _, command, path, *_ = shlex.split(format_continue_command(tmp_path))
    assert (command, get_initial_format(tmp_path)) == ("pretrain", 2)
    assert load_config(path) == load_config(FIXTURES / "format-2/finished/run.json")
