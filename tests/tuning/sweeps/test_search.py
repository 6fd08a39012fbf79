"""Search spaces, planning and rungs, which need no Ray instance."""

import numpy as np
import pytest
from ray import tune

from squall.trainers.core.errors import InputError
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.storage.sweep_directory import SweepDirectory
from squall.tuning.sweeps.plan import SweepPlan
from squall.tuning.sweeps.resources import compute_worker_bundle
from squall.tuning.sweeps.rungs import compute_rungs
from squall.tuning.sweeps.search import SearchSettings
from squall.tuning.sweeps.searcher import SweepSearcher
from squall.tuning.sweeps.space import contains_sample, draw_random_sample, parse_domain
from squall.tuning.sweeps.sweep_runs import SweepRuns
from squall.tuning.sweeps.trial_queue import TrialQueue
from squall.tuning.sweeps.trial_spec import SweepContext
from squall.tuning.sweeps.tuner import build_scheduler
from support import TINY, make_tiny_config

RATE_KEY = "optimizer.learning_rate"
RATES = {RATE_KEY: {"log": [1e-5, 1e-2]}}
AXES = {"a": {"log": [1e-4, 1]}, "b": {"integer": [2, 4]}, "c": {"uniform": [-1, 1]}}
RANGES = {key: parse_domain(key, axis) for key, axis in AXES.items()}
PBT = "ray.tune.schedulers:PopulationBasedTraining"


def build_queue(directory, sweep, **search):
    plan = SweepPlan(load_raw_config(TINY | {"sweep": sweep, "search": search}))
    context = SweepContext(directory, directory, plan.search.objective, None, plan.search.pbt)
    return TrialQueue(SweepRuns(plan, SweepDirectory(directory)), context)


def list_waiting_trials(queue):
    return [state.name for state in queue.waiting]


def test_random_samples_cover_their_ranges():
    samples = [draw_random_sample(RANGES, 0, index) for index in range(500)]
    a, b, c = np.array([list(sample.values()) for sample in samples]).T
    assert np.log10(a).mean() == pytest.approx(-2, abs=0.15)
    assert set(b) == {2, 3, 4}
    assert (c.min(), c.max()) == pytest.approx((-1, 1), abs=0.05)
    assert all(contains_sample(RANGES, sample) for sample in samples)
    assert not contains_sample(RANGES, samples[0] | {"b": 5})


def test_random_samples_equal_those_of_format_2():
    samples = [tuple(draw_random_sample(RANGES, 0, index).values()) for index in range(4)]
    assert samples == [
        (0.1559, 3, -0.9739),
        (0.326, 4, 0.9261),
        (0.3649, 3, -0.2479),
        (0.009188, 3, -0.3936),
    ]


def test_samples_run_with_every_seed_and_are_stable_when_extended(tmp_path):
    queues = (build_queue(tmp_path, RATES | {"seed": [0, 1]}, samples=count) for count in (3, 5))
    few, more = (list(queue.runs.runs) for queue in queues)
    assert (len(few), len(more), more[:6]) == (6, 10, few)


def test_tune_domains_are_sampled_and_stored_as_text(tmp_path):
    sweep = {
        RATE_KEY: tune.loguniform(1e-5, 1e-2),
        "agent": tune.choice(["rare", "hardest", "random"]),
        "steps": tune.qrandint(4, 8, 2),
        "state_decay": tune.sample_from(lambda config: config["steps"] / 10),
    }
    runs = build_queue(tmp_path, sweep, samples=20).runs
    configs = [run.config for run in runs.runs.values()]
    assert {(c.steps, c.state_decay) for c in configs} == {(4, 0.4), (6, 0.6), (8, 0.8)}
    assert len({run.config.agent.name for run in runs.plan.boundary_runs}) == 3
    assert runs.directory.manifest.sweep["agent"] == "<Categorical object>"


def draw_until_blocked(searcher):
    while searcher.runs.remaining_sample_count and searcher._draw_sample():
        pass
    return list_waiting_trials(searcher.queue)


def test_optuna_with_unlimited_slots_waits_for_results_and_converges(tmp_path, monkeypatch):
    def compute_objective(runs, names):
        return -abs(runs.runs[names[0]].config.state_decay - 0.8)

    monkeypatch.setattr(SweepRuns, "read_objective", compute_objective)
    sweep = {"state_decay": {"uniform": [0, 0.99]}}
    queue = build_queue(tmp_path, sweep, algorithm="optuna", samples=32)
    searcher, batch_sizes = SweepSearcher(queue), []
    while names := draw_until_blocked(searcher):
        batch_sizes.append(len(names))
        queue.waiting.clear()
        queue.queued_names.clear()
    assert batch_sizes[:2] == [5, 5] and len(batch_sizes) == 4
    errors = [abs(sample["state_decay"] - 0.8) for sample in queue.runs.directory.manifest.samples]
    # The median error of a random sample is 0.3.
    assert np.median(errors[10:]) < 0.15


@pytest.mark.parametrize("algorithm", ["optuna", "ray.tune.search.optuna:OptunaSearch"])
def test_samples_persist_across_drivers_and_are_not_repeated(tmp_path, algorithm):
    first = draw_until_blocked(SweepSearcher(build_queue(tmp_path, RATES, algorithm=algorithm)))
    searcher = SweepSearcher(queue := build_queue(tmp_path, RATES, algorithm=algorithm))
    assert draw_until_blocked(searcher) == first
    queue.queued_names.clear()
    names = draw_until_blocked(searcher)
    assert len(first) < len(set(names)) == len(queue.runs.directory.manifest.samples)


def test_runs_with_different_source_weights_start_first(tmp_path):
    queue = build_queue(tmp_path, {"seed": [0, 1], "agent": ["none", "rare"]})
    assert list_waiting_trials(queue)[:2] == ["seed=0,agent=none", "seed=1,agent=none"]


def test_run_names_are_unique_and_safe_as_directory_names(tmp_path):
    names = build_queue(tmp_path, {"targets.0.name": ["../a b", "../a/b", "../A b"]}).runs.runs
    assert len({name.casefold() for name in names}) == 3
    assert not any("/" in name or " " in name for name in names)


@pytest.mark.parametrize(
    ("sweep", "search", "message"),
    [
        ({RATE_KEY: {"log": [0, 1]}}, {}, "greater than 0"),
        ({RATE_KEY: {"uniform": [-1, 1]}}, {}, "learning_rate: Input should be greater than 0"),
        ({RATE_KEY: {"log": [1, 2], "base": 2}}, {}, "unknown key 'base'"),
        ({}, {"objective": "miou"}, "search.objective"),
        ({"callbacks": [[{"name": "wandb", "api_key": "secret"}]]}, {}, "cannot be swept"),
        ({RATE_KEY: {"log": [1, 2], "uniform": [1, 2]}}, {}, "a range is one of"),
        ({}, {"objective": "labelled"}, "needs a `labelled` for the first stage"),
        (RATES, {"algorithm": "optna"}, "search.algorithm: .* did you mean 'optuna'"),
        (RATES, {"algorithm": "pathlib:Path"}, "not a subclass of Searcher"),
        (RATES, {"algorithm": {"name": "optuna", "colour": 1}}, "search.algorithm: TypeError"),
        (RATES, {"scheduler": tune.schedulers.ASHAScheduler(metric="mean_miou")}, "omit `metric`"),
        (RATES, {"scheduler": {"name": "ray.tune.schedulers:ASHAScheduler", "max_t": 0}}, "Max"),
        (RATES, {"asha": True, "pbt": True}, "cannot be combined"),
        (RATES, {"pbt": True, "algorithm": "optuna"}, "remove `algorithm`"),
        (RATES, {"pbt": True, "scheduler": {"name": PBT, "synch": "false"}}, "synch=True"),
        (RATES | {"agent": ["none", "rare"]}, {"pbt": True}, "no list other than `seed`"),
        ({"steps": {"integer": [2, 4]}}, {"pbt": True}, "steps cannot change during a run"),
        ({"optimizer.weight_decay": {"uniform": [0, 1]}}, {"pbt": True}, "exactly 0"),
    ],
)
def test_invalid_search_settings_are_reported(tmp_path, sweep, search, message):
    with pytest.raises(InputError, match=message):
        queue = build_queue(tmp_path, sweep, **search)
        SweepSearcher(queue), build_scheduler(queue)


def compute_tiny_rungs(search, seeds=(0,), **changes):
    configs = [make_tiny_config(**{"steps": 20} | changes, seed=seed) for seed in seeds]
    return compute_rungs(configs, SearchSettings(**search))


def test_rung_names_match_only_for_the_same_seeds_stage_and_step():
    rungs = compute_tiny_rungs({"asha": True})
    assert rungs == [
        (12, 1, "seed 0, night, step 6 of 20"),
        (16, 2, "seed 0, night, step 10 of 20"),
        (26, 4, "seed 0, night, step 20 of 20"),
    ]
    assert compute_tiny_rungs({"asha": True}, agent="rare") == rungs
    for changes in ({"stages": ["fog", "night"]}, {"seeds": (0, 1)}, {"steps": 40}):
        other_rungs = compute_tiny_rungs({"asha": True}, **changes)
        assert not {rung.name for rung in other_rungs} & {rung.name for rung in rungs}


@pytest.mark.parametrize(
    ("search", "steps"),
    [
        ({"asha": True, "reduction": 3}, [20]),
        ({"asha": True, "reduction": 10}, [10]),
        ({"pbt": True, "intervals": 4}, [16, 26, 36]),
        ({"pbt": True, "intervals": 100}, [*range(8, 46, 2)]),
    ],
)
def test_rungs_are_distinct_decision_steps_before_the_end(search, steps):
    assert [rung.step for rung in compute_tiny_rungs(search)] == steps


@pytest.mark.parametrize(
    ("requested", "node", "run_count", "expected"),
    [
        ({}, {"CPU": 8}, 20, (1, 0)),
        ({}, {"CPU": 8}, 2, (4, 0)),
        ({}, {"CPU": 32, "GPU": 4}, 20, (8, 1)),
        ({"gpus": 0.5}, {"CPU": 32, "GPU": 4}, 20, (4, 0.5)),
        ({"cpus": 3, "gpus": 0}, {"CPU": 32, "GPU": 4}, 20, (3, 0)),
    ],
)
def test_default_bundle_divides_the_node(requested, node, run_count, expected):
    bundle = compute_worker_bundle(
        make_tiny_config(resources=requested, device="auto"),
        [{}, node],
        run_count,
        can_autoscale=False,
    )
    assert (bundle["CPU"], bundle["GPU"]) == expected


@pytest.mark.parametrize("requested", [{"resources": {"gpus": 0.5}}, {"device": "cuda"}])
def test_missing_gpu_is_rejected_unless_autoscaling(requested):
    config = make_tiny_config(**{"device": "auto"} | requested)
    with pytest.raises(InputError, match="0 GPUs"):
        compute_worker_bundle(config, [{"CPU": 4}], 1, can_autoscale=False)
    assert compute_worker_bundle(config, [{"CPU": 4}], 1, can_autoscale=True)["GPU"] > 0
