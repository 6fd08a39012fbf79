import shutil

import pytest

from squall.trainers.core.storage_client import StorageError
from squall.trainers.core.uris import resolve_location
from squall.tuning.storage.working_copy import open_working_copy, publish_changes


def test_deleted_local_copy_leaves_the_remote_files_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("SQUALL_CACHE_DIR", str(tmp_path / "cache"))
    remote = tmp_path / "remote"
    remote.mkdir()
    (remote / "checkpoint.pt").write_text("weights")
    directory = resolve_location(remote.as_uri())
    with pytest.raises(StorageError, match="local copy was deleted"), open_working_copy(directory):
        shutil.rmtree(directory)
        directory.mkdir()
        (directory / "failure.txt").write_text("missing input")
        publish_changes(directory)
    assert (remote / "checkpoint.pt").exists() and not (remote / "failure.txt").exists()
