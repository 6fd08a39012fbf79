import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.trainers.core.seeding import make_rng
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.model import Model
from squall.tuning import load_results
from squall.tuning.verdict import features
from squall.tuning.verdict.record import describe_change, read_verdict
from support import TINY, call_cli, write_config, write_frames, write_tiny_dataset

ROAD, BUILDING, SKY = map(CLASS_SETS["scenes"].names.index, ("road", "building", "sky"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with a run that is trained on clear scenes and adapted to unlabelled fog."""
    root = tmp_path_factory.mktemp("verdict")
    raw_config = TINY | {
        "source": {"scenes": 24},
        "targets": [
            {"name": "fog", "images": write_frames(root / "fog", 100, 12, "fog")["images"]}
        ],
        "model": {"name": "tiny", "channels": 8},
        "method": "mic",
        "retention": "squall",
        "source_steps": 120,
        "source_optimizer": {"learning_rate": 0.005},
        "steps": 30,
        "steps_per_decision": 10,
        "cache": str(root / "cache"),
    }
    config_file = write_config(root / "fog.yaml", raw_config)
    assert call_cli("train", config_file, "--out", root / "run") == 0
    write_frames(root / "clear", 200, 12)
    return root


def save_edited_model(root, path, edit):
    """Save the unadapted model to `path` after applying `edit` to its classifier."""
    model = Model.load(root / "run/unadapted.safetensors")
    with torch.no_grad():
        edit(model.network.classifier)
    model.save(path)
    return path


def run_comparison(model, before, images, output_directory, *options):
    arguments = "--images", images, "--before", before, "--out", output_directory, *options
    assert call_cli("eval", model, *arguments) == 0
    return read_verdict(output_directory)


def compare_edited_model(root, tmp_path, edit, *options, images=None):
    model = save_edited_model(root, tmp_path / "edited.safetensors", edit)
    before, images = root / "run/unadapted.safetensors", images or root / "clear/images"
    return run_comparison(model, before, images, tmp_path / "out", *options)


def remove_sky(classifier):
    classifier.bias[SKY] -= 100


def test_run_without_labels_prints_and_stores_a_verdict(root, capsys):
    assert call_cli("train", root / "fog.yaml", "--out", root / "run") == 0
    (fog,) = read_verdict(root / "run").weathers
    assert f"fog: {fog.direction}: {fog.reason}" in capsys.readouterr().out
    assert fog.direction == fog.label_free_direction
    assert fog.witness == "a classifier on filter-bank features, fitted to source labels"
    assert sum(entry.after.share for entry in fog.classes) == pytest.approx(100)
    total_change = sum(abs(entry.after.share - entry.before.share) for entry in fog.classes)
    assert fog.drift == pytest.approx(total_change / 2)
    assert [preview.title for preview in fog.sheets] == ["changed most", "least sure"]
    assert all(Image.open(root / "run" / preview.file).width > 1200 for preview in fog.sheets)


def test_first_preview_frame_has_the_most_changed_pixels(root):
    before, after = (Model.load(root / f"run/{n}.safetensors") for n in ("unadapted", "model"))
    changed_fractions = {
        path.name: (before.segment(path) != after.segment(path)).mean()
        for path in (root / "fog/images").iterdir()
    }
    frame_names = read_verdict(root / "run").weathers[0].sheets[0].frames
    assert frame_names[0] == max(changed_fractions, key=changed_fractions.get)


def test_eval_reproduces_the_verdict_from_the_run_directory(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert call_cli("eval", root / "run") == 0
    for model in (root / "run", root / "run/model.safetensors"):
        assert call_cli("eval", model, "--images", root / "fog/images") == 0
    domains = [read_verdict(path).weathers[0] for path in (tmp_path / "verdicts").iterdir()]
    assert domains == [
        read_verdict(root / "run").weathers[0].model_copy(update={"name": domain.name})
        for domain in domains
    ]
    assert len(domains) == 3


def test_eval_finds_the_unadapted_model_in_an_experts_file(root, tmp_path):
    model = shutil.copy(root / "run/model.safetensors", tmp_path)
    assert call_cli("eval", model, "--images", root / "fog/images", "--out", tmp_path) == 0
    (actual,), (stored,) = read_verdict(tmp_path).weathers, read_verdict(root / "run").weathers
    assert actual.before.score == stored.before.score
    assert actual.witness.endswith("fitted to the models' predictions")


def test_eval_overwrites_neither_the_run_verdict_nor_user_files(root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "run")
    assert call_cli("eval", run, "--images", root / "clear/images", "--out", run) == 0
    assert read_verdict(run) == read_verdict(root / "run")
    assert len(list(run.glob("verdicts/*/verdict.json"))) == 1
    for name, labels in (("verdict.json", ()), ("eval.json", ("--labels", root / "clear/labels"))):
        (tmp_path / name).write_text("user data")
        options = "--images", root / "clear/images", *labels
        assert call_cli("eval", run, *options, "--out", tmp_path) == 2
        assert (tmp_path / name).read_text() == "user data"


def test_model_without_baseline_gets_metrics_only(root, tmp_path, capsys):
    model, images = root / "run/unadapted.safetensors", root / "fog/images"
    assert call_cli("eval", model, "--images", images, "--out", tmp_path) == 0
    (domain,) = read_verdict(tmp_path).weathers
    assert (domain.direction, domain.before) == ("unclear", None)
    assert "--before" in capsys.readouterr().out


def test_labels_and_witness_agree_in_both_directions(root, tmp_path):
    labels = "--labels", root / "clear/labels"
    (worse,) = compare_edited_model(root, tmp_path, remove_sky, *labels).weathers
    models = root / "run/unadapted.safetensors", tmp_path / "edited.safetensors"
    (better,) = run_comparison(*models, root / "clear/images", tmp_path, *labels).weathers
    assert (worse.direction, worse.label_free_direction) == ("worse", "worse")
    assert (better.direction, better.label_free_direction) == ("better", "better")
    scores = json.loads((tmp_path / "eval.json").read_text())["domains"]["images"]
    assert better.after.iou == worse.before.iou == pytest.approx(scores["miou"])
    assert "lost: sky" in worse.reason and "lost: sky" in worse.label_free_reason
    assert "most for sky" in better.label_free_reason
    assert worse.classes[SKY].direction == "worse"


def test_witnesses_fitted_to_predictions_detect_a_lost_class(root, tmp_path):
    before = shutil.copy(root / "run/unadapted.safetensors", tmp_path)
    model = save_edited_model(root, tmp_path / "edited.safetensors", remove_sky)
    (worse,) = run_comparison(model, before, root / "clear/images", tmp_path / "a").weathers
    (better,) = run_comparison(before, model, root / "clear/images", tmp_path / "b").weathers
    assert worse.witness.endswith("fitted to the models' predictions")
    assert worse.after.agreement < worse.before.agreement
    assert better.after.agreement > better.before.agreement
    assert "lost: sky" in worse.reason


def test_labels_override_the_label_free_verdict_in_every_output(root, tmp_path, capsys):
    """The labels are the unadapted model's predictions, so every change is a loss."""
    unadapted = Model.load(root / "run/unadapted.safetensors")
    (tmp_path / "labels").mkdir()
    for path in (root / "fog/images").iterdir():
        Image.fromarray(unadapted.segment(path)).save(tmp_path / "labels" / path.name)
    val = f"targets.fog.val={{images: {root / 'fog/images'}, labels: {tmp_path / 'labels'}}}"
    run = tmp_path / "run"
    assert call_cli("train", root / "fog.yaml", "--set", val, "--out", run) == 0
    output, stored = capsys.readouterr().out, json.loads((run / "verdict.json").read_text())
    label_free = read_verdict(root / "run").direction
    assert label_free != "worse"
    assert (stored["direction"], stored["label_free_direction"]) == ("worse", label_free)
    assert "fog: worse: mIoU against the labels fell from 100.0" in output
    assert f"without labels, {label_free}" in output

    # Earlier releases stored only the label-free verdict.
    for entry in (stored, *stored["weathers"]):
        entry["direction"] = entry.pop("label_free_direction")
    stored["weathers"][0]["reason"] = stored["weathers"][0].pop("label_free_reason")
    (run / "verdict.json").write_text(json.dumps(stored))
    assert read_verdict(run).label_free_direction == label_free
    row = load_results(run).iloc[0]
    assert (row["verdict"], row["label_free_verdict"]) == ("worse", label_free)
    assert call_cli("report", run) == 0
    (page,) = run.rglob("*.html")
    assert "mIoU against the labels fell" in page.read_text()


def test_damaged_verdict_file_is_an_input_error(tmp_path):
    (tmp_path / "verdict.json").write_text('{"format": 1, "weathers": [{"name": "fog"}]}')
    with pytest.raises(InputError, match=r"verdict\.json: damaged"):
        read_verdict(tmp_path)


@pytest.mark.parametrize("scene_count", [1, 3])
def test_noisy_frames_of_a_static_scene_count_once(root, tmp_path, scene_count):
    rng, images = make_rng("static camera"), tmp_path / "static"
    images.mkdir()
    for scene in range(200, 200 + scene_count):
        pixels = np.asarray(Image.open(root / f"clear/images/{scene}.png"))
        for index in range(8):
            noisy = pixels * rng.uniform(0.8, 1.1) + rng.normal(0, 10, pixels.shape)
            Image.fromarray(noisy.clip(0, 255).astype("u1")).save(images / f"{index}-{scene}.png")
    (domain,) = compare_edited_model(root, tmp_path, remove_sky, images=images).weathers
    assert (domain.direction, domain.frames_judged) == ("unclear", scene_count)
    assert "add frames of other scenes" in domain.reason


def test_unchanged_predictions_are_unclear_despite_lower_confidence(root, tmp_path):
    def halve_logits(classifier):
        for parameter in classifier.parameters():
            parameter /= 2

    (domain,) = compare_edited_model(root, tmp_path, halve_logits).weathers
    assert domain.after.confidence < domain.before.confidence - 10
    assert (domain.direction, domain.drift) == ("unclear", 0)
    assert "to settle it, label a few frames" in domain.reason


def test_swapped_classes_are_worse_despite_equal_consistency(root, tmp_path):
    def swap_classes(classifier):
        for parameter in classifier.parameters():
            parameter[[SKY, BUILDING]] = parameter[[BUILDING, SKY]]

    (domain,) = compare_edited_model(root, tmp_path, swap_classes).weathers
    assert domain.after.score == pytest.approx(domain.before.score)
    assert domain.direction == domain.classes[SKY].direction == "worse"
    assert "sky" in domain.reason.partition("lost: ")[2]


def test_permuted_source_labels_do_not_train_the_witness(root, tmp_path):
    source = write_frames(tmp_path / "source", 0, 12)
    for path in (tmp_path / "source/labels").iterdir():
        labels = np.array(Image.open(path))
        is_road, is_sky = labels == ROAD, labels == SKY
        labels[is_road], labels[is_sky] = SKY, ROAD
        Image.fromarray(labels).save(path)
    raw_config = {
        "start": str(root / "run/unadapted.safetensors"),
        "source": source,
        "targets": [{"name": "clear", "images": str(root / "clear/images")}],
        "retention": "none",
        "crop": 32,
        "steps": 12,
        "optimizer": {"learning_rate": 0.003},
    }
    call_cli("train", write_config(tmp_path / "a.yaml", raw_config), "--out", tmp_path / "run")
    assert read_verdict(tmp_path / "run").direction == "worse"
    witnesses = (path / "run/verdict/witness.safetensors" for path in (root, tmp_path))
    assert len({path.read_bytes() for path in witnesses}) == 1


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ((30, 40), "mIoU rose from 30.0 to 40.0, most for car (10 to 50); lost: bus (30 to 1)"),
        ((40, 30), "mIoU fell from 40.0 to 30.0; lost: bus (30 to 1)"),
        ((30, 31), "mIoU went from 30.0 to 31.0, within the margin of 2.0; lost: bus (30 to 1)"),
    ],
)
def test_reason_supports_the_direction_and_names_lost_classes(means, expected):
    class_iou = {"car": (10, 50), "bus": (30, 1), "pole": (4, 0)}
    assert describe_change("mIoU", means, 2, class_iou) == expected


@pytest.mark.parametrize(
    ("bias", "symptom"), [(100, "100% of pixels are road"), (float("nan"), "not finite")]
)
def test_collapse_names_its_symptom(root, tmp_path, bias, symptom):
    verdict = compare_edited_model(root, tmp_path, lambda layer: layer.bias[ROAD].add_(bias))
    assert verdict.direction == "worse"
    assert symptom in verdict.collapse


def test_collapse_fails_the_run(root, tmp_path, capsys):
    overrides = "optimizer.learning_rate=0.5", "retention=none", "steps=10"
    options = (argument for override in overrides for argument in ("--set", override))
    assert call_cli("train", root / "fog.yaml", *options, "--out", tmp_path) == 1
    assert "the model collapsed on fog" in capsys.readouterr().err
    assert read_verdict(tmp_path).collapse
    assert not (tmp_path / "model.safetensors").exists()


def test_constant_model_cannot_collapse(root, tmp_path):
    model = Model.load(root / "run/unadapted.safetensors")
    paths = tmp_path / "road.safetensors", tmp_path / "sky.safetensors"
    for path, index in zip(paths, (ROAD, SKY), strict=True):
        offsets = 100 * torch.eye(len(model.class_set))[index, :, None, None]
        replace(model, memory={"logit_offsets": offsets}).save(path)
    verdict = run_comparison(*paths, root / "fog/images", tmp_path)
    assert (verdict.direction, verdict.collapse) == ("unclear", None)


def make_pretrained_extractor():
    network = SimpleNamespace(mean=torch.zeros(1), settings=SimpleNamespace(name="resnet18"))
    return features.FeatureExtractor(network)


def test_unreachable_hub_selects_the_filter_bank(monkeypatch, capsys):
    def raise_timeout(url, timeout):
        raise TimeoutError

    monkeypatch.setattr(features, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(features, "get_hf_file_metadata", raise_timeout)
    assert make_pretrained_extractor().best_type == "filter-bank"
    assert "cannot load DINOv2 (TimeoutError)" in capsys.readouterr().out


def test_dinov2_tokens_are_standardised_and_cached(tiny_data, monkeypatch):
    import timm

    name = "vit_small_patch14_dinov2"
    encoder = timm.create_model(name, embed_dim=12, img_size=28, dynamic_img_size=True)
    monkeypatch.setattr(features, "try_to_load_from_cache", lambda *_: "model.safetensors")
    monkeypatch.setattr(sys.modules["timm"], "create_model", lambda *_, **__: encoder)
    extractor, frames = make_pretrained_extractor(), tiny_data.source
    tokens = torch.stack(extractor.extract_features(extractor.best_type, frames, [0, 1]))
    assert tokens.shape[3] == 24
    assert torch.allclose(tokens.std((0, 1, 2)), torch.ones(24), atol=0.01)
    monkeypatch.setattr(encoder, "forward_intermediates", None)
    assert torch.equal(torch.stack(extractor.extract_features("DINOv2", frames, [0, 1])), tokens)


def test_eval_reproduces_mixed_widths_and_reports_changed_labels(tmp_path, capsys):
    raw_config = write_tiny_dataset(tmp_path / "data")
    raw_config |= {"image_width": None, "source_steps": 2, "steps": 2}
    raw_config["targets"][0]["image_width"] = 40
    raw_config["source"]["val"] = write_frames(tmp_path / "data/clear-val", 50, 2)
    run, config_file = tmp_path / "run", write_config(tmp_path / "mixed.yaml", raw_config)
    assert call_cli("train", config_file, "--out", run) == 0
    results = json.loads((run / "results.json").read_text())

    def read_eval_column(key, *arguments):
        assert call_cli("eval", *arguments, "--out", tmp_path) == 0
        domains = json.loads((tmp_path / "eval.json").read_text())["domains"]
        return [domain[key] for domain in domains.values()]

    expected = [results["source_iou"][-1], *results["iou"][-1]]
    assert read_eval_column("iou", run) == expected
    assert read_eval_column("iou", run / "model.safetensors", config_file) == expected
    assert "have changed" not in capsys.readouterr().out

    label_file = next((tmp_path / "data/fog-val/labels").iterdir())
    Image.fromarray(np.asarray(Image.open(label_file))[::-1]).save(label_file)
    shutil.rmtree(tmp_path / "data/clear")
    assert read_eval_column("changed_since_the_run", run) == [[], [], ["labels"]]
    assert "labels have changed since the run" in capsys.readouterr().out


def test_boxes_are_scored_and_decide_the_verdict(root, tmp_path):
    for name in ("images", "boxes"):
        (tmp_path / name).mkdir()
    image = shutil.copy(root / "clear/images/200.png", tmp_path / "images")
    corners = "<xmin>0</xmin><ymin>0</ymin><xmax>60</xmax><ymax>20</ymax>"
    (tmp_path / "boxes/200.xml").write_text(
        f"<annotation><object><name>cloud</name><bndbox>{corners}</bndbox></object></annotation>"
    )
    model = root / "run/unadapted.safetensors"
    before = save_edited_model(root, tmp_path / "edited.safetensors", remove_sky)
    options = "--boxes", tmp_path / "boxes", "--set", "label_map={cloud: sky}"
    verdict = run_comparison(model, before, tmp_path / "images", tmp_path, *options)
    scores = json.loads((tmp_path / "eval.json").read_text())["domains"]["images"]
    is_sky = Model.load(model).segment(image) == SKY
    centre, outside_count = is_sky[3:17, 9:51], is_sky.sum() - is_sky[:21, :61].sum()
    assert scores["classes_scored"] == 1
    assert scores["miou"] == pytest.approx(
        100 * centre.sum() / (centre.size + outside_count), abs=1
    )
    assert (verdict.direction, verdict.label_free_direction) == ("better", "unclear")
