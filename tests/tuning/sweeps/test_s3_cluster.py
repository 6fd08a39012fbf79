"""A sweep on two Ray nodes whose only common storage is an S3 server."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from s3_server import ACCESS_KEY, REGION, SECRET_KEY, S3Server
from squall.trainers.core.uris import CONNECTIONS
from squall.trainers.model import Model
from support import call_cli, read_model_bytes, start_cli_process, write_config, write_tiny_dataset

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 600
RUNS = "agent=none", "agent=heuscm"
CLUSTER = """
import contextlib, os, psutil, sys
from squall.tuning.sweeps.local_ray import isolate_ray
from ray.cluster_utils import Cluster

options = {"object_store_memory": 100 * 2**20, "include_dashboard": False}
with isolate_ray():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **options})
    nodes = {}
    for cache in sys.argv[1:]:
        os.environ["SQUALL_CACHE_DIR"] = cache
        nodes[cache] = cluster.add_node(wait=False, num_cpus=1, **options)
    cluster.wait_for_nodes(timeout=600)
    print(cluster.address, flush=True)
    for line in sys.stdin:
        node = nodes[line.strip()]
        # Workers outlive a killed raylet for a moment, but not a lost machine.
        workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(True)
        cluster.remove_node(node, allow_graceful=False)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        print(flush=True)
    cluster.shutdown()
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Yield the server. The environment has no credentials; they are only in one URI."""
    with S3Server(tmp_path / "server") as server, tempfile.TemporaryDirectory(dir="/tmp") as logs:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = {
            **{"AWS_ENDPOINT_URL": server.endpoint, "AWS_EC2_METADATA_DISABLED": "true"},
            **{"AWS_REGION": REGION, "RAY_TMPDIR": logs, "RAY_AUTH_TOKEN": uuid.uuid4().hex},
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # By default, other load on the machine can starve a worker until its lease expires.
            "RAY_worker_niceness": "0",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server
    CONNECTIONS.clear()


@contextmanager
def start_cluster(caches):
    """Yield the address of a cluster with a node for each cache, and a function that kills one."""
    command = [sys.executable, "-c", CLUSTER, *caches]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as cluster:

        def kill_node(cache):
            print(cache, file=cluster.stdin, flush=True)
            cluster.stdout.readline()

        yield cluster.stdout.readline().strip(), kill_node


def wait_until(condition, driver):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert driver.poll() is None, driver.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def get_uploaded_step(server, run):
    names = server.list_files(f"bucket/sweep/{run}/checkpoints")
    return max((int(Path(name).stem.removeprefix("step-")) for name in names), default=0)


def wait_for_next_checkpoint(server, run, driver):
    step = get_uploaded_step(server, run)
    wait_until(lambda: get_uploaded_step(server, run) > step, driver)


def test_sweep_survives_a_killed_server_node_and_driver(server, tmp_path, monkeypatch, capsys):
    config = write_tiny_dataset(tmp_path / "upload/data")
    config |= {"steps": 100, "guide": {"agent": "none", "steps": 4}}
    config |= {"sweep": {"agent": ["none", "heuscm"]}}
    text = json.dumps(config).replace(f"{tmp_path}/upload/", "")
    write_config(tmp_path / "upload/config.yaml", json.loads(text))
    for path in filter(Path.is_file, (tmp_path / "upload").rglob("*")):
        server.write_file(f"bucket/{path.relative_to(tmp_path / 'upload')}", path.read_bytes())
    uri = f"s3://{ACCESS_KEY}:{SECRET_KEY}@bucket/sweep"
    caches, expected, outputs = tmp_path / "caches", tmp_path / "expected", []
    node_caches = [caches / "node-0", caches / "node-1"]

    with ExitStack() as stack:
        address, kill_node = stack.enter_context(start_cluster(node_caches))
        assert address.startswith("127.0.0.1:")

        def start_driver(config, output, name):
            arguments = "sweep", config, "--out", output, "--address", address
            env = {"SQUALL_CACHE_DIR": str(caches / "drivers" / name)}
            driver = stack.enter_context(start_cli_process(*arguments, env=env))
            stack.callback(driver.kill)
            return driver

        def wait_for_exit(driver, expected_code):
            outputs.append(driver.communicate(timeout=TIMEOUT_SECONDS)[0])
            assert driver.returncode == expected_code, outputs[-1]

        wait_for_exit(start_driver(tmp_path / "upload/config.yaml", expected, "local"), 0)
        shutil.move(tmp_path / "upload", tmp_path / "moved")

        driver = start_driver("s3://bucket/config.yaml", uri, "first")
        (run, *_) = wait_until(lambda: [r for r in RUNS if get_uploaded_step(server, r)], driver)
        server.kill_process()
        # The driver prints the workers' warnings. The S3 client's own retries have then failed.
        while "retrying" not in (line := driver.stdout.readline()):
            assert line, outputs
            outputs.append(line)
        server.start_process()
        wait_for_next_checkpoint(server, run, driver)

        (cache,) = [cache for cache in node_caches if any(cache.glob(f"**/{run}/checkpoints"))]
        kill_node(cache)
        shutil.move(cache, tmp_path / "lost-cache")
        (survivor,) = set(node_caches) - {cache}
        wait_for_exit(start_driver("s3://bucket/config.yaml", uri, "concurrent"), 2)
        assert "s3://bucket/sweep is in use" in outputs[-1]
        wait_until(lambda: any(survivor.glob(f"**/{run}/checkpoints/*.pt")), driver)
        wait_for_next_checkpoint(server, run, driver)

        driver.kill()
        wait_for_exit(driver, -9)
        wait_for_exit(start_driver("s3://bucket/config.yaml", uri, "second"), 0)

    for name in RUNS:
        prefix = f"bucket/sweep/{name}"
        assert server.read_file(f"{prefix}/model.safetensors") == read_model_bytes(expected / name)
        results = json.loads(server.read_file(f"{prefix}/results.json"))
        assert results["iou"] == json.loads((expected / name / "results.json").read_text())["iou"]
        assert name != run or len(results["resumed_from"]) == 2
    shared_files = server.list_files("bucket/sweep/.squall-cache")
    assert sum(name.endswith("/model.safetensors") for name in shared_files) == 2
    assert not list(survivor.glob("trials/*/sweep/agent=*/**/*.pt"))

    monkeypatch.setenv("SQUALL_CACHE_DIR", str(caches / "reader"))
    assert call_cli("report", uri, "--out", tmp_path / "report") == 0
    summary = (expected / "report/summary.csv").read_bytes()
    assert (tmp_path / "report/summary.csv").read_bytes() == summary
    assert server.read_file("bucket/sweep/report/summary.csv") == summary

    model, images = f"{uri}/{run}", "data/fog/images"
    assert call_cli("predict", model, f"s3://bucket/{images}", "--out", "s3://bucket/fog") == 0
    arguments = expected / run, tmp_path / "moved" / images, "--out", tmp_path / "fog"
    assert call_cli("predict", *arguments) == 0
    label = "fog/labels/20.png"
    assert server.read_file(f"bucket/{label}") == (tmp_path / label).read_bytes()

    overrides = [f"--set={value}" for value in (f"start={model}", "steps=2", "guide=null")]
    assert call_cli("train", "s3://bucket/config.yaml", *overrides, "--out=s3://bucket/next") == 0
    assert (
        f"start: s3://bucket/sweep/{run}\n" in server.read_file("bucket/next/config.yaml").decode()
    )
    assert Model.load("s3://bucket/next").weathers == ("night", "fog")

    assert call_cli("report", f"s3://{ACCESS_KEY}:wrong{SECRET_KEY}@bucket/sweep") == 2
    outputs += capsys.readouterr()
    assert "ACCESS_DENIED" in outputs[-1]
    directories = caches, tmp_path / "lost-cache", Path(os.environ["RAY_TMPDIR"])
    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    contents = {path: path.read_bytes() for path in files} | {"output": "".join(outputs).encode()}
    contents |= {name: server.read_file(name) for name in server.list_files("bucket")}
    for secret in (SECRET_KEY, quote(SECRET_KEY, safe="")):
        assert not [name for name, content in contents.items() if secret.encode() in content]
    assert server.list_addresses() == {"127.0.0.1"}
