"""Import of Mask2Former, MaskFormer and EoMT, compared with the library's own pipeline."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.data.synthetic.scenes import draw_scene
from squall.trainers.model import Model
from squall.trainers.models import MODELS
from squall.trainers.models.architectures.mask_classifier import MaskClassifier
from support import TINY, call_cli, write_config, write_frames

SWIN = {"model_type": "swin", "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4}
SWIN |= {"window_size": 2, "out_indices": [1, 2, 3, 4]}
EOMT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_blocks": 1}
EOMT |= {"image_size": 64, "num_queries": 12, "intermediate_size": 16}
DETR = {"model_type": "detr", "d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 16}
CONFIGS = {
    "mask2former": {"backbone_config": SWIN, "num_queries": 12, "hidden_dim": 32}
    | {"feature_size": 32, "mask_feature_size": 32, "encoder_layers": 1, "decoder_layers": 2}
    | {"dim_feedforward": 16, "encoder_feedforward_dim": 16, "num_attention_heads": 2},
    "maskformer": {"backbone_config": SWIN, "decoder_config": DETR}
    | {"fpn_feature_size": 32, "mask_feature_size": 32},
    "eomt": EOMT,
    "eomt_dinov3": EOMT,
}
EOMT_SEMANTIC = {"size": {"shortest_edge": 64, "longest_edge": None}, "do_split_image": True}
# As in older files, with keys that the library no longer writes.
SQUARE_INPUT = {"size": {"height": 96, "width": 96}, "_max_size": 2560, "reduce_labels": False}
# Distinct queries and sharp attention; by default, all queries predict the same class.
GAINS = {"class_predictor": 8, "quer": 8, "q_proj": 8, "out_proj": 0.3, "self_attn.o_proj": 0.1}


@torch.no_grad()
def save_checkpoint(directory, model_type, **processor_options):
    """Save a random model and its processor, and return both."""
    import transformers

    id2label = dict(enumerate(CLASS_SETS["scenes"].names))
    values = json.loads(json.dumps(CONFIGS[model_type]))
    config = transformers.AutoConfig.for_model(model_type, id2label=id2label, **values)
    torch.manual_seed(0)
    model = transformers.AutoModelForUniversalSegmentation.from_config(config).eval()
    for name, value in model.named_parameters():
        if value.ndim > 1:
            gain = next((gain for key, gain in GAINS.items() if key in name), 1.5)
            value.normal_(0, gain * value[0].numel() ** -0.5)
    options = EOMT_SEMANTIC if "eomt" in model_type else SQUARE_INPUT
    options = options | {"image_mean": [0.3, 0.4, 0.5]} | processor_options
    processor = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]["torchvision"](**options)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor


@torch.no_grad()
def segment_with_library(model, processor, image):
    outputs = model(**processor(Image.fromarray(image), return_tensors="pt"))
    (labels,) = processor.post_process_semantic_segmentation(outputs, [image.shape[:2]])
    assert len(labels.unique()) > 1
    return labels.numpy()


def make_image(seed=0, width=150):
    return draw_scene(make_rng(seed), width).image


@pytest.mark.parametrize("model_type", CONFIGS)
def test_labels_equal_those_of_the_library(model_type, tmp_path):
    library = save_checkpoint(tmp_path, model_type)
    model = Model.load(tmp_path, "cpu", "float32")
    assert model.classes == "scenes"
    model.save(tmp_path / "saved/model.safetensors")
    reloaded = Model.load(tmp_path / "saved", "cpu", "float32")
    for image in (make_image(), np.ascontiguousarray(make_image().swapaxes(0, 1))):
        expected = segment_with_library(*library, image)
        assert (model.segment(image) == expected).mean() > 0.999
    assert (reloaded.segment(image) == model.segment(image)).all()
    assert (Model.load(tmp_path, "cpu", "bfloat16").segment(image) == expected).mean() > 0.6


def test_padding_eomt_checkpoint_uses_semantic_windows(tmp_path):
    library = save_checkpoint(tmp_path / "semantic", "eomt")
    panoptic = {"size": {"shortest_edge": 64, "longest_edge": 64}, "do_split_image": False}
    save_checkpoint(tmp_path / "panoptic", "eomt", do_pad=True, **panoptic)
    labels = Model.load(tmp_path / "panoptic", "cpu", "float32").segment(make_image())
    assert (labels == segment_with_library(*library, make_image())).mean() > 0.999


def test_shortest_edge_replaces_the_processor_size(tmp_path):
    save_checkpoint(tmp_path / "square", "mask2former")
    size = {"shortest_edge": 128, "longest_edge": 999}
    library = save_checkpoint(tmp_path / "wide", "mask2former", size=size)
    settings = MODELS.parse_settings({"name": "mask-classifier", "shortest_edge": 128})
    labels = Model.load(tmp_path / "square", "cpu", "float32", settings).segment(make_image())
    assert (labels == segment_with_library(*library, make_image())).mean() > 0.999


def test_commands_accept_a_checkpoint_except_export(tmp_path, capsys):
    library = save_checkpoint(checkpoint := tmp_path / "eomt", "eomt")
    images = write_frames(tmp_path / "frames", 0, 2, width=150)["images"]
    options = "--set", "precision=float32", "--out", tmp_path / "out"
    assert call_cli("predict", checkpoint, images, *options) == 0
    labels = np.asarray(Image.open(tmp_path / "out/labels/0.png"))
    assert (labels == segment_with_library(*library, make_image())).mean() > 0.999
    predictions = tmp_path / "out/labels"
    assert call_cli("eval", checkpoint, "--images", images, "--labels", predictions, *options) == 0
    assert json.loads((tmp_path / "out/eval.json").read_text())["domains"]["images"]["miou"] == 100
    assert call_cli("select", checkpoint, images, "--count", 1, "--out", tmp_path / "chosen") == 0
    capsys.readouterr()
    assert call_cli("export", checkpoint, "--size", "64x64") == 2
    assert "as `guide`" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["start", "model"])
def test_training_a_mask_classifier_is_rejected(key, tmp_path, capsys):
    save_checkpoint(tmp_path / "eomt", "eomt")
    value = {"start": "eomt", "model": "mask-classifier"}[key]
    config = write_config(tmp_path / "my.yaml", TINY | {key: value})
    assert call_cli("train", config, "--out", tmp_path / "run") == 2
    assert "as `guide`" in capsys.readouterr().err


def test_checkpoint_guides_a_run_on_frames_of_their_original_size(tmp_path, monkeypatch):
    save_checkpoint(tmp_path / "eomt", "eomt")
    target = {"name": "fog", "images": write_frames(tmp_path / "fog", 0, 2, width=150)["images"]}
    values = {"guide": "eomt", "targets": [target], "model": "tiny"}
    config = write_config(
        tmp_path / "my.yaml", values | {"image_width": 48, "crop": 32, "steps": 2}
    )
    forward, widths = MaskClassifier.forward, set()
    monkeypatch.setattr(
        MaskClassifier, "forward", lambda self, x: widths.add(x.shape[3]) or forward(self, x)
    )
    assert call_cli("train", config, "--out", tmp_path / "run") == 0
    assert widths == {150}
    assert Model.load(tmp_path / "run").classes == "scenes"
