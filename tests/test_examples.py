"""The cluster examples. No test submits them; this only keeps them consistent with the CLI."""

import shlex
import subprocess

import yaml

from squall.tuning.cli.parser import build_parser
from squall.tuning.config import load_config
from support import ROOT


def test_rayjob_has_a_valid_command():
    job = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())
    options = build_parser().parse_args(shlex.split(job["spec"]["entrypoint"])[1:])
    assert load_config("demo", options.overrides).resources.autoscaling


def test_sbatch_script_starts_ray_on_each_node_and_then_the_sweep(tmp_path):
    for name in ("srun", "ray", "squall", "openssl"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/{name}.log\n')
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "USER": "user", "SLURMD_NODENAME": "node-0"}
    env |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "3", "SLURM_CPUS_PER_TASK": "16"}
    command = ["bash", ROOT / "examples/sweep.sbatch", "demo", "--out", tmp_path]
    subprocess.run(command, env=env, check=True, capture_output=True)
    head, workers = sorted((tmp_path / "srun.log").read_text().splitlines())
    assert "--head --port=20007" in head
    assert "--nodes=2 --ntasks=2 --exclude=node-0 ray start --address=node-0:20007" in workers
    options = build_parser().parse_args((tmp_path / "squall.log").read_text().split())
    assert options.address == "node-0:20007"
