import platform

import pytest
import ray
import torch

from squall.trainers.core.errors import DivergedError
from squall.tuning import sweep
from squall.tuning.sweeps.faults import classify_fault
from squall.tuning.sweeps.trial_spec import UnusableNodeError
from support import TINY, run_cli_process, write_config

ECC_MESSAGE = "CUDA error: uncorrectable ECC error encountered"
# Ray has two logical GPUs. The workers train on the CPU, and the first GPU that they get is faulty.
FAULTY_GPU_MODULE = f"""
import os
import torch
from squall.agents import Agent
from squall.tuning.sweeps import trial_spec

trial_spec.apply_reserved_resources = lambda config, reserved: config

class GpuAgent(Agent):
    def act(self, observation):
        if os.environ["CUDA_VISIBLE_DEVICES"] in os.environ["FAULTY_GPUS"]:
            raise torch.AcceleratorError({ECC_MESSAGE!r})
"""


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.AcceleratorError("CUDA error: unspecified launch failure"), "transient"),
        (torch.distributed.DistBackendError("connection closed by peer"), "transient"),
        (RuntimeError("NCCL error in: ProcessGroupNCCL.cpp, unhandled system error"), "transient"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling"), "transient"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), "transient"),
        (torch.AcceleratorError(ECC_MESSAGE), "gpu"),
        (UnusableNodeError("cannot import"), "node"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "run"),
        (DivergedError("the loss is not finite"), "run"),
        (KeyError("NCCL_DEBUG"), "run"),
    ],
)
def test_errors_are_classified(error, expected):
    assert classify_fault(error, worker_count=1) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("faulty_gpus", "exit_code"), [("0", 0), ("0,1", 2)])
def test_gpu_with_an_ecc_error_is_named_and_excluded(tmp_path, faulty_gpus, exit_code):
    (tmp_path / "faulty.py").write_text(FAULTY_GPU_MODULE)
    changes = {"agent": "faulty:GpuAgent", "device": "auto", "source_steps": 0, "steps": 2}
    write_config(tmp_path / "c.yaml", TINY | changes | {"sweep": {"seed": [0, 1, 2]}})
    env = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 2}', "FAULTY_GPUS": faulty_gpus}
    code, output = run_cli_process("sweep", "c.yaml", "--out", "out", cwd=tmp_path, env=env)
    assert code == exit_code, output
    message = f"Excluding a faulty GPU on node {platform.node()}, GPU 0: AcceleratorError: CUDA"
    assert output.count(message) == 1
    assert ("no usable GPU remains" in output) == bool(exit_code)
    assert len(list(tmp_path.glob("out/*/results.json"))) == (0 if exit_code else 3)


@pytest.mark.slow
def test_worker_killed_by_the_memory_monitor_is_replaced(tmp_path, trials, monkeypatch):
    def get_result(future, **options):
        result = get(future, **options)
        if isinstance(result, dict) and "hardware" in result and errors:
            raise errors.pop()
        return result

    get, errors = ray.get, [ray.exceptions.OutOfMemoryError("killed due to low memory")]
    monkeypatch.setattr(ray, "get", get_result)
    assert sweep(TINY | {"source_steps": 0}, tmp_path)["status"].tolist() == ["finished"]
    assert not errors
