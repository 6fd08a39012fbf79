"""Config values that are derived from `start`, and the fingerprints of weights files."""

import shutil

import pytest
import timm
import torch
import yaml

from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from squall.trainers.model import Model
from squall.trainers.training.networks import build_network, clear_model_cache
from squall.tuning.config import load_config
from squall.tuning.run.source_training import load_or_train_source_network
from support import ROOT, TINY, call_cli, make_tiny_config, write_config

START = ROOT / "tests/fixtures/format-1/finished"
CONTINUATION = {
    "start": str(START),
    "source": TINY["source"],
    "targets": [{"name": "snow", "weather": "snow", "scenes": 2}],
    "method": "dacs",
    "crop": 32,
    "steps": 2,
}


def test_start_supplies_network_width_classes_and_experts(tmp_path, monkeypatch):
    clear_model_cache()
    load, loaded_uris = Model.load, []

    def record_load(uri, *args, **kwargs):
        loaded_uris.append(str(uri))
        return load(uri, *args, **kwargs)

    monkeypatch.setattr(Model, "load", record_load)
    run = tmp_path / "run"
    assert call_cli("train", write_config(tmp_path / "next.yaml", CONTINUATION), "--out", run) == 0
    assert loaded_uris.count(str(START)) == 1
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert stored["model"] == {"name": "tiny", "channels": 2}
    assert (stored["image_width"], stored["classes"], stored["source_steps"]) == (64, "scenes", 0)
    assert load(run).weathers == ("night", "fog", "snow")
    assert load(run / "unadapted.safetensors").weathers == ("night", "fog")


def test_start_width_overrides_preset_but_not_user_config():
    assert load_config(CONTINUATION | {"base": "small"}).image_width == 64
    assert load_config(CONTINUATION | {"base": "small"}, ["image_width=96"]).image_width == 96


def test_retention_that_would_drop_experts_is_rejected(tmp_path, capsys):
    config = write_config(tmp_path / "next.yaml", CONTINUATION | {"retention": "paper"})
    assert call_cli("train", config, "--out", tmp_path / "run") == 2
    assert "has experts for night, fog" in capsys.readouterr().err


def test_new_classes_are_trained_on_source(tree, tmp_path):
    start = tmp_path / "start.safetensors"
    Model(build_network(make_tiny_config(), False), "scenes", 64).save(start)
    tree |= {"start": str(start), "classes": [*tree["classes"], "tram"], "steps": 2}
    config = load_config(tree)
    assert (config.new_classes, config.source_steps) == (("tram",), 6)
    assert call_cli("train", write_config(tmp_path / "a.yaml", tree), "--out", tmp_path / "a") == 0
    assert Model.load(tmp_path / "a").class_set.names[-1] == "tram"
    with pytest.raises(InputError, match="model lacks tram"):
        load_config(tree | {"source": None})


def test_dump_as_base_derives_values_from_start_again():
    adapted = load_config(CONTINUATION | {"source": None})
    assert (adapted.source_steps, adapted.source_free) == (0, True)
    assert load_config(adapted) == load_config(adapted.model_dump()) == adapted
    assert load_config(adapted, ["source={scenes: 2}"]).source_free is False

    classes = [*adapted.class_set.names, "tram"]
    changes = {"classes": classes, "source": {"images": "/images", "labels": "/labels"}}
    extended = load_config(adapted.model_dump() | changes)
    assert (extended.new_classes, extended.source_steps) == (("tram",), 1200)
    assert load_config(extended) == extended


def test_source_cache_key_depends_on_weights_content_not_path(tmp_path):
    def is_trained(weights):
        model = {"name": "test_resnet", "weights": str(weights), "decoder_width": 8}
        config, steps = make_tiny_config(model=model, source_steps=1), []
        data, _ = open_data(config, tmp_path / "frames")
        load_or_train_source_network(
            config, data, tmp_path / "cache", lambda step, _: steps.append(step)
        )
        return bool(steps)

    def write_weights():
        torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "a.pth")

    write_weights()
    assert is_trained(tmp_path / "a.pth")
    assert not is_trained(shutil.copy(tmp_path / "a.pth", tmp_path / "b.pth"))
    write_weights()
    assert is_trained(tmp_path / "a.pth")
