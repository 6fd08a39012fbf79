"""Data-parallel training with NCCL must match one process."""

import json
import subprocess
import sys

import pytest
import torch

from gpu_support import PLAIN, assert_relative_error
from squall.trainers.distributed.process_group import join_process_group
from support import TINY, call_cli, make_trainer, run_step_and_get_gradient, write_config

pytestmark = pytest.mark.gpu

EAGER = PLAIN | {
    "device": "cuda",
    "batch_norm": "batch",
    "cuda_graphs": False,
    "batch_views": False,
}
SQUALL = {"method": TINY["method"] | {"name": "squall"}, "retention": "squall"}


@pytest.fixture(autouse=True)
def bind_to_loopback(monkeypatch):
    for backend in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{backend}_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        (SQUALL | {"accumulated_batches": 2}, 0.02),
        (SQUALL | {"cache_features": True}, 0.02),
        ({"method": "mtkt", "stages": [["night", "fog"]]}, 0.02),
        ({"precision": "float16", "recompute_activations": True}, 0.2),
    ],
    ids=["squall", "cached", "mtkt", "float16"],
)
def test_one_nccl_rank_matches_a_plain_step(tiny_data, changes, tolerance):
    """A group of one rank runs every collective on a single GPU."""

    def compute_gradients():
        trainer = make_trainer(tiny_data, **EAGER | changes)
        return torch.stack([run_step_and_get_gradient(trainer) for _ in range(2)])

    expected = compute_gradients()
    with join_process_group(0, store=torch.distributed.HashStore(), rank=0, world_size=1):
        actual = compute_gradients()
    assert_relative_error(actual, expected, tolerance)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_one_gpu(tmp_path):
    changes = PLAIN | {"device": "cuda", "source_optimizer": {"algorithm": "sgd"}}
    config = write_config(tmp_path / "my.yaml", TINY | changes)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = ["-m", "squall.tuning", "train", config, "--out", tmp_path / "two"]
    subprocess.run([*torchrun, "--master-addr=127.0.0.1", *command], check=True, timeout=300)
    assert call_cli("train", config, "--out", tmp_path / "one") == 0
    one, two = (json.loads((tmp_path / n / "results.json").read_text()) for n in ("one", "two"))
    assert two["mean_miou"] == pytest.approx(one["mean_miou"], abs=0.5)
