import yaml

from reports import (
    MEAN_MIOU,
    PageParser,
)
from squall.tuning.storage.run_directory import RunDirectory
from squall.tuning.storage.sweep_directory import SweepDirectory
from support import call_cli


def test_unswept_agent_difference_is_reported(sweep, capsys):
    for keys, is_reported in ((["agent", "seed"], False), (["method", "seed"], True)):
        directory = SweepDirectory(sweep)
        directory.manifest.keys = keys
        directory.save_manifest()
        assert call_cli("report", sweep) == 0
        assert (
            "Only the runs that mix classes had an agent" in capsys.readouterr().out
        ) == is_reported


def test_page_shows_sweep_config(sweep):
    assert call_cli("report", sweep) == 0
    config = yaml.safe_load(PageParser(sweep / "report/index.html").text.rpartition("Config")[2])
    assert config["sweep"] == {"agent": [*MEAN_MIOU, "hardest"], "seed": [0, 1, 2]}
    assert not {"agent", "seed"} & set(config)
    assert config["steps"] == 6


def test_action_fields_that_only_some_arms_set_are_reported(sweep, capsys):
    for agents, is_reported in ((["rare"], True), (["none", "random"], False)):
        for path in (path for agent in agents for path in sweep.glob(f"{agent}-*")):
            results = RunDirectory(path).read_results()
            results["curriculum"]["levers"][0] = {"logit_offsets": [1.0] * 11}
            RunDirectory(path).write_results(results, is_finished=True)
        assert call_cli("report", sweep) == 0
        assert (
            "sets `logit_offsets` only in: agent=rare" in capsys.readouterr().out
        ) == is_reported
