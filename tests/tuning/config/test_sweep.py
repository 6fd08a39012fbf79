"""Sweep axes: expansion into runs, and the interaction with keys that a later layer sets."""

import pytest

from squall.trainers.core.errors import InputError
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.sweeps.plan import SweepPlan
from support import TINY


def plan_runs(axes, *overrides):
    plan = SweepPlan(load_raw_config(TINY | {"sweep": axes}, overrides))
    return {run.directory_name: run.config for run in plan.expand_runs(*plan.draw_random_samples())}


def test_sweep_has_one_run_per_combination():
    runs = plan_runs({"agent": ["rare", "heuscm"], "optimizer.learning_rate": ["1e-3", 0.1]})
    assert len(runs) == 4
    config = runs["agent=heuscm,optimizer.learning_rate=1e-3"]
    assert (config.agent.name, config.optimizer.learning_rate) == ("heuscm", 0.001)


def test_equivalent_combinations_are_deduplicated():
    axes = {"method": ["source-only", "mic"], "agent": ["rare", "heuscm"], "agent.alpha": [0, 4]}
    assert list(plan_runs(axes)) == [
        "method=source-only,agent=none",
        "method=mic,agent=rare",
        "method=mic,agent=heuscm,agent.alpha=0",
        "method=mic,agent=heuscm,agent.alpha=4",
    ]


def test_override_removes_or_replaces_axis():
    runs = plan_runs({"agent": ["rare"], "seed": [0, 1]}, "seed=5", "sweep.agent=[none, random]")
    assert {name: run.seed for name, run in runs.items()} == {"agent=none": 5, "agent=random": 5}
    assert list(plan_runs({"agent": ["rare"]}, "sweep.agent.name=[random]")) == [
        "agent.name=random"
    ]


def test_dotted_agent_name_applies_to_every_run_of_preset():
    runs = SweepPlan(load_raw_config("demo", ["agent.name=rare"])).boundary_runs
    assert {run.config.agent.name for run in runs} == {"rare"}


def test_override_below_swept_section_applies_to_every_run():
    axis = [{"learning_rate": 0.1, "power": 1}, {"learning_rate": 0.2, "power": 2}]
    runs = plan_runs({"optimizer": axis}, "optimizer.learning_rate=0.5").values()
    assert [(run.optimizer.learning_rate, run.optimizer.power) for run in runs] == [
        (0.5, 1),
        (0.5, 2),
    ]

    runs = plan_runs({"source": [{"scenes": 3}, {"scenes": 4}]}, "source.every=2").values()
    assert [(run.source.scenes, run.source.every) for run in runs] == [(3, 2), (4, 2)]


def test_override_above_swept_key_removes_axis_only_if_replaced():
    assert list(plan_runs({"guide.steps": [1, 2]}, "guide=null")) == ["run"]
    assert len(plan_runs({"agent.alpha": [1, 2]}, "agent=heuscm")) == 2
    assert len(plan_runs({"optimizer.power": [1, 2]}, "optimizer={warmup: 0}")) == 2


def test_override_removes_range():
    runs = plan_runs({"optimizer": {"power": {"uniform": [1, 2]}}}, "optimizer={power: 3}")
    assert [run.optimizer.power for run in runs.values()] == [3]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"sede": [0]}, "did you mean 'seed'"),
        ({"seed": 0}, "expected a list"),
        ({"agent": ["none", "heuscn"]}, "unknown agent 'heuscn'"),
        ({"agent.alpha": [1]}, "no agent in this sweep has"),
        ({"seed": list(range(200)), "steps": list(range(200))}, "40,000 runs"),
    ],
)
def test_invalid_sweep_error_names_cause(axes, message):
    with pytest.raises(InputError, match=message):
        plan_runs(axes)
