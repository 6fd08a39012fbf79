"""Training of a guide and its student in one command."""

import shutil
from unittest import mock

import pytest

from squall.trainers.model import Model
from squall.tuning.config import load_config
from squall.tuning.run import train
from squall.tuning.storage.identity import compute_identity
from squall.tuning.storage.run_directory import CACHE_DIRECTORY
from support import TINY, call_cli, read_model_bytes, write_config

SHORT = TINY | {"source_steps": 1, "steps": 2, "retention": "none", "method": "dacs"}


def test_guide_config_is_merged_into_the_run_config(tmp_path):
    write_config(tmp_path / "wide.yaml", {"model": {"channels": 8}, "agent": "none"})
    path = write_config(tmp_path / "own.yaml", SHORT | {"guide": {"base": "wide.yaml"}})
    config = load_config(path, ["guide.steps=4", "seed=3"])
    assert (config.guide.model.channels, config.guide.steps, config.guide.seed) == (8, 4, 3)
    assert (config.model.channels, config.steps, config.guide.targets) == (4, 2, config.targets)
    other = load_config(path, ["guide.steps=4", "seed=3", "agent=rare", "checkpoint_seconds=5"])
    keys = {compute_identity(c).get_guide_identity(c.guide).key for c in (config, other)}
    assert len(keys) == 1
    assert load_config(path, ["guide={seed: 7}"]).guide.seed == 7


def test_guide_is_trained_and_stored_in_the_run_directory(tmp_path):
    path = write_config(tmp_path / "own.yaml", SHORT | {"guide": {"model": {"channels": 8}}})
    run = tmp_path / "run"
    assert call_cli("train", path, "--out", run) == 0
    assert [
        Model.load(directory).network.settings.channels for directory in (run, run / "guide")
    ] == [4, 8]
    assert (
        call_cli("train", run / "config.yaml", "--out", run, "--set", "checkpoint_seconds=9") == 0
    )
    assert call_cli("train", path, "--out", run, "--set", "guide.steps=4") == 2


@pytest.mark.parametrize("is_only_cached", [False, True], ids=["current", "format 2"])
def test_guide_is_retained_after_a_kill_that_follows_results_json(tmp_path, is_only_cached):
    path = write_config(tmp_path / "own.yaml", SHORT | {"guide": {"model": {"channels": 8}}})
    run, execute = tmp_path / "run", train.Run.execute

    def execute_and_interrupt(self):
        execute(self)
        if (run / "results.json").exists():
            raise KeyboardInterrupt

    with mock.patch.object(train.Run, "execute", execute_and_interrupt):
        assert call_cli("train", path, "--out", run) == 130
    expected = read_model_bytes(run / "guide")
    if is_only_cached:
        shutil.rmtree(run / "guide")
        (cached,) = (run / CACHE_DIRECTORY / "guides").iterdir()
        cached.rename(cached.with_name("key-of-format-2"))
    assert call_cli("train", path, "--out", run) == 0
    assert read_model_bytes(run / "guide") == expected
    assert not (run / CACHE_DIRECTORY).exists()
