import numpy as np
import pytest
import torch
from PIL import Image

from squall.trainers.data.dataset import compute_data_fingerprints, open_data
from squall.trainers.model import Model
from support import TINY, call_cli, make_tiny_config, write_config, write_frames


def test_target_named_like_a_val_split_has_separate_frames_and_fingerprints():
    config = make_tiny_config(
        targets=[
            {"name": "n", "scenes": 1, "offset": 10, "val": {"scenes": 2, "offset": 20}},
            {"name": "n (val)", "scenes": 3, "offset": 30},
        ]
    )
    training, scoring = open_data(config)
    frame_counts = {name: len(frames) for name, frames in training.targets.items()}
    assert frame_counts == {"n": 1, "n (val)": 3}
    assert training.targets["n (val)"][0].label is None
    assert list(scoring.targets) == ["n"] and len(scoring.targets["n"]) == 2
    assert list(map(str, compute_data_fingerprints(config))) == [
        "images of source",
        "images of source (val)",
        "images of target n",
        "images of target n (val) (train)",
        "images of target n (val)",
    ]


def write_high_depth_frames(directory, first_index, peak):
    """Write one labelled frame whose image is 16-bit noise with values up to `peak`."""
    split = write_frames(directory, first_index, 1)
    path = directory / f"images/{first_index}.png"
    shape = np.asarray(Image.open(path)).shape[:2]
    pixels = np.random.default_rng(first_index).integers(peak + 1, size=shape, dtype=np.uint16)
    Image.fromarray(pixels).save(path)
    return split


@pytest.mark.parametrize(
    ("source_peak", "target_peak", "expected_mean"),
    [(4095, 1023, 32), (4095, 255, 8), (65535, 4095, 128), (4095, 65535, 128)],
)
def test_dark_target_inherits_white_level_only_from_similar_source(
    tmp_path, source_peak, target_peak, expected_mean
):
    source = write_high_depth_frames(tmp_path / "source", 0, source_peak)
    target = {"name": "t", **write_high_depth_frames(tmp_path / "target", 1, target_peak)}
    training, _ = open_data(make_tiny_config(source=source, targets=[target]))
    assert training.source[0].image.mean() == pytest.approx(128, rel=0.1)
    assert training.targets["t"][0].image.mean() == pytest.approx(expected_mean, rel=0.1)


def test_model_applies_its_white_level_to_a_dark_frame(tmp_path):
    source = write_high_depth_frames(tmp_path / "source", 0, 4095)
    dark = write_high_depth_frames(tmp_path / "dark", 2, 1023)
    target = {"name": "t", **write_high_depth_frames(tmp_path / "target", 1, 4095), "val": dark}
    changes = {"source": source, "targets": [target], "source_steps": 1, "steps": 2}
    run = tmp_path / "run"
    assert call_cli("train", write_config(tmp_path / "c.yaml", TINY | changes), "--out", run) == 0
    model = Model.load(run)
    assert model.white_levels == (4095,)

    dark_path, input_means = tmp_path / "dark/images/2.png", []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: (
            input_means.append(255 * inputs[0].mean().item())
            if type(module) is type(model.network)
            else None
        )
    )
    with hook:
        for command in (
            lambda: model.segment(dark_path),
            lambda: model.segment(Image.open(dark_path)),
            lambda: call_cli("predict", run, dark_path, "--out", tmp_path / "predictions"),
            lambda: call_cli("eval", run, "--images", dark["images"], "--labels", dark["labels"]),
        ):
            input_means.clear()
            command()
            assert input_means and input_means == pytest.approx([32] * len(input_means), rel=0.1)

    targets = [{"name": "dark", "images": dark["images"], "val": dark}]
    config = make_tiny_config(start=str(run), source=None, source_steps=0, targets=targets)
    training, scoring = open_data(config)
    for frames in (training.targets["dark"], scoring.targets["dark"]):
        assert frames[0].image.mean() == pytest.approx(32, rel=0.1)
