"""`squall select`: its files, later rounds, and the way back through `labelled`."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from squall.trainers.data.sources.video import read_video
from squall.trainers.model import Model
from squall.tuning import select
from support import ROOT, TINY, call_cli, make_tiny_config, write_frames
from videos import make_driving_frames, write_video

MODEL = ROOT / "tests/fixtures/format-2/finished/model.safetensors"


@pytest.fixture(autouse=True)
def write_candidates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_frames(Path("fog"), 10, 9, "fog")


def read_pixels(path):
    return np.asarray(Image.open(path))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).glob("*/*/*")}


def test_round_has_the_frames_and_the_predictions():
    assert call_cli("select", MODEL, "fog/images", "--count", 3, "--out", "out") == 0
    table, model = pd.read_csv("out/selection.csv"), Model.load(MODEL)
    assert table["rank"].tolist() == [1, 2, 3] and table["source"].is_unique
    for image, source in zip(table["image"], table["source"], strict=True):
        assert (read_pixels(f"out/{image}") == read_pixels(f"fog/images/{source}")).all()
        labels = read_pixels(f"out/{image.replace('images', 'model-labels')}")
        assert (labels == model.segment(f"out/{image}")).all()
    interface = ElementTree.parse("out/import/round-1/label-studio-interface.xml")
    cvat_labels = json.loads(Path("out/import/round-1/cvat-labels.json").read_text())
    assert tuple(label.get("value") for label in interface.iter("Label")) == model.class_set.names
    assert tuple(label["name"] for label in cvat_labels) == model.class_set.names


def test_later_rounds_add_other_frames_and_keep_corrections():
    shutil.copy("fog/images/11.png", "fog/images/copy.png")
    first = select(MODEL, "fog/images", 3, "out")
    Image.new("L", (64, 32), 2).save(next(Path("out/model-labels/round-1").iterdir()))
    files = read_files("out")
    second, third = (select(MODEL, "fog/images", count, "out") for count in (2, 10))
    assert files.items() < read_files("out").items()
    table = pd.read_csv("out/selection.csv")
    assert table["image"].tolist() == pd.concat([first, second, third])["image"].tolist()
    assert table["round"].tolist() == [1] * 3 + [2] * 2 + [3] * 4
    assert sorted(table["source"]) == [f"{index}.png" for index in range(10, 19)]
    with pytest.raises(InputError, match="every frame is already in"):
        select(MODEL, "fog/images", 1, "out")


def test_video_frames_are_saved_at_full_size_and_not_selected_twice():
    video = write_video(Path("=drive.mp4").resolve(), make_driving_frames(range(0, 24, 3)), rate=2)
    rows = pd.concat([select(MODEL, video, 4) for _ in range(2)])
    (directory,) = Path("selections").iterdir()
    assert sorted(rows["frame"]) == list(range(1, 9))
    frames = [np.asarray(frame.to_image()) for frame in read_video(video)]
    for image, number in zip(rows["image"], rows["frame"], strict=True):
        assert (read_pixels(directory / image) == frames[number - 1]).all()
    assert set(pd.read_csv(directory / "selection.csv")["source"]) == {"'=drive.mp4"}


@pytest.mark.parametrize("tool", ["masks", "cvat", "label-studio"])
def test_exported_labels_are_read_as_labelled_frames(tool):
    rows = select(MODEL, "fog/images", 2, "out")
    labels = {"masks": "out/model-labels", "cvat": "out/import/round-1/cvat-annotations.json"}
    tasks = json.loads(Path("out/import/round-1/label-studio-tasks.json").read_text())
    export = [task | {"annotations": task["predictions"]} for task in tasks]
    Path("export.json").write_text(json.dumps(export))
    labelled = {"images": Path("out/images"), "labels": Path(labels.get(tool, "export.json"))}
    target = {"name": "fog", "images": "fog/images", "labelled": labelled}
    data, _ = open_data(make_tiny_config(targets=[target], source=TINY["source"]))
    frames = data.labelled["fog"].frames
    assert len(frames) == 2
    for index, image in enumerate(rows["image"]):
        expected = read_pixels(f"out/{image.replace('images', 'model-labels')}")
        assert len(np.unique(expected)) > 1 and (frames[index].label == expected).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fog/images", "--out", "fog"), "is not from `select`"),
        (("missing", "--out", "out"), "no such directory"),
        (("fog/images", "--out", "out", "--set", "every=0"), "every"),
    ],
)
def test_invalid_input_writes_no_frame(arguments, message, capsys):
    assert call_cli("select", MODEL, *arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().rglob("round-1"))
