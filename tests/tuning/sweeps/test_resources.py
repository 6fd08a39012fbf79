"""Allocation of devices to the runs of a sweep, and validation of its options."""

import socket
from unittest.mock import Mock

import pytest
import torch

from squall.trainers.core import hardware
from squall.trainers.core.errors import InputError
from squall.trainers.model import Model
from squall.tuning.config.schema import Resources
from squall.tuning.sweeps.callbacks import build_callbacks
from squall.tuning.sweeps.resources import (
    apply_reserved_resources,
    compute_worker_bundle,
    count_local_gpus,
    get_usable_resources,
)
from support import ROOT, TINY, call_cli, make_tiny_config, write_config

AUTO = TINY | {"device": "auto", "source_steps": 0, "steps": 2, "retention": "none"}


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "_has_driver", lambda: True)


def call_sweep(tmp_path, raw_config, *options):
    return call_cli(
        "sweep", write_config(tmp_path / "c.yaml", raw_config), "--out", tmp_path, *options
    )


def test_old_driver_gives_zero_gpus_and_a_warning(old_driver, caplog):
    assert count_local_gpus() == 0
    assert "cannot use this machine's driver" in caplog.text


def test_gpu_probe_in_a_subprocess_reports_its_reason(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert count_local_gpus() == 0


def test_gpu_without_kernels_is_skipped_or_rejected(monkeypatch):
    def raise_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla K80")
    monkeypatch.setattr(torch, "ones", raise_error)
    assert hardware.select_hardware().device.type == "cpu"
    with pytest.raises(InputError, match="cannot use the Tesla K80"):
        hardware.select_hardware("cuda")


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_auto_precision_selects_float16_without_bfloat16_support(monkeypatch, is_native, dtype):
    monkeypatch.setattr(hardware, "get_gpu_unavailable_reason", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: is_native)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    assert hardware.select_hardware().dtype == dtype
    assert not torch.backends.cudnn.benchmark


def test_loading_a_model_does_not_configure_the_allocator(monkeypatch):
    monkeypatch.setattr(hardware, "ctypes", libraries := Mock())
    Model.load(ROOT / "tests/fixtures/format-1/finished/model.safetensors", "cpu")
    assert not libraries.mock_calls


def test_zero_reserved_gpus_selects_the_cpu():
    config = make_tiny_config(device="auto", resources={"gpus": 0})
    bundle = compute_worker_bundle(config, [{"CPU": 1, "GPU": 1}], 1, can_autoscale=False)
    assert apply_reserved_resources(config, Resources(gpus=bundle["GPU"])).device == "cpu"


@pytest.mark.parametrize(("accelerator_type", "expected"), [("M3-Pro", (1, 0)), ("M60", (8, 1))])
def test_apple_gpu_does_not_limit_concurrency(accelerator_type, expected):
    node = get_usable_resources({"CPU": 8, "GPU": 1, f"accelerator_type:{accelerator_type}": 1})
    bundle = compute_worker_bundle(
        make_tiny_config(device="auto", resources={}), [node], 20, can_autoscale=False
    )
    assert (bundle["CPU"], bundle["GPU"]) == expected


def test_workers_may_span_nodes_but_must_all_fit():
    def compute_bundle(**resources):
        config = make_tiny_config(device="auto", batch_size=4, resources=resources)
        return compute_worker_bundle(config, [{"CPU": 8, "GPU": 1}] * 2, 1, can_autoscale=False)

    assert compute_bundle(workers=2) == {"CPU": 8, "GPU": 1}
    assert compute_bundle(workers=4, gpus=0) == {"CPU": 2, "GPU": 0}
    with pytest.raises(InputError, match="each of 4 workers, but the cluster has capacity for 2"):
        compute_bundle(workers=4)


@pytest.mark.parametrize(("run_count", "expected_cpus"), [(1, 16), (4, 16), (5, 8), (100, 8)])
def test_workers_of_one_run_fit_on_one_node(run_count, expected_cpus):
    config = make_tiny_config(device="auto", batch_size=4, resources={"workers": 4})
    nodes = [{"CPU": 64, "GPU": 8}] * 4
    assert compute_worker_bundle(config, nodes, run_count, False)["CPU"] == expected_cpus


def test_autoscaling_without_a_gpu_node_requires_a_choice():
    def compute_gpus(device="auto", **resources):
        config = make_tiny_config(device=device, resources=resources)
        return compute_worker_bundle(config, [{"CPU": 2}], 1, can_autoscale=True)["GPU"]

    assert [compute_gpus(gpus=1), compute_gpus("cuda"), compute_gpus(gpus=0)] == [1, 1, 0]
    with pytest.raises(InputError, match=r"resources\.gpus: set 1 or 0"):
        compute_gpus()


def test_ray_client_is_rejected(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"ray://127.0.0.1:{server.getsockname()[1]}"
        assert call_sweep(tmp_path, AUTO, "--address", address) == 2
    assert "Ray Client (ray://) is not supported" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("mlfow", "did you mean 'mlflow'?"),
        ("pathlib:Path", "not a subclass of Callback"),
        ({"name": "ray.tune.logger:CSVLoggerCallback", "colour": 1}, "callbacks.0: TypeError"),
    ],
)
def test_invalid_callback_is_reported(tmp_path, capsys, callback, message):
    assert call_sweep(tmp_path, AUTO | {"callbacks": [callback]}) == 2
    assert message in capsys.readouterr().err


def test_callback_arguments_are_parsed_by_annotation(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    entry = {"name": "mlflow", "experiment_name": "2024", "save_artifact": "false"}
    (callback,) = build_callbacks([entry], tmp_path)
    assert (callback.experiment_name, callback.should_save_artifact) == ("2024", False)
