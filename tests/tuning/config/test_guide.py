"""Resolution of a `guide` mapping."""

import shutil

import pytest
import yaml

from squall.trainers.core.errors import InputError
from squall.trainers.model import Model
from squall.tuning.config import load_config
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.sweeps.plan import SweepPlan
from support import TINY, call_cli, write_config, write_frames

GUIDED = TINY | {"guide": {"model": {"channels": 8}}}
HAIL = {"name": "hail", "scenes": 2, "offset": 30}


@pytest.mark.parametrize(
    ("axes", "guide_count"),
    [
        ({"agent": ["none", "rare", "heuscm"]}, 1),
        ({"agent.name": ["none", "heuscm"], "agent.alpha": [0, 4]}, 1),
        ({"method": ["dacs", "mic"], "retention": ["none", "squall"], "steps": [2, 4]}, 1),
        ({"model.channels": [2, 4], "optimizer.learning_rate": {"log": [0.01, 0.1]}}, 1),
        ({"agent": ["none", "rare"], "seed": [0, 1]}, 2),
        ({"agent": ["none", "rare"], "guide.steps": [2, 4, 6]}, 3),
        ({"agent": ["none", "rare"], "stages": [["fog"], ["night"]]}, 2),
    ],
)
def test_runs_share_guide_unless_data_seed_or_guide_is_swept(axes, guide_count):
    configs = [
        run.config for run in SweepPlan(load_raw_config(GUIDED | {"sweep": axes})).boundary_runs
    ]
    assert len(configs) > guide_count
    assert len({config.guide.model_dump_json() for config in configs}) == guide_count
    assert all(config.guide.schedule == config.schedule for config in configs)


def test_guide_follows_targets_of_run_instead_of_dump_or_base(tmp_path):
    dump = load_config(GUIDED).model_dump(mode="json")
    path = write_config(tmp_path / "config.yaml", dump)
    for source in (
        {"base": path, "targets": [HAIL]},
        dump | {"targets": [HAIL]},
        TINY | {"targets": [HAIL], "guide": {"base": path, "guide": None}},
    ):
        config = load_config(source)
        assert (config.guide.targets, config.guide.schedule) == (config.targets, (("hail",),))
    moved = load_config(path, ["targets.fog.offset=50", "seed=3"])
    assert (moved.guide.targets, moved.guide.seed) == (moved.targets, 3)


def test_guide_may_have_other_stages_and_target_settings():
    config = load_config(GUIDED, ["guide.stages=[[night, fog]]", "guide.targets.fog.steps=9"])
    assert (config.guide.stage_steps, config.stage_steps) == ((9,), (6, 6))
    assert load_config(config) == config


def test_error_names_guide_only_for_guide_keys():
    with pytest.raises(InputError, match=r"^steps: "):
        load_config(GUIDED, ["steps=0"])
    with pytest.raises(InputError, match=r"^guide: steps: "):
        load_config(GUIDED, ["guide.steps=0"])


def test_guided_run_extends_to_new_target_without_old_images(tmp_path):
    night = {"name": "night", "images": write_frames(tmp_path / "night", 10, 2)["images"]}
    short_run = {"source_steps": 1, "steps": 2, "method": "dacs", "retention": "squall"}
    first, second = tmp_path / "first", tmp_path / "second"
    path = write_config(tmp_path / "first.yaml", GUIDED | short_run | {"targets": [night]})
    assert call_cli("train", path, "--out", first) == 0
    shutil.rmtree(tmp_path / "night")

    extension = {"base": "first/config.yaml", "start": "first", "targets": [HAIL]}
    assert call_cli("train", write_config(tmp_path / "next.yaml", extension), "--out", second) == 0
    assert Model.load(second).weathers == ("night", "hail")
    assert Model.load(second / "guide").weathers == ("hail",)
    assert yaml.safe_load((second / "config.yaml").read_text())["guide"]["model"]["channels"] == 8
