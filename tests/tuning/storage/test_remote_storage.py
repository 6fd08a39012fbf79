"""Remote storage through `file://` URIs, which take the same code path as `s3://`."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from squall.trainers.core import locks, storage_client, uris
from squall.trainers.core.errors import InputError
from squall.trainers.core.fetch import fetch_input
from squall.trainers.core.outputs import OutputDirectory
from squall.trainers.core.storage_client import StorageClient, StorageError
from squall.trainers.core.uris import resolve_location
from squall.trainers.data.sources.annotations.yolo import read_yolo_schema
from squall.trainers.data.sources.public_datasets import find_dataset_root
from squall.trainers.model import Model
from squall.tuning import load_results, train
from squall.tuning.run.loop import Run
from squall.tuning.storage.guards import lock_directory
from squall.tuning.storage.lease import Lease
from squall.tuning.storage.working_copy import publish_changes
from support import TINY, call_cli, read_model_bytes, write_config, write_frames, write_tiny_dataset


@pytest.fixture(autouse=True)
def switch_node(tmp_path, monkeypatch):
    """Return a function that gives this process the cache of another node."""

    def switch_node(name):
        monkeypatch.setenv("SQUALL_CACHE_DIR", str(tmp_path / "nodes" / name))

    switch_node("first")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(storage_client, "RETRY_INTERVAL_SECONDS", 0)
    yield switch_node
    uris.CONNECTIONS.clear()


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


def to_uris(config, bucket):
    return json.loads(json.dumps(config).replace(str(bucket), f"file://{bucket}"))


def get_working_copy(directory):
    return resolve_location(f"file://{directory}", "outputs")


def test_run_with_remote_data_resumes_on_another_node(bucket, tmp_path, switch_node, monkeypatch):
    config = write_tiny_dataset(bucket / "data") | {"guide": {"steps": 2}, "steps": 4}
    train(config, "expected")
    config, uri = to_uris(config, bucket), f"file://{bucket}/a run,#1"
    save_checkpoint = Run._save_checkpoint

    def interrupt_student(run):
        save_checkpoint(run)
        if run.config.guide and run.env.trainer.step == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "_save_checkpoint", interrupt_student)
        train(config, uri)
    shutil.rmtree(tmp_path / "nodes/first")
    switch_node("second")
    assert train(f"{uri}/run.json", uri)["folder"][0] == uri

    run = bucket / "a run,#1"
    assert read_model_bytes(run) == read_model_bytes(tmp_path / "expected")
    assert json.loads((run / "results.json").read_text())["resumed_from"] == [8]
    visible_names = [{p.name for p in d.glob("[!.]*")} for d in (run, tmp_path / "expected")]
    assert visible_names[0] == visible_names[1]
    assert len(list(run.glob(".squall-files*"))) == 1
    assert len(list(run.glob("checkpoints/*"))) == 1
    assert "nodes" not in (record := (run / "run.json").read_text())
    assert f"file://{bucket}/data/clear/images" in record
    assert not list(tmp_path.glob("nodes/second/inputs/**/night/labels"))

    switch_node("third")
    assert Model.load(uri).weathers == ("night", "fog")
    assert load_results(uri)["mean_miou"][0] == load_results("expected")["mean_miou"][0]
    assert not list(tmp_path.glob("nodes/third/**/*.pt"))
    shutil.copy(bucket / "data/clear/images/1.png", bucket / "data/clear/images/0.png")
    with pytest.raises(InputError, match="images of source: changed"):
        train(config, uri)


def test_commands_read_and_write_uris(bucket, tmp_path, switch_node):
    write_frames(bucket / "frames", 0, 2)
    uri = f"file://{bucket}"
    write_config(
        bucket / "config.yaml", TINY | {"targets": [{"name": "a", "images": "frames/images"}]}
    )
    assert call_cli("train", f"{uri}/config.yaml", "--out", f"{uri}/run") == 0
    assert call_cli("predict", bucket / "run", bucket / "frames/images", "--out", "expected") == 0
    frames = ["--images", f"{uri}/frames/images", "--labels", f"{uri}/frames/labels"]
    commands = [
        ["predict", f"{uri}/run", f"{uri}/frames/images", "--out", f"{uri}/predictions"],
        ["predict", f"{uri}/run", f"{uri}/frames/images", "--out", f"{uri}/predictions"],
        ["eval", f"{uri}/run/model.safetensors", *frames, "--out", f"{uri}/run"],
    ]
    for index, command in enumerate(commands):
        switch_node(str(index))
        assert call_cli(*command) == 0
    labels = sorted(bucket.glob("predictions/**/labels/**/*.png"))
    assert [path.read_bytes() for path in labels] == [
        path.read_bytes() for path in sorted(tmp_path.glob("expected/labels/*.png"))
    ]
    assert len(labels) == 2
    assert f"{uri}/run/model.safetensors" in (text := (bucket / "run/eval.json").read_text())
    assert "nodes" not in text
    assert (bucket / "run/model.safetensors").exists()


def test_remote_user_file_is_not_overwritten(bucket):
    (bucket / "run").mkdir(parents=True)
    (bucket / "run/model.safetensors").write_text("user data")
    with pytest.raises(InputError, match="was not written by Squall"):
        train(TINY, f"file://{bucket}/run")
    assert (bucket / "run/model.safetensors").read_text() == "user data"


def test_missing_remote_input_is_named_by_its_uri(bucket, tmp_path, capsys):
    config = write_config(tmp_path / "config.yaml", TINY | {"start": f"file://{bucket}/absent"})
    assert call_cli("train", config, "--out", "run") == 2
    assert f" file://{bucket}/absent: no such file" in capsys.readouterr().err


def test_fetch_downloads_only_changes(bucket, monkeypatch):
    write_tiny_dataset(bucket)
    # Objects that are younger than the resolution of S3's timestamps are downloaded each time.
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 3 * 10**9)
    fetch_input(copy := resolve_location(f"file://{bucket}/clear"))
    inode = (copy / "images/0.png").stat().st_ino
    (bucket / "clear/images/1.png").unlink()
    (bucket / "clear/images/2.png").write_text("edited")
    fetch_input(copy)
    assert (copy / "images/0.png").stat().st_ino == inode
    assert not (copy / "images/1.png").exists()
    assert (copy / "images/2.png").read_text() == "edited"


def test_files_beside_a_remote_path_are_found(bucket):
    (bucket / "CityScapes/labels/val").mkdir(parents=True)
    (bucket / "CityScapes/data.yaml").write_text("names: [car]")
    root = find_dataset_root("cityscapes", resolve_location(f"file://{bucket}"))
    assert root.name == "CityScapes"
    assert read_yolo_schema(root / "labels/val", []).names == {"0": "car"}


def test_upload_survives_an_outage_and_writes_results_last(bucket, monkeypatch):
    upload_file, names, errors = StorageClient.upload_file, [], [OSError("no connection")] * 3

    def upload_after_errors(client, path, source=None):
        if not source and errors:
            raise errors.pop()
        upload_file(client, path, source)
        names.extend([] if source else [re.sub("-[0-9a-f]+$", "", path.name)])

    monkeypatch.setattr(StorageClient, "upload_file", upload_after_errors)
    with lock_directory(copy := get_working_copy(bucket)):
        for name in (expected := [".squall-files", "run.json", "z.pt", "results.json"]):
            (copy / name).touch()
    assert names == expected

    errors += [OSError("no connection")] * 9
    monkeypatch.setattr(storage_client, "OUTAGE_TIMEOUT_SECONDS", -1)
    with pytest.raises(StorageError, match="no connection"), lock_directory(copy):
        (copy / "not-uploaded").touch()
    errors.clear()
    with lock_directory(copy):
        assert not (copy / "not-uploaded").exists()


def test_delayed_upload_of_an_older_manifest_loses_no_entry(bucket, switch_node):
    with lock_directory(copy := get_working_copy(bucket)):
        OutputDirectory(copy).write_file("progress.json", "1")
        publish_changes(copy)
        delayed = {path: path.read_bytes() for path in bucket.glob(".squall-files*")}
        OutputDirectory(copy).write_file("progress.json", "2")
    assert len(list(bucket.glob(".squall-files*"))) == len(delayed) == 1
    for path, content in delayed.items():
        path.write_bytes(content)
    assert OutputDirectory(bucket).can_write("progress.json")

    switch_node("second")
    with lock_directory(copy := get_working_copy(bucket)):
        OutputDirectory(copy).write_file("progress.json", "3")
    assert len(list(bucket.glob(".squall-files*"))) == 1
    (bucket / "progress.json").write_text("edited")
    assert not OutputDirectory(bucket).can_write("progress.json")


def test_driver_and_worker_keep_each_others_manifest_entries(bucket, switch_node):
    with lock_directory(sweep := get_working_copy(bucket)):
        switch_node("second")
        with lock_directory(run := get_working_copy(bucket / "run")):
            OutputDirectory(run).write_file("progress.json", "1")
            switch_node("first")
            OutputDirectory(sweep / "run").write_file("failure.txt", "killed")
            publish_changes(sweep / "run")
            switch_node("second")
        switch_node("first")
    assert all(map(OutputDirectory(bucket / "run").can_write, ("progress.json", "failure.txt")))


def test_second_process_gets_an_in_use_error_on_any_node(bucket, switch_node):
    with lock_directory(get_working_copy(bucket)):
        for node in ("first", "second"):
            switch_node(node)
            with (
                pytest.raises(InputError, match=f"^file://{bucket} is in use"),
                ExitStack() as stack,
            ):
                stack.enter_context(lock_directory(get_working_copy(bucket)))
        switch_node("first")


def test_lease_is_exclusive_under_contention(bucket):
    def increment_counter(area):
        with lock_directory(copy := resolve_location(f"file://{bucket}", area), -1):
            count = int((copy / "count").read_text())
            time.sleep(0.01)
            (copy / "count").write_text(str(count + 1))

    bucket.mkdir()
    (bucket / "count").write_text("0")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment_counter, [f"node{index}" for index in range(6)] * 3))
    assert (bucket / "count").read_text() == "18"


def test_stalled_process_loses_its_lease_and_uploads_nothing(bucket, monkeypatch):
    monkeypatch.setattr(Lease, "_send_heartbeats", lambda *_: None)
    stalled, successor = get_working_copy(bucket), resolve_location(f"file://{bucket}", "trials")
    with pytest.raises(StorageError, match="took the lease"), lock_directory(stalled):
        with lock_directory(successor):
            (successor / "file").write_text("successor")
        (stalled / "file").write_text("stalled")
        publish_changes(stalled)
    assert (bucket / "file").read_text() == "successor"
