import json
import shutil
import zipfile

import av
import numpy as np
import onnxruntime
import pytest
from PIL import Image

from public_trees import LABEL_IDS, write_acdc
from squall.trainers.model import Model
from squall.trainers.training.networks import build_network
from support import TINY, call_cli, make_tiny_config, write_config, write_frames, write_tiny_dataset


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with a finished run in `run`, and a copy of its model in `copy.safetensors`."""
    root = tmp_path_factory.mktemp("use")
    raw_config = write_tiny_dataset(root / "data") | {"retention": "squall", "source_steps": 40}
    assert (
        call_cli("train", write_config(root / "run.yaml", raw_config), "--out", root / "run") == 0
    )
    shutil.copy(root / "run/model.safetensors", root / "copy.safetensors")
    return root


@pytest.fixture
def cityscapes_model(tmp_path):
    targets = [{"name": "fog", "images": "fog"}]
    source = {"images": "a", "labels": "b"}
    network = build_network(
        make_tiny_config(classes="cityscapes", source=source, targets=targets), False
    )
    network.classifier.weight.data *= 300
    Model(network, "cityscapes", 64).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def read_results(directory, name="results.json"):
    return json.loads((directory / name).read_text())


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.*"))


def test_eval_reproduces_results_from_run_or_directories(root, tmp_path, capsys):
    assert call_cli("eval", root / "run", "--out", tmp_path) == 0
    scores = [domain["miou"] for domain in read_results(tmp_path, "eval.json")["domains"].values()]
    assert scores == read_results(root / "run")["miou"][-1]
    data = ("--images", root / "data/fog-val/images", "--labels", root / "data/fog-val/labels")
    assert call_cli("eval", root / "copy.safetensors", *data, "--out", tmp_path) == 0
    assert read_results(tmp_path, "eval.json")["domains"]["images"]["miou"] == scores[1]
    output = capsys.readouterr().out
    assert all(text in output for text in ("n/a", "classes in the mean", "predicted at 64×"))


def test_iou_matches_cityscapesscripts(cityscapes_model, tmp_path):
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
    from cityscapesscripts.helpers.labels import trainId2label

    data = write_frames(tmp_path / "data", 0, 4)
    label_paths = sorted((tmp_path / "data/labels").iterdir())
    for path in label_paths:
        ids = LABEL_IDS[np.asarray(Image.open(path))]
        ids[:3] = 1
        Image.fromarray(ids).save(path)
    data_options = "--images", data["images"], "--labels", data["labels"]
    label_map_option = "--set", "label_map=cityscapes-ids"
    assert (
        call_cli("eval", cityscapes_model, *data_options, *label_map_option, "--out", tmp_path) == 0
    )
    assert call_cli("predict", cityscapes_model, data["images"], "--out", tmp_path / "out") == 0
    predictions = sorted((tmp_path / "out/labels").iterdir())
    to_label_id = np.array([trainId2label[index].id for index in range(19)], np.uint8)
    for path in predictions:
        Image.fromarray(to_label_id[np.asarray(Image.open(path))]).save(path)
    options = official.args
    options.quiet, options.evalInstLevelScore = True, False
    options.exportFile = str(tmp_path / "official.json")
    official.CSUPPORT = False
    path_lists = ([str(path) for path in paths] for paths in (predictions, label_paths))
    expected = official.evaluateImgLists(*path_lists, options)["classScores"]
    report = read_results(tmp_path, "eval.json")
    actual = dict(zip(report["classes"], report["domains"]["images"]["iou"], strict=True))
    scored = {name: iou for name, iou in actual.items() if iou is not None}
    assert sum(iou > 0 for iou in scored.values()) >= 2
    assert scored == pytest.approx({name: 100 * expected[name] for name in scored})


def test_predict_keeps_names_and_sizes_and_skips_invalid_files(root, tmp_path, capsys):
    images, image = tmp_path / "in", Image.open(root / "data/fog/images/20.png")
    (images / "côté a").mkdir(parents=True)
    image.resize((640, 427)).save(images / "côté a/big.JPG")
    image.resize((9, 7)).convert("L").save(images / "twin.png")
    image.save(images / "twin.jpg")
    (images / "cut.png").write_bytes((images / "twin.png").read_bytes()[:60])
    (images / "._twin.png").write_bytes(b"resource fork")
    for _ in range(2):
        assert call_cli("predict", root / "copy.safetensors", images, "--out", images / "out") == 1
        assert list_files(images / "out/labels") == [
            "côté a/big.png",
            "twin.jpg.png",
            "twin.png.png",
        ]
    assert "cut.png: cannot be read" in capsys.readouterr().err
    assert Image.open(images / "out/overlays/côté a/big.jpg").size == (640, 427)
    written = np.asarray(Image.open(images / "out/labels/côté a/big.png"))
    assert np.array_equal(written, Model.load(root / "run").segment(images / "côté a/big.JPG"))
    assert Image.open(images / "out/labels/twin.png.png").size == (9, 7)


def test_predict_never_overwrites_ground_truth(root, capsys):
    fog = root / "data/fog"
    before = (fog / "labels/20.png").read_bytes()
    assert call_cli("predict", root / "run", fog / "images", "--out", fog) == 2
    assert "was not written by Squall" in capsys.readouterr().err
    assert (fog / "labels/20.png").read_bytes() == before


def test_predict_accepts_video(root, tmp_path):
    with av.open(str(tmp_path / "drive.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", 10, width=64, height=48)
        for _ in range(3):
            video.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), "grey"))))
        video.mux(stream.encode())
    assert call_cli("predict", root / "run", tmp_path / "drive.mp4", "--out", tmp_path / "out") == 0
    assert list_files(tmp_path / "out/labels") == [f"drive/00000{n}.png" for n in (1, 2, 3)]
    (tmp_path / "text.mp4").write_text("no video")
    assert call_cli("predict", root / "run", tmp_path / "text.mp4", "--out", tmp_path / "out") == 1


@pytest.mark.parametrize(("server", "directory_count"), [("acdc", 1), ("dark-zurich", 3)])
def test_submission_contains_only_test_frames(cityscapes_model, tmp_path, server, directory_count):
    write_acdc(tmp_path / "acdc")
    command = "predict", cityscapes_model, tmp_path / "acdc", "--out", tmp_path / "out"
    assert call_cli(*command, "--submission", server) == 2
    assert not list(tmp_path.glob("out/*.zip"))
    for path in tmp_path.glob("acdc/rgb_anon/*/test/*/*.png"):
        Image.new("RGB", (1920, 1080)).save(path)
    assert call_cli(*command, "--submission", server, "--no-overlays") == 0
    with zipfile.ZipFile(tmp_path / f"out/{server}.zip") as archive:
        assert len(archive.namelist()) == 4 * directory_count
        label = Image.open(archive.open("labelTrainIds/GOPR0351_frame_900004_rgb_anon.png"))
        assert (label.mode, label.size) == ("L", (1920, 1080))


def test_onnx_graph_routes_each_image(root, tmp_path):
    images = root / "data/fog/images"
    assert call_cli("export", root / "copy.safetensors", "--images", images, "--out", tmp_path) == 0
    assert str(root.parent).encode() not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    model = Model.load(root / "run", precision="float32")
    for path in (images / "20.png", root / "data/night/images/10.png"):
        labels, _ = session.run(None, {"image": np.asarray(Image.open(path))})
        assert (labels == model.segment(path)).mean() > 0.999


def test_check_prints_summary_and_writes_contact_sheet(tree, tmp_path, capsys):
    tree["targets"][1]["val"] = tree["source"] | {"offset": 3}
    assert (
        call_cli("check", write_config(tmp_path / "c.yaml", tree), "--out", tmp_path / "out") == 0
    )
    output = capsys.readouterr().out
    assert all(text in output for text in ("target night (val)", "road", "whole run", "memory"))
    assert Image.open(tmp_path / "out/contact-sheet.png").height > 900


def test_check_reports_all_invalid_files(tree, tmp_path, capsys):
    invalid_paths = [
        tmp_path / "data" / name for name in ("clear/labels/1.png", "fog/images/21.png")
    ]
    for path in invalid_paths:
        path.write_bytes(path.read_bytes()[:50])
    (tmp_path / "data/night/images/gone.png").symlink_to(tmp_path / "nowhere")
    assert (
        call_cli("check", write_config(tmp_path / "c.yaml", tree), "--out", tmp_path / "out") == 2
    )
    output = capsys.readouterr().err
    assert all(str(path) in output for path in invalid_paths) and "gone.png" in output


@pytest.mark.parametrize("retention", ["squall", "paper"])
def test_start_adds_a_target_without_earlier_images(tmp_path, retention):
    raw_config = write_tiny_dataset(tmp_path / "data") | {"retention": retention}
    assert (
        call_cli("train", write_config(tmp_path / "a.yaml", raw_config), "--out", tmp_path / "a")
        == 0
    )
    for name in ("night", "fog"):
        shutil.rmtree(tmp_path / "data" / name)
    earlier_targets = [
        {"name": target["name"], "val": target["val"]} for target in raw_config["targets"]
    ]
    snow = {"name": "snow", "images": write_frames(tmp_path / "snow", 50, 3, "snow")["images"]}
    extension = {"base": "a/config.yaml", "start": "a", "targets": [*earlier_targets, snow]}
    assert (
        call_cli("train", write_config(tmp_path / "b.yaml", extension), "--out", tmp_path / "b")
        == 0
    )
    first, second = read_results(tmp_path / "a"), read_results(tmp_path / "b")
    assert second["miou"][0] == [*first["miou"][-1], None]
    drops = np.subtract(second["miou"][0][:2], second["miou"][1][:2])
    assert second["forgetting"] == pytest.approx(drops.sum())
    model = Model.load(tmp_path / "b")
    assert model.weathers == ("night", "fog", "snow")
    assert len(model.memory["weather_vectors"] if retention == "paper" else model.experts[2:]) == 3


def test_oracle_agent_ranks_classes_and_requires_labels(tmp_path, capsys):
    config = write_config(tmp_path / "c.yaml", TINY | {"agent": "oracle"})
    assert call_cli("train", config, "--out", tmp_path / "run") == 0
    assert sorted(read_results(tmp_path / "run")["curriculum"]["rank"][0]) == list(range(1, 12))
    assert call_cli("train", config, "--set", "targets.fog.val=null", "--out", tmp_path / "no") == 2
    assert "needs a `val` for fog" in capsys.readouterr().err
