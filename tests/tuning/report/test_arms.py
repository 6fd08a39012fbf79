import json

from reports import (
    add_run,
    read_csv,
)
from squall.tuning.storage.run_directory import RunDirectory
from support import call_cli, write_config, write_tiny_dataset


def test_paths_and_operational_keys_do_not_split_arm(tmp_path):
    raw_config = write_tiny_dataset(tmp_path / "data")
    add_run(tmp_path / "sweep", raw_config, seed=0)
    (tmp_path / "data").rename(tmp_path / "moved")
    moved = json.loads(
        json.dumps(raw_config).replace(str(tmp_path / "data"), str(tmp_path / "moved"))
    )
    add_run(tmp_path / "sweep", moved | {"recompute_activations": True, "eval_every": 1}, seed=1)
    assert call_cli("report", tmp_path / "sweep") == 0
    assert [row["seeds"] for row in read_csv(tmp_path / "sweep/report/summary.csv")] == ["2"]


def test_run_without_fingerprints_joins_its_arm(sweep, capsys):
    old = RunDirectory(sweep / "rare-0")
    config = {key: value for key, value in old.read_config().items() if key != "eval_every"}
    old.record_file.unlink()
    write_config(old.path / "config.yaml", config)
    assert call_cli("report", sweep) == 0
    assert "1 of these runs have no input fingerprints" in capsys.readouterr().out
    assert [row["seeds"] for row in read_csv(sweep / "report/summary.csv")] == ["3"] * 3
