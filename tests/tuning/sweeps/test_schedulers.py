"""ASHA, PBT and Tune's other schedulers and searchers, on a Ray instance."""

import json

import pytest
from ray import tune
from ray.tune.schedulers import HyperBandScheduler

from squall.trainers.core.errors import FailedError
from squall.tuning import sweep
from squall.tuning.report.comparison import Comparison
from squall.tuning.report.records import read_study
from squall.tuning.sweeps.trial_queue import TrialQueue
from support import TINY, call_cli, read_model_bytes

pytestmark = pytest.mark.slow

RATE_KEY = "optimizer.learning_rate"
# The source model must be good enough for the learning rate to affect the score.
TRAINED = TINY | {
    "source_steps": 100,
    "source_optimizer": {"learning_rate": 0.005},
    "steps": 8,
    "retention": "none",
    "method": {"name": "dacs", "confidence_threshold": 0.1},
}


class ListSearcher(tune.search.Searcher):
    def __init__(self, rates):
        super().__init__()
        self.rates, self.results = rates, []

    def suggest(self, trial_id):
        return {RATE_KEY: self.rates.pop(0)} if self.rates else self.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.results.append(result)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return TRAINED | {"cache": str(tmp_path_factory.mktemp("cache"))}


def test_asha_stops_or_keeps_a_setting_with_all_seeds_and_extends(config, tmp_path, trials, capsys):
    rates = [1e-4, 0.05, 0.1, 0.06, 0.08]
    config = config | {"search": {"asha": True, "objective": "oracle"}}
    results = sweep(config | {"sweep": {RATE_KEY: rates, "seed": [0, 1]}}, "out")
    statuses = results.groupby(RATE_KEY)["status"].agg(set)
    assert statuses.tolist() == [{"finished"}, *[{"stopped"}] * 4]
    steps = [run.results["step"] - 100 for run in read_study(tmp_path / "out").records]
    assert sum(steps) <= 0.5 * 10 * 16
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert [line.partition("]")[0] for line in lines] == [f"[{n}/10" for n in range(1, 11)]
    assert Comparison(read_study(tmp_path / "out")).selection.arm.name == f"{RATE_KEY}=0.0001"

    # The new setting is compared with the stored scores.
    results = sweep(config | {"sweep": {RATE_KEY: [*rates, 0.07], "seed": [0, 1]}}, "out")
    assert results["status"].tolist()[-2:] == ["stopped"] * 2
    results = sweep(config | {"sweep": {RATE_KEY: [*rates, 0.07], "seed": [0, 1, 2]}}, "out")
    assert [trial["run"] for trial in trials[5:]] == [
        f"{RATE_KEY}=0.07",
        f"{RATE_KEY}=0.0001,seed=2",
    ]
    assert results["status"].value_counts().to_dict() == {"stopped": 15, "finished": 3}


def test_searcher_object_gets_seed_means_and_hyperband_pauses_trials(config, trials, monkeypatch):
    # HyperBand opens its second bracket only while the first one is full of live trials.
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "4")
    searcher = ListSearcher([1e-4, 2e-4, 0.1, 3e-4])
    # The first two settings run to the end. The next two are halved after one interval.
    scheduler = HyperBandScheduler(max_t=2, reduction_factor=2, stop_last_trials=False)
    search = {"algorithm": searcher, "scheduler": scheduler, "intervals": 2, "objective": "oracle"}
    axes = {RATE_KEY: tune.loguniform(1e-5, 0.1), "seed": [0, 1]}
    results = sweep(config | {"sweep": axes, "search": search, "stages": ["night"]}, "out")
    assert results["status"].tolist() == ["finished"] * 4 + ["stopped"] * 2 + ["finished"] * 2
    assert [result is None for result in searcher.results] == [False, False, True, False]
    assert searcher.results[0] == {"objective": pytest.approx(results["mean_miou"][:2].mean())}


def test_pbt_resumes_and_its_schedule_replays_exactly(config, tmp_path, trials, monkeypatch):
    def raise_after_exploit(queue, state):
        write_specs(queue, state)
        if state.schedule and state.next_step > 108:
            queue.error = FailedError("injected")

    axes = {RATE_KEY: {"log": [1e-4, 0.1]}, "agent.learning_rate": {"log": [1e-4, 0.1]}}
    config = config | {
        "agent": {"name": "heuscm", "decisions_per_update": 2},
        "sweep": axes | {"seed": [0, 1]},
        "search": {"pbt": True, "samples": 3, "intervals": 4, "objective": "oracle"},
    }
    write_specs = TrialQueue.write_specs
    with monkeypatch.context() as patch, pytest.raises(FailedError, match="injected"):
        patch.setattr(TrialQueue, "write_specs", raise_after_exploit)
        sweep(config, "out")
    assert sweep(config, "out")["status"].tolist() == ["finished"] * 6
    sweep(config, "out")
    assert len(trials) == 6
    assert not list(tmp_path.glob("out/*/snapshots/*"))

    runs = read_study(tmp_path / "out").records
    schedules = [run.config.get("setting_schedule", []) for run in runs]
    assert schedules[::2] == schedules[1::2]
    run = max(runs[1::2], key=lambda run: len(run.config.get("setting_schedule", [])))
    assert len(run.config["setting_schedule"]) >= 2
    assert call_cli("train", run.directory.path / "config.yaml", "--out", "replay") == 0
    assert read_model_bytes(tmp_path / "replay") == read_model_bytes(run.directory.path)
    assert json.loads((tmp_path / "replay/results.json").read_text())["iou"] == run.results["iou"]


def test_pbt_replaces_a_diverged_member(config, trials):
    rates = iter([1e-4, 1e-4, 1e30])
    axes = {RATE_KEY: tune.sample_from(lambda: next(rates))}
    scheduler = {
        "name": "ray.tune.schedulers:PopulationBasedTraining",
        "hyperparam_mutations": {RATE_KEY: [2e-4]},
    }
    search = {"pbt": True, "samples": 2, "intervals": 2, "scheduler": scheduler}
    results = sweep(config | {"sweep": axes, "search": search}, "out")
    assert results[["status", RATE_KEY]].values.tolist() == [["finished", 1e-4], ["finished", 1e30]]
