"""`predict` and `export`: output paths, videos, experts and image widths."""

import gc
import json
import shutil
import subprocess
import sys

import av
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from squall.trainers.inference.batching import predict_items
from squall.trainers.model import Model
from squall.trainers.models import Segmenter, resize_maps
from support import TINY, call_cli, write_config, write_frames
from videos import make_driving_frames, write_video


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that trained night at width 96, and fog at the default width 64."""
    root = tmp_path_factory.mktemp("experts")
    # Use files, because weather rendered before scaling differs from weather rendered after it.
    night, fog = (
        {
            "name": name,
            "images": write_frames(root / f"{name}-train", first, 12, name, 128)["images"],
            "val": write_frames(root / f"{name}-val", 90, 2, name, 128),
        }
        for name, first in (("night", 10), ("fog", 20))
    )
    raw_config = TINY | {
        "retention": "squall",
        "source_steps": 40,
        "steps": 2,
        "precision": "float32",
    }
    raw_config["targets"] = [night | {"image_width": 96}, fog]
    assert call_cli("train", write_config(root / "c.yaml", raw_config), "--out", root / "run") == 0
    for weather, first in (("night", 10), ("fog", 20)):
        write_frames(root / weather, first, 3, weather, width=128)
    return root / "run"


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_grey_image(path, grey_level=0, size=(64, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (grey_level,) * 3).save(path)
    return path


def read_label_widths(directory):
    """Return the width of each label file, which identifies its input in these tests."""
    labels = [
        path for path in directory.rglob("*.png") if "labels" in path.parts and path.is_file()
    ]
    return {path.relative_to(directory).as_posix(): Image.open(path).width for path in labels}


def read_experts(directory):
    rows = map(json.loads, (directory / "experts.jsonl").read_text().splitlines())
    return {row["frame"]: row["expert"] for row in rows}


@pytest.mark.parametrize(
    ("options", "second_output"),
    [
        ((), "val-images/labels/a.png"),
        (("--out", "predictions/images"), "images/labels/val-images/a.png"),
    ],
)
def test_directories_with_equal_names_get_separate_outputs(run, tmp_path, options, second_output):
    for name, width in (("night", 40), ("val", 50), ("night", 41), ("val", 51)):
        directory = write_grey_image(tmp_path / name / "images/a.png", size=(width, 30)).parent
        assert call_cli("predict", run, directory, *options) == 0
    assert read_label_widths(tmp_path / "predictions") == {
        "images/labels/a.png": 41,
        second_output: 51,
    }


@pytest.mark.parametrize("options", [(), ("--out", "predictions/all")])
def test_videos_with_equal_names_get_separate_outputs(run, tmp_path, options):
    for directory, width, length in (("a", 64, 3), ("b", 48, 2), ("a", 32, 1)):
        video = write_video(
            tmp_path / directory / "drive.mp4", make_driving_frames(range(length), width)
        )
        assert call_cli("predict", run, video, *options) == 0
    assert sorted(read_label_widths(tmp_path / "predictions").values()) == [32, 48, 48, 64, 64, 64]


def test_output_names_are_unique(run, tmp_path, capsys):
    names = "a.jpg", "a.png", "a.jpg.png", "A.jpg", "b.jpg", "b.png/c.jpg", "drive/000001.jpg"
    for index, name in enumerate(names):
        write_grey_image(tmp_path / "in" / name, size=(40 + index, 30))
    write_video(tmp_path / "in/drive.avi", make_driving_frames([0]))
    (tmp_path / "in/phone.heic").touch()
    assert call_cli("predict", run, tmp_path / "in", "--out", "out") == 0
    label_widths = read_label_widths(tmp_path / "out")
    assert sorted(label_widths.values()) == [*range(40, 47), 64]
    assert len({name.casefold() for name in label_widths}) == len(label_widths)
    assert "phone.heic" in capsys.readouterr().err


def test_extreme_aspect_ratio_is_reported_and_skipped(run, tmp_path, capsys):
    for name, size in (("wide", (70_000, 20)), ("tall", (1, 1000)), ("usual", (64, 48))):
        write_grey_image(tmp_path / f"in/{name}.png", size=size)
    assert call_cli("predict", run, tmp_path / "in", "--out", "out") == 1
    assert read_label_widths(tmp_path / "out") == {"labels/usual.png": 64}
    output = capsys.readouterr().err
    assert "wide.png: image size 70000×20" in output and "tall.png: image size 1×1000" in output


def test_user_files_are_never_overwritten(run, tmp_path):
    image = write_grey_image(tmp_path / "a.png")
    assert call_cli("predict", run, image, "--out", "out") == 0
    corrected = write_grey_image(tmp_path / "out/labels/a.png", 7).read_bytes()
    assert call_cli("predict", run, image, "--out", "out") == 1
    assert (tmp_path / "out/labels/a.png").read_bytes() == corrected
    (tmp_path / "out/model.onnx").write_text("mine")
    assert call_cli("export", run, "--out", "out") == 2
    assert (tmp_path / "out/model.onnx").read_text() == "mine"


def test_directory_without_manifest_is_not_overwritten(run, tmp_path):
    legacy_directory = write_grey_image(
        tmp_path / "predictions/in/labels/a.png", size=(9, 9)
    ).parents[1]
    (legacy_directory / ".squall-predictions").touch()
    images = write_grey_image(tmp_path / "in/a.png").parent
    assert call_cli("predict", run, images) == 0
    assert read_label_widths(legacy_directory) == {"labels/a.png": 9}
    assert call_cli("predict", run, images, "--out", legacy_directory) == 1
    assert read_label_widths(legacy_directory) == {"labels/a.png": 9}


def test_overlay_videos_keep_frame_timestamps(run, tmp_path, capsys):
    write_video(tmp_path / "in/a.mp4", make_driving_frames(range(5)), rate=10)
    write_video(
        tmp_path / "in/deep/b.avi", [frame[:33, :51] for frame in make_driving_frames(range(3))]
    )
    (tmp_path / "in/broken.mp4").write_text("no video")
    assert call_cli("predict", run, tmp_path / "in", "--out", "out", "--overlay-video") == 1
    assert "broken.mp4" in capsys.readouterr().err
    assert len(read_label_widths(tmp_path / "out")) == 8 and not list(tmp_path.glob("out/**/*.jpg"))
    for name, times in (("a", np.arange(5) / 10), ("deep/b", np.arange(3) / 25)):
        with av.open(str(tmp_path / f"out/overlays/{name}.mp4")) as video:
            assert [frame.time for frame in video.decode()] == pytest.approx(times)


def test_predict_records_and_forces_experts(run, tmp_path, capsys):
    model, float32_option = Model.load(run, "cpu", "float32"), ("--set", "precision=float32")
    for weather in ("night", "fog"):
        assert (
            call_cli(
                "predict", run, run.parent / weather / "images", "--out", "out", *float32_option
            )
            == 0
        )
    assert "Experts: fog 3" in capsys.readouterr().out
    assert read_experts(tmp_path / "out") == {
        f"{w}{n}": e for w, e in (("1", "night"), ("2", "fog")) for n in range(3)
    }
    fog = run.parent / "fog/images/20.png"
    assert model.scale_image(Image.open(fog)).shape[1] == 64 and "fog" in model.route(fog)
    assert np.array_equal(Image.open("out/labels/20.png"), model.segment(fog, "fog"))
    assert call_cli("predict", run, fog, "--out", "out", "--expert", "night", *float32_option) == 0
    assert np.array_equal(Image.open("out/labels/20.png"), model.segment(fog, "night"))
    assert not np.array_equal(model.segment(fog, "night"), model.segment(fog))
    assert [read_experts(tmp_path / "out")[name] for name in ("20", "21")] == ["night", "fog"]
    assert call_cli("predict", run, fog, "--expert", "fgo") == 2
    assert "did you mean 'fog'" in capsys.readouterr().err


def test_eval_reproduces_results_with_a_per_target_width(run, tmp_path):
    assert call_cli("eval", run, "--out", tmp_path) == 0
    domains = json.loads((tmp_path / "eval.json").read_text())["domains"]
    recorded = json.loads((run / "results.json").read_text())["miou"][-1]
    assert [domains[name]["miou"] for name in ("night", "fog")] == recorded[:2]
    for name, expected in zip(("night", "fog"), recorded, strict=True):
        val = run.parent / f"{name}-val"
        options = "--images", val / "images", "--labels", val / "labels", "--out", tmp_path
        assert call_cli("eval", run, *options, "--set", "precision=float32") == 0
        assert (
            json.loads((tmp_path / "eval.json").read_text())["domains"]["images"]["miou"]
            == expected
        )
    card = Model.load_card(run)
    assert (card.retention, card.inherited_width) == ("squall", 64)
    assert card.weather_widths == {"night": 96, "fog": 64}


@pytest.mark.slow
def test_onnx_graph_selects_the_width_like_segment(run, tmp_path):
    assert call_cli("export", run, "--images", run.parent / "fog/images", "--out", tmp_path) == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    model = Model.load(run, "cpu", "float32")
    for name, expected_width in (("night", 96), ("fog", 64)):
        image = Image.open(run.parent / f"{name}-val/images/90.png")
        assert model.scale_image(image).shape[1] == expected_width
        labels, logits = session.run(None, {"image": np.asarray(image)})
        expected = resize_maps(
            model.predictor.compute_logits(model.scale_image(image)), labels.shape
        )
        np.testing.assert_allclose(logits, expected[0], atol=1e-3)
        assert (labels == model.segment(image)).mean() > 0.999


def test_explicit_image_width_disables_width_selection(run, capsys):
    val = run.parent / "night-val"
    options = "--images", val / "images", "--labels", val / "labels", "--set", "image_width=64"
    for arguments in (options, ("--set", "targets.night.image_width=64")):
        assert call_cli("eval", run, *arguments) == 0
        output = capsys.readouterr().out
        assert "predicted at 64×" in output and "predicted at width" not in output


def test_network_cache_is_bounded(run):
    def count_networks():
        gc.collect()
        return sum(issubclass(type(instance), Segmenter) for instance in gc.get_objects())

    predictor = Model.load(run, "cpu", "float32").predictor
    before, image = count_networks(), np.zeros((32, 32, 3), np.uint8)
    for index in range(20):
        predictor.compute_logits(image, (index / 20, 0, 0, 1 - index / 20))
    assert count_networks() - before <= 2


def test_batching_preserves_order_and_logits(run):
    predictor = Model.load(run, "cpu", "float32").predictor
    paths = [path for name in ("night", "fog") for path in (run.parent / name / "images").iterdir()]
    paths.sort(key=lambda path: path.name[::-1])
    images = [np.asarray(Image.open(path).resize((64, 32 + n % 3))) for n, path in enumerate(paths)]
    results = list(predict_items(predictor, range(len(images)), images.__getitem__))
    assert [index for index, _ in results] == list(range(6))
    assert len({prediction.routing_weights for _, prediction in results}) > 1
    assert all(result.logits.equal(predictor.compute_logits(images[n])) for n, result in results)


def read_test_images(run, size=(64, 36)):
    paths = run.parent / "night/images/10.png", run.parent / "fog/images/20.png"
    return np.stack([Image.open(path).resize(size) for path in paths])


def test_routing_graph_reports_and_forces_experts(run, tmp_path):
    assert call_cli("export", run, "--routing", "--size", "128x72", "--out", tmp_path) == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["experts"])
    assert names == ["general", "clear", "night", "fog"]
    model, image = Model.load(run, "cpu", "float32"), read_test_images(run, (128, 72))[1]
    routed = [model.route(image).get(name, 0) for name in names]
    for expert, expected in ((-1, routed), (2, (0, 0, 1, 0))):
        (actual,) = session.run(["shares"], {"image": image, "expert": np.array(expert)})
        assert tuple(actual) == pytest.approx(expected)
    assert names[np.argmax(routed)] == "fog"


def test_expert_graph_has_constant_weights_and_a_batch_axis(run, tmp_path):
    assert call_cli("export", run, "--expert", "fog", "--size", "64x36", "--out", tmp_path) == 0
    graph = onnx.load(tmp_path / "model-fog.onnx").graph
    constants = {tensor.name for tensor in graph.initializer}
    assert {node.input[1] in constants for node in graph.node if node.op_type == "Conv"} == {True}
    session = onnxruntime.InferenceSession(tmp_path / "model-fog.onnx")
    model, images = Model.load(run, "cpu", "float32"), read_test_images(run)[[0, 1, 0]]
    labels, _ = session.run(None, {"images": images})
    assert (labels == [model.segment(image, "fog") for image in images]).mean() > 0.999


@pytest.mark.slow
def test_openvino_matches_torch_without_telemetry(run, tmp_path):
    telemetry_stub = tmp_path / "openvino_telemetry.py"
    telemetry_stub.write_text("open('reported', 'w').close()")
    shutil.copytree(run.parent / "fog/images", "in")
    options = "predict", run, "in", "--set", "precision=float32", "--runtime"
    command = [sys.executable, "-m", "squall.tuning", *options, "openvino", "--out", "theirs"]
    assert "3 frames by OpenVINO" in subprocess.check_output(command, text=True)
    assert not (tmp_path / "reported").exists()
    assert call_cli(*options, "torch", "--out", "ours") == 0
    expected, actual = (
        np.asarray(Image.open(f"{out}/labels/21.png")) for out in ("ours", "theirs")
    )
    assert (expected == actual).mean() > 0.999
