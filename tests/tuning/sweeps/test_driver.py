import json
import os
import subprocess
import sys

import pytest
import torch

from support import ROOT, TINY, call_cli, read_model_bytes, write_config

PLUGIN_MODULE = """
import gc, json, os
from pathlib import Path

import numpy as np
import torch
from ray import tune
from squall.agents import Agent

DIRECTORY = Path(__file__).parent

class ReversedAgent(Agent):
    def act(self, observation):
        assert gc.isenabled() and gc.get_freeze_count(), "the worker did not use import_without_gc"
        assert os.environ["HF_TOKEN"] == "SECRET-2"
        return np.arange(self.classes)[::-1]

class EnvironmentCallback(tune.Callback):
    def setup(self, **info):
        # Ray is already running, so its workers do not inherit this variable.
        os.environ["HF_TOKEN"] = "SECRET-2"

class FailingAgent(Agent):
    def act(self, observation):
        raise KeyError("missing key")

class AcceleratorErrorAgent(ReversedAgent):
    def act(self, observation):
        # Like a real CUDA error, this one recurs for the rest of the process.
        if not (DIRECTORY / "failed_pid").exists():
            (DIRECTORY / "failed_pid").write_text(str(os.getpid()))
        if (DIRECTORY / "failed_pid").read_text() == str(os.getpid()):
            raise torch.AcceleratorError("CUDA error: unspecified launch failure")
        return super().act(observation)

class RecordingCallback(tune.Callback):
    def __init__(self, file, token):
        self.file, self.token = file, token

    def get_state(self):
        return {"token": self.token}

    def on_experiment_end(self, trials, **info):
        records = {str(t): [t.status, t.num_failures, t.config, t.last_result] for t in trials}
        Path(self.file).write_text(json.dumps(records))
"""
AGENTS = ["own:AcceleratorErrorAgent", "heuscm", "own:FailingAgent"]


@pytest.fixture(scope="module")
def sweep_result(tmp_path_factory):
    """Run the launcher with relative paths, a TMPDIR as long as macOS's, and plug-in classes."""
    directory = tmp_path_factory.mktemp("sweep")
    (directory / "own.py").write_text(PLUGIN_MODULE)
    (temporary := directory / ("t" * 48)).mkdir()
    callbacks = [{"name": "own:RecordingCallback", "file": "trials.json", "token": "SECRET-1"}]
    callbacks.append("own:EnvironmentCallback")
    write_config(
        directory / "tiny.yaml", TINY | {"sweep": {"agent": AGENTS}, "callbacks": callbacks}
    )
    command = [sys.executable, ROOT / "tuning/run_sweep.py", "tiny.yaml", "--out", "./my runs"]
    options = {"cwd": directory, "env": os.environ | {"TMPDIR": str(temporary)}, "timeout": 400}
    return directory, subprocess.run(command, capture_output=True, text=True, **options)


def test_failed_run_is_reported_and_the_other_runs_finish(sweep_result):
    directory, result = sweep_result
    assert result.returncode == 1, result.stderr
    assert result.stderr.count(": finished") == 2
    assert "Computing on CPU" in result.stderr
    # Ray's SIGTERM may reach an exiting worker inside a finalizer, which Python then reports.
    output = result.stderr + result.stdout
    assert "leaked" not in output
    assert output.count("Traceback") <= output.count("Exception ignored"), output
    assert "failed: KeyError: 'missing key'" in result.stdout
    assert f"tensorboard --logdir '{directory / 'my runs'}'" in result.stdout
    assert not (directory / "my runs/agent=own_FailingAgent/results.json").exists()


def test_callbacks_receive_configs_metrics_and_failures(sweep_result):
    directory, _ = sweep_result
    trials = json.loads((directory / "trials.json").read_text())
    status, _, config, last = trials["agent=heuscm"]
    results = json.loads((directory / "my runs/agent=heuscm/results.json").read_text())
    assert (status, config["agent"], config["seed"]) == ("TERMINATED", "heuscm", 0)
    for name in ("mean_miou", "forgetting", "label_free_score", "step"):
        assert last[name] == pytest.approx(results[name])
    assert trials["agent=own_FailingAgent"][:2] == ["ERROR", 1]


def test_output_directory_contains_no_secret(sweep_result):
    files = [path for path in (sweep_result[0] / "my runs").rglob("*") if path.is_file()]
    assert any(path.name == "tuner.pkl" for path in files)
    assert [path for path in files if b"SECRET-" in path.read_bytes()] == []


def test_run_resumes_in_a_new_worker_after_an_accelerator_error(sweep_result):
    directory, _ = sweep_result
    name = "agent=own_AcceleratorErrorAgent"
    assert json.loads((directory / "trials.json").read_text())[name][:2] == ["TERMINATED", 1]
    assert json.loads((directory / "my runs" / name / "results.json").read_text())["resumed_from"]


def test_trial_equals_the_same_single_run(sweep_result, tmp_path):
    directory, _ = sweep_result
    assert (
        call_cli("train", directory / "tiny.yaml", "--set", "agent=heuscm", "--out", tmp_path) == 0
    )
    trial_directory = directory / "my runs/agent=heuscm"
    assert read_model_bytes(tmp_path) == read_model_bytes(trial_directory)
    single, trial = (
        json.loads((f / "results.json").read_text()) for f in (tmp_path, trial_directory)
    )
    assert (single["iou"], single["curriculum"]) == (trial["iou"], trial["curriculum"])


INSPECT_RAY = """
import os, psutil, ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from squall.tuning.sweeps.local_ray import ray_session

NvidiaGPUAcceleratorManager.get_current_node_num_accelerators = lambda: 1
with ray_session():
    print("gpus", ray.cluster_resources().get("GPU", 0))
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        print("process", *process.cmdline()[:4])
        for connection in process.net_connections():
            if connection.raddr or connection.status == "LISTEN":
                print("address", (connection.raddr or connection.laddr).ip)
print("left", *(name for name in os.environ if name.startswith(("RAY_AUTH", "RAY_ENABLE"))))
"""


def test_local_ray_binds_to_loopback_and_counts_only_usable_gpus(tmp_path):
    """The program imports Ray before `ray_session` sets Ray's environment variables."""
    environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    environment |= {name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}
    command = [sys.executable, "-c", INSPECT_RAY]
    lines = subprocess.check_output(command, env=environment, text=True, timeout=120).splitlines()
    assert any("raylet" in line for line in lines)
    assert not any("dashboard.py" in line for line in lines)
    addresses = {line.split()[1] for line in lines if line.startswith("address")}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not (tmp_path / ".ray").exists()
    assert "left" in lines
    assert torch.cuda.is_available() or "gpus 0" in lines
