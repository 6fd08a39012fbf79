"""One run in several processes, with the environment variables that `torchrun` sets."""

import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from failing_rank import HELPERS_DIRECTORY, make_failing_config
from squall.trainers.core.errors import InputError
from squall.trainers.distributed.process_group import is_data_parallel
from squall.tuning.run.torchrun import join_torchrun
from squall.tuning.storage.run_directory import CACHE_DIRECTORY
from support import TINY, call_cli, make_tiny_config, start_cli_process, write_config

SHORT = TINY | {"source_steps": 1, "steps": 2, "retention": "none", "method": "dacs"}
RANK_1 = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}


@pytest.fixture
def two_gpus(monkeypatch):
    """Mock rank 1 of an NCCL group, and return the mock that records its calls."""
    calls = mock.Mock()
    for name, value in RANK_1.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    monkeypatch.setattr(torch.cuda, "_lazy_init", calls.create_context)
    monkeypatch.setattr("squall.trainers.distributed.process_group.distributed", calls)
    monkeypatch.setattr(torch.distributed, "all_reduce", calls.all_reduce)
    return calls


def test_rank_selects_its_gpu_first_and_does_not_wait_after_an_error(two_gpus, tmp_path):
    config = make_tiny_config(device="auto")
    with pytest.raises(ValueError, match="injected"), join_torchrun(config, tmp_path):
        raise ValueError("injected")
    assert two_gpus.mock_calls[0] == mock.call.set_device(1)
    assert not two_gpus.destroy_process_group.called
    assert not is_data_parallel()


def test_more_ranks_than_gpus_are_rejected(two_gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(InputError, match="GPU count of 2"):
        join_torchrun(make_tiny_config(device="auto"), tmp_path).__enter__()


def test_rank_with_other_data_is_rejected(two_gpus, tree, tmp_path):
    config = make_tiny_config(**tree)
    with join_torchrun(config, tmp_path):
        sent = two_gpus.broadcast_object_list.call_args.args[0]
    two_gpus.broadcast_object_list.side_effect = lambda objects, *_, **__: objects.insert(0, *sent)
    (tmp_path / "data/fog/images/20.png").unlink()
    with pytest.raises(InputError, match=r"differs from rank 0 in targets\.1"):
        join_torchrun(config, tmp_path).__enter__()


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_guided_run_needs_no_shared_directory(tmp_path):
    changes = {"precision": "float32", "guide": {"model": {"channels": 8}}, "agent": "rare"}
    changes |= {key: {"algorithm": "sgd"} for key in ("optimizer", "source_optimizer")}
    config = write_config(tmp_path / "config.yaml", SHORT | changes)
    assert call_cli("train", config, "--out", tmp_path / "one") == 0

    variables = RANK_1 | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    # The second command finds the run finished.
    for _ in range(2):
        variables["MASTER_PORT"] = str(get_free_port())
        replica = start_cli_process("train", config, "--out", tmp_path / "node#1", env=variables)
        try:
            with mock.patch.dict("os.environ", variables, RANK="0", LOCAL_RANK="0"):
                assert call_cli("train", config, "--out", tmp_path / "node#0") == 0
            output, _ = replica.communicate(timeout=60)
        finally:
            replica.kill()
        assert replica.returncode == 0, output
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "node#0"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)
    assert [path.name for path in (tmp_path / "node#1").iterdir()] == [CACHE_DIRECTORY]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_exception_on_one_rank_ends_all_ranks(tmp_path, monkeypatch, rank):
    config = write_config(tmp_path / "config.yaml", make_failing_config(rank))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={get_free_port()}"]
    command += ["-m", "squall.tuning", "train", config, "--out", tmp_path / "run"]
    # The pipes close only when every rank has exited.
    result = subprocess.run(
        command, cwd=HELPERS_DIRECTORY, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 1
    assert f"ValueError: injected on rank {rank}" in result.stderr
