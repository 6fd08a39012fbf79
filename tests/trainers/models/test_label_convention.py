"""Transformers models whose training masks did not contain plain class ids."""

import json

import numpy as np
import pytest
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.trainers.model import Model
from support import TINY, call_cli, write_config, write_frames

NAMES = ["road", "car", "sky"]


def save_model(directory, sidecars, **config_values):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    values = {"id2label": dict(enumerate(NAMES)), "decoder_hidden_size": 8} | config_values
    config = SegformerConfig(hidden_sizes=[8, 8, 10, 8], depths=[1] * 4, **values)
    SegformerForSemanticSegmentation(config).save_pretrained(directory)
    for name, contents in sidecars.items():
        (directory / name).write_text(json.dumps(contents))
    return directory


@pytest.mark.parametrize(
    ("sidecars", "config_values", "expected"),
    [
        ({"preprocessor_config.json": {"do_reduce_labels": False}}, {}, None),
        ({"preprocessor_config.json": {"reduce_labels": True}}, {}, "reduce_labels=true"),
        (
            {"processor_config.json": {"image_processor": {"do_reduce_labels": True}}},
            {},
            "do_reduce_labels=true",
        ),
        ({}, {"id2label": dict(enumerate(NAMES, 1))}, "id2label keys other than 0 to 2"),
        ({}, {"semantic_loss_ignore_index": 0}, "semantic_loss_ignore_index=0"),
        ({}, {"id2label": None, "semantic_loss_ignore_index": 0}, "semantic_loss_ignore_index=0"),
    ],
)
def test_label_convention_is_detected_and_saved(tmp_path, sidecars, config_values, expected):
    Model.load(save_model(tmp_path, sidecars, **config_values)).save(tmp_path / "copy.safetensors")
    assert Model.load(tmp_path / "copy.safetensors").label_convention == expected


@pytest.mark.parametrize("values", [{"image_mean": None}, {"image_std": [1, 1]}])
def test_invalid_processor_setting_is_an_input_error(tmp_path, values):
    with pytest.raises(InputError, match="invalid weights or JSON settings"):
        Model.load(save_model(tmp_path, {"preprocessor_config.json": values}))


def test_masks_need_a_label_map_in_eval_and_train(tmp_path, capsys):
    start = save_model(tmp_path / "model", {"preprocessor_config.json": {"do_reduce_labels": True}})
    split, model = write_frames(tmp_path / "data", 0, 2), Model.load(start, "cpu", "float32")
    for path in (tmp_path / "data/images").iterdir():
        mask = model.segment(path) + np.uint8(1)
        mask[0] = 0
        Image.fromarray(mask).save(tmp_path / "data/labels" / path.name)
    data_options = "--images", split["images"], "--labels", split["labels"]
    assert call_cli("eval", start, *data_options) == 2
    assert "do_reduce_labels" in capsys.readouterr().err
    overrides = "--set", "label_map=reduce-labels", "--set", "precision=float32"
    assert call_cli("eval", start, *data_options, *overrides) == 0
    assert "100.0" in capsys.readouterr().out

    def train_model(val):
        config = {key: TINY[key] for key in ("crop", "device", "resources")}
        target = {"name": "fog", "images": split["images"], "val": val}
        config |= {"start": str(start), "targets": [target], "steps": 1}
        return call_cli(
            "train", write_config(tmp_path / "c.yaml", config), "--out", tmp_path / "run"
        )

    assert train_model(split) == 2
    assert "do_reduce_labels" in capsys.readouterr().err
    assert train_model(split | {"label_map": "reduce-labels"}) == 0
    assert call_cli("eval", tmp_path / "run", *data_options) == 2
