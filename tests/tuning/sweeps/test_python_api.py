"""Sweeps called by a program that defines classes, uses trackers or starts Ray."""

import json
import os
import socket
import subprocess
import sys

import pytest

from support import TINY

pytestmark = pytest.mark.slow

NOTEBOOK_PROGRAM = """
from __future__ import annotations
import json, signal, sys
import numpy as np, ray
from squall.agents import Agent, Choice
from squall.tuning import sweep
from squall.tuning.sweeps.local_ray import ray_session

class RolledSettings(Choice):
    shift: int = 1

class Rolled(Agent):
    settings: RolledSettings

    def act(self, observation):
        return np.roll(np.arange(self.classes), self.settings.shift)

def sweep_shifts(*shifts):
    config = json.loads(sys.argv[1]) | {"agent": Rolled, "sweep": {"agent.shift": list(shifts)}}
    return len(sweep(config, "out"))

assert (sweep_shifts(1), sweep_shifts(1, 2)) == (1, 2)
assert not ray.is_initialized() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
with ray_session():
    assert sweep_shifts(1, 2, 3) == 3
    assert ray.is_initialized()
"""
TRACKING_PROGRAM = """
import json, os, sys
from squall.agents import Agent
from squall.trainers.core.errors import FailedError
from squall.tuning import ray_session, sweep

class FailingAgent(Agent):
    def act(self, observation):
        raise KeyError("missing key")

store = "sqlite:///mlflow.db"
url = os.environ["WANDB_BASE_URL"]
settings = {"api_key": "SECRET-1".ljust(40, "0"), "base_url": url}
callbacks = [
    {"name": "mlflow", "tracking_uri": store, "registry_uri": url, "tracking_token": "SECRET-3"},
    {"name": "wandb", "api_key": "SECRET-4".ljust(40, "0"), "settings": settings},
]
axes = {"agent": ["rare", FailingAgent], "optimizer.learning_rate": [0.002]}
try:
    with ray_session():
        # As on a joined cluster, Ray's processes do not inherit these variables.
        os.environ |= {"WANDB_MODE": "offline", "WANDB_NOTES": "from the driver"}
        sweep(json.loads(sys.argv[1]) | {"sweep": axes, "callbacks": callbacks}, "out")
except FailedError:
    import mlflow

    client = mlflow.MlflowClient(store)
    records = {}
    for run in client.search_runs([client.get_experiment_by_name("out").experiment_id]):
        history = client.get_metric_history(run.info.run_id, "mean_miou")
        points = [(point.step, point.value) for point in history]
        records[run.data.params["agent"]] = run.info.status, run.data.params, points
    print(json.dumps(records))
"""
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}


def run_program(code, directory, config=TINY):
    """Run `code` with `python -c`, so that its classes have no source file, as in a notebook."""
    command = [sys.executable, "-c", code, json.dumps(config)]
    environment = os.environ | OFFLINE | {"HOME": str(directory)}
    options = {"cwd": directory, "env": environment, "timeout": 900}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_notebook_agent_is_swept_on_private_and_existing_ray(tmp_path):
    run_program(NOTEBOOK_PROGRAM, tmp_path)
    for shift in (1, 2, 3):
        results = json.loads((tmp_path / f"out/agent.shift={shift}/results.json").read_text())
        assert results["curriculum"]["rank"][0][0] == 1 + shift
    assert not (tmp_path / ".ray").exists()


def test_mlflow_and_wandb_record_the_runs_without_storing_secrets(tmp_path, monkeypatch):
    night, fog = TINY["targets"]
    config = TINY | {"targets": [night, fog | {"name": "fog (thick)"}]}
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://me:SECRET-2@127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("WANDB_BASE_URL", url)
        records = json.loads(run_program(TRACKING_PROGRAM, tmp_path, config).splitlines()[-1])
    (file,) = tmp_path.glob("out/agent=rare*/results.json")
    results = json.loads(file.read_text())
    status, settings, points = records["rare"]
    assert (status, settings["optimizer.learning_rate"]) == ("FINISHED", "0.002")
    assert max(points) == pytest.approx([results["step"], results["mean_miou"]])
    assert records["__main__:FailingAgent"][0] == "FAILED"

    logs = [path.read_bytes() for path in tmp_path.glob("out/wandb/offline-run-*/run-*.wandb")]
    assert len(logs) == 2
    (log,) = (log for log in logs if b"agent=rare" in log)
    assert repr(results["mean_miou"]).encode() in log
    assert b"from the driver" in log
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET-" in path.read_bytes()] == []
