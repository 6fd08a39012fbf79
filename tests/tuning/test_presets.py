import pytest

from public_trees import write_public_datasets
from squall.tuning.config.bases import PRESETS
from squall.tuning.config.merge import merge_configs
from squall.tuning.config.resolver import load_raw_config
from squall.tuning.run.train import train_run
from squall.tuning.sweeps.plan import SweepPlan

PAPER_PRESETS = [name for name in PRESETS if name.startswith(("acdc", "dark-zurich"))]
USER_DATA = [
    "classes=camvid",
    "source={images: a, labels: b}",
    "targets=[{name: t, images: c, labels: d, val: {images: e, labels: f}}]",
]


@pytest.mark.parametrize("name", PRESETS)
def test_preset_resolves_given_only_data(name):
    is_generated = name.startswith(("demo", "practice-scenes"))
    has_data = name in PAPER_PRESETS or name.startswith(
        ("camvid4", "dawn3", "bdd3", "msrs", "practice-near", "practice-far")
    )
    overrides = ["data_root=/data"] if has_data else [] if is_generated else USER_DATA
    if name == "camvid4-controls":
        overrides.append("agent.rankings=/runs/agents")
    assert SweepPlan(load_raw_config(name, overrides)).boundary_runs


def shrink_config(raw_config):
    """Select the smallest variant of the same architecture, without downloads."""
    is_hrda = raw_config["model"]["name"] == "hrda"
    network = raw_config["model"]["network"] if is_hrda else raw_config["model"]
    variant = {"size": "b0"} if network["name"] == "daformer" else {"backbone": "resnet10t"}
    network = network | variant | {"pretrained": False}
    changes = {"model": {"network": network, "detail": 32} if is_hrda else network}
    sizes = {"image_width": 96, "source.image_width": 96, "crop": 64, "steps": 2}
    schedule = {
        "source_steps": min(2, int(raw_config["source_steps"])),
        "method.ignored_rows": [1, 2],
    }
    return merge_configs(raw_config, changes | sizes | schedule)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER_PRESETS)
def test_paper_preset_trains_on_public_dataset_layout(tmp_path, name):
    raw_config = load_raw_config(name, [f"data_root={write_public_datasets(tmp_path / 'data')}"])
    config = SweepPlan(shrink_config(raw_config)).boundary_runs[-1].config
    results = train_run(config, tmp_path / "run")
    assert len(results["miou"]) == len(config.schedule) + 1
    assert all(score is not None for score in results["miou"][-1])
