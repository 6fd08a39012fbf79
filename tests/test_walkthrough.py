import json
import re
import shlex
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.data.synthetic.weather import render_weather
from squall.trainers.model import Model
from squall.trainers.models import resize_maps
from squall.tuning.verdict.record import read_verdict
from support import ROOT, call_cli, write_config, write_frames
from videos import make_driving_frames, write_video

TINY_OVERRIDES = {"image_width": 64, "crop": 32, "steps": 4}


def save_tiny_segformer(directory, names):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
    config = SegformerConfig(id2label=dict(enumerate(names)), decoder_hidden_size=8, **sizes)
    SegformerForSemanticSegmentation(config).save_pretrained(directory)


def submit_tasks_as_class(class_name):
    """Write Label Studio's export after a person has assigned every region to `class_name`."""
    tasks = json.loads(Path("selection/import/round-1/label-studio-tasks.json").read_text())
    for task in tasks:
        task["annotations"] = task.pop("predictions")
        for region in task["annotations"][0]["result"]:
            region["value"]["brushlabels"] = [class_name]
    Path("corrected.json").write_text(json.dumps(tasks))


@pytest.mark.slow
def test_walkthrough_commands_run_as_documented(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/walkthrough.md").read_text("utf-8")
    configs, scripts, (python_code,) = (
        re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)
        for language in ("yaml", "sh", "python")
    )
    names = CLASS_SETS["scenes"].names
    save_tiny_segformer("my-model", names)
    write_frames(tmp_path / "clear", 10, 3)
    fog = [
        render_weather("fog", frame, make_rng(0)) for frame in make_driving_frames(range(0, 30, 3))
    ]
    write_video(tmp_path / "fog.mp4", fog, rate=4)
    Image.fromarray(fog[0]).save("street.png")
    write_config(tmp_path / "my.yaml", yaml.safe_load(configs[0]) | TINY_OVERRIDES)
    (tmp_path / "labelled.yaml").write_text(configs[1])

    for command in "".join(scripts).splitlines():
        assert call_cli(*shlex.split(command)[1:]) == 0, command
        if command.startswith("squall select"):
            submit_tasks_as_class("sky")
    exec(python_code, namespace := {})

    model = Model.load("runs/fog-labelled", precision="float32")
    sky_logits = [
        Model.load(run).predictor.compute_logits(fog[0]).log_softmax(1)[:, names.index("sky")]
        for run in ("runs/fog", "runs/fog-labelled")
    ]
    assert sky_logits[1].mean() > sky_logits[0].mean()
    assert (model.class_set.names, model.weathers) == (names, ("fog",))
    (verdict,) = read_verdict(tmp_path / "runs/fog").weathers
    assert verdict.drift > 0
    assert all((tmp_path / "runs/fog" / sheet.file).is_file() for sheet in verdict.sheets)
    with av.open("predictions/overlays/fog.mp4") as video:
        assert len(list(video.decode(video=0))) == len(fog)
    (logits,) = namespace["session"].run(["logits"], {"image": fog[0]})
    expected = resize_maps(model.predictor.compute_logits(fog[0]), fog[0].shape[:2]).numpy()
    np.testing.assert_allclose(logits.squeeze(), expected.squeeze(), atol=1e-4)
    assert (namespace["labels"] == model.segment("street.png")).mean() > 0.99

    assert call_cli("eval", "runs/fog", "--images", "fog.mp4", "--out", "again") == 0
    assert read_verdict(tmp_path / "again").weathers[0].classes == verdict.classes
