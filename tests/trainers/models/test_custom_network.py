"""The custom network of docs/networks.md, and the settings tables of that page."""

import re
import sys

import pytest
import yaml

from squall.trainers.core.errors import InputError
from squall.trainers.model import Model
from squall.trainers.models import MODELS
from support import ROOT, TINY, call_cli, write_config, write_frames

PAGE = (ROOT / "docs/networks.md").read_text("utf-8")
CLASS_NAME = "my_network:TwoScale"
SHORT_RUN = TINY | {"targets": TINY["targets"][:1], "source_steps": 2, "steps": 2}


@pytest.fixture
def train_with(tmp_path, monkeypatch):
    """Write the page's module, and return a function that trains and returns the exit code."""
    (tmp_path / "my_network.py").write_text(re.search("```python\n(.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda out, **changes: call_cli(
        "train", write_config(tmp_path / "config.yaml", SHORT_RUN | changes), "--out", out
    )
    sys.modules.pop("my_network", None)


def test_documented_network_trains_and_loads_only_when_named(train_with, tmp_path):
    assert train_with("run", model={"name": CLASS_NAME, "channels": 6}) == 0
    with pytest.raises(InputError, match=f"--set model={CLASS_NAME}"):
        Model.load("run")
    images = write_frames(tmp_path / "frames", 0, 1)["images"]
    assert call_cli("predict", "run", images, "--set", f"model={CLASS_NAME}", "--out", "out") == 0
    assert (tmp_path / "out/labels/0.png").is_file()


def test_guide_of_a_custom_class_loads_after_training_or_when_named(train_with, capsys):
    assert train_with("first", guide={"model": CLASS_NAME}) == 0
    assert train_with("second", guide="first/guide") == 2
    assert f"--set guide_model={CLASS_NAME}" in capsys.readouterr().err
    assert train_with("third", guide="first/guide", guide_model=CLASS_NAME) == 0


def test_documented_defaults_match_the_settings():
    documented, name = {}, None
    for first_cell, key, default in re.findall(r"^\|(.*?)\|.*?\| `(\w+)` \| (.*?) \|", PAGE, re.M):
        name = first_cell.strip(" `").replace("Any timm name", "resnet18") or name
        documented.setdefault(name, {})[key] = yaml.safe_load(default)
    # The settings of a mask classifier come from its checkpoint, and have their own table.
    for name in {*MODELS.entries, "resnet18"} - {"mask-classifier"}:
        defaults = MODELS.parse_settings(name).model_dump(mode="json")
        if "network" in defaults:
            defaults["network"] = defaults["network"]["name"]
        assert documented[name].items() <= defaults.items()
        assert defaults.keys() - documented[name].keys() <= {
            "name",
            "pretrained",
            "weights",
            "mean",
            "std",
        }
