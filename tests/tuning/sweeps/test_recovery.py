"""Recovery from killed processes. Each sweep must end with the weights of an uninterrupted run."""

import json
import os
import resource
import signal
import time
import uuid

import psutil
import pytest

from support import (
    TINY,
    call_cli,
    read_model_bytes,
    run_cli_process,
    start_cli_process,
    write_config,
)

pytestmark = pytest.mark.slow

LONG_CONFIG = TINY | {"agent": "heuscm", "steps": 200}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("config") / "longer.yaml", LONG_CONFIG)


@pytest.fixture(scope="module")
def expected_weights(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("expected_weights")
    assert call_cli("train", config, "--out", out) == 0
    return read_model_bytes(out)


@pytest.fixture(scope="module")
def tag():
    """Yield environment variables that mark this module's processes, which must all exit."""
    tag = {"SQUALL_TEST": uuid.uuid4().hex, "SPT_NOENV": "1"}
    yield tag
    # After a SIGKILL, Ray's two agents spend a fixed 60 s trying to report it before they exit.
    deadline = time.monotonic() + 120
    while (remaining := find_tagged_processes(tag)) and time.monotonic() < deadline:
        time.sleep(0.2)
    names = [p.cmdline() for p in remaining]
    for process in remaining:
        process.kill()
    assert not names


def find_tagged_processes(tag):
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if tag.items() <= (p.info["environ"] or {}).items()]


def wait_until_adapting(process, out, min_step=20):
    deadline = time.monotonic() + 400
    while not any(int(path.stem[5:]) > min_step for path in out.glob("run/checkpoints/step-*.pt")):
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def find_worker(out, tag):
    lock = str(out / "run/.squall-lock")
    return next(
        p for p in find_tagged_processes(tag) if any(file.path == lock for file in p.open_files())
    )


def assert_recovered(out, expected_weights, resume_count=1):
    assert read_model_bytes(out / "run") == expected_weights
    steps = json.loads((out / "run/results.json").read_text())["resumed_from"]
    assert (len(steps), min(steps) > 20) == (resume_count, True)


def terminate_driver(driver, termination):
    if termination == "SIGKILL":
        driver.kill()
        driver.wait()
        return
    signal_number = signal.SIGINT if termination == "Ctrl-C" else signal.SIGTERM
    (os.kill if termination == "SIGTERM" else os.killpg)(driver.pid, signal_number)
    output, _ = driver.communicate(timeout=100)
    # Ray's native code exits with 1 if it detects the exit of its processes first.
    codes = (130, 1) if termination == "SIGTERM to all" else (130,)
    assert driver.returncode in codes and "Traceback" not in output, output


def read_last_step(out):
    return max((int(path.stem[5:]) for path in out.glob("run/checkpoints/step-*.pt")), default=0)


def test_sweep_survives_each_termination_of_the_driver_and_a_killed_worker(
    config, expected_weights, tmp_path, tag
):
    def start_driver(*options):
        driver = start_cli_process("sweep", config, "--out", tmp_path, *options, env=tag)
        # The worker of a killed driver can save further checkpoints.
        wait_until_resumed(driver, tmp_path, len(terminations))
        wait_until_adapting(driver, tmp_path, max(20, read_last_step(tmp_path)))
        return driver

    terminations = []
    for termination in ("Ctrl-C", "SIGTERM", "SIGTERM to all", "SIGKILL"):
        # With a callback, the driver defers the interrupt until Tune has ended its trials.
        options = ["--set", "callbacks=[ray.tune.logger:CSVLoggerCallback]"] * (not terminations)
        terminate_driver(start_driver(*options), termination)
        terminations.append(termination)
    assert list(tmp_path.glob("tune/*/run-*/progress.csv"))
    driver = start_driver()
    find_worker(tmp_path, tag).kill()
    output, _ = driver.communicate(timeout=200)
    assert driver.returncode == 0, output
    assert_recovered(tmp_path, expected_weights, resume_count=5)


def wait_until_resumed(process, out, resume_count):
    deadline, file = time.monotonic() + 200, out / "run/progress.json"
    while resume_count and len(json.loads(file.read_text())["resumed_from"]) < resume_count:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_data_parallel_run_resumes_after_either_worker_is_killed(tmp_path, tag):
    raw_config = LONG_CONFIG | {"steps": 60, "resources": {"cpus": 1, "workers": 2}}
    config = write_config(tmp_path / "raw_config.yaml", raw_config)
    code, output = run_cli_process("sweep", config, "--out", tmp_path / "uninterrupted", env=tag)
    assert (code, "2 workers" in output) == (0, True), output

    out = tmp_path / "interrupted"
    driver = start_cli_process("sweep", config, "--out", out, env=tag)
    wait_until_adapting(driver, out)
    ranks = {p for p in find_tagged_processes(tag) if "RayTrainWorker" in p.cmdline()[0]}
    (ranks - {find_worker(out, tag)}).pop().kill()
    wait_until_adapting(driver, out, min_step=70)
    find_worker(out, tag).kill()
    output, _ = driver.communicate(timeout=300)
    assert driver.returncode == 0, output
    assert read_model_bytes(out / "run") == read_model_bytes(tmp_path / "uninterrupted/run")
    assert len(json.loads((out / "run/results.json").read_text())["resumed_from"]) == 2


def test_failed_write_resumes_from_the_last_checkpoint(config, expected_weights, tmp_path):
    process = start_cli_process("train", config, "--out", tmp_path / "run")
    wait_until_adapting(process, tmp_path)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    output, _ = process.communicate(timeout=100)
    assert process.returncode == 1
    assert "squall: failed: [Errno 27] File too large" in output
    assert call_cli("train", config, "--out", tmp_path / "run") == 0
    assert_recovered(tmp_path, expected_weights)


def test_cluster_with_an_unusable_gpu_is_rejected(config, tmp_path, tag):
    env = tag | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "99"}
    code, output = run_cli_process(
        "sweep", config, "--out", tmp_path, "--set", "device=auto", env=env
    )
    assert (code, "Ray reserved a GPU, but" in output) == (2, True), output
    assert not list(tmp_path.glob("*/failure.txt"))


def test_unsatisfiable_resource_request_is_rejected_before_any_trial(config, tmp_path, tag):
    code, output = run_cli_process(
        "sweep", config, "--out", tmp_path, "--set", "resources.cpus=999", env=tag
    )
    assert code == 2
    assert "a run needs 999 CPUs" in output
    assert not (tmp_path / "sweep.json").exists()
