"""Import of transformers, segmentation-models-pytorch and torchvision models."""

import json
import shutil

import numpy as np
import pytest
import torch

from squall.trainers.core.errors import InputError
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.model import Model
from squall.trainers.models import MODELS, resize_maps
from squall.trainers.models.norms import use_batch_statistics
from support import TINY, call_cli, write_config

SCENES = CLASS_SETS["scenes"].names
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
BEIT = VIT | {"image_size": 64, "out_indices": [1, 2, 3, 4], "auxiliary_channels": 8}
MOBILEVIT = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "aspp_out_channels": 8}
TRANSFORMERS = {
    "segformer": {"hidden_sizes": [8, 8, 10, 16], "depths": [1] * 4, "decoder_hidden_size": 8},
    "upernet": {
        "backbone_config": {
            "model_type": "convnext",
            "hidden_sizes": [8] * 4,
            "depths": [1] * 4,
            "out_indices": [1, 2, 3, 4],
        },
        "hidden_size": 11,
        "auxiliary_in_channels": 8,
    },
    "mobilevit": MOBILEVIT,
    "mobilevitv2": {"width_multiplier": 0.25, "aspp_out_channels": 8},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "beit": BEIT,
    "data2vec-vision": BEIT,
    "dpt": VIT
    | {"image_size": 64, "backbone_out_indices": [0, 1, 2, 3]}
    | {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8},
}
SMALL_UNET = {"encoder_name": "tu-test_resnet", "decoder_channels": [8] * 5}


def mark_slow_except(fast_names, names):
    return [
        name if name in fast_names else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


@torch.no_grad()
def randomize_weights(model):
    """Initialize with unit gain; default initialization gives near-zero logits in any network."""
    torch.manual_seed(0)
    for value in model.parameters():
        if value.ndim > 1:
            value.normal_(0, value[0].numel() ** -0.5)
    return model.eval()


def make_transformers_model(model_type, names=SCENES, **options):
    from transformers import AutoConfig, AutoModelForSemanticSegmentation

    values = json.loads(json.dumps(TRANSFORMERS[model_type] | options))
    config = AutoConfig.for_model(model_type, id2label=dict(enumerate(names)), **values)
    return randomize_weights(AutoModelForSemanticSegmentation.from_config(config))


def make_smp_model(architecture, **options):
    import segmentation_models_pytorch as smp

    return randomize_weights(
        smp.create_model(architecture, encoder_weights=None, **{"classes": 11} | options)
    )


def make_torchvision_model(name):
    from torchvision.models import get_model

    options = {} if name.startswith("lraspp") else {"aux_loss": True}
    return randomize_weights(get_model(name, weights_backbone=None, num_classes=11, **options))


def load_model(location, settings=None):
    return Model.load(location, "cpu", "float32", settings and MODELS.parse_settings(settings))


@torch.no_grad()
def assert_logits_match(model, image, expected):
    logits = resize_maps(model.network(image).logits, expected.shape[2:])
    assert expected.std((2, 3)).min() > 0
    assert (logits - expected).abs().max() < 1e-4 * expected.abs().max()


def assert_model_is_usable(model, image, expected, tmp_path):
    """Assert equal logits, reloading from one file, and training on one odd-sized image."""
    assert_logits_match(model, image, expected)
    model.save(tmp_path / "saved/m.safetensors")
    assert str(tmp_path).encode() not in (tmp_path / "saved/m.safetensors").read_bytes()
    assert_logits_match(model := load_model(tmp_path / "saved/m.safetensors"), image, expected)
    use_batch_statistics(network := model.network)
    network.recompute_activations()
    output = network(torch.rand(1, 3, 70, 101))
    assert output.features.shape[1] == network.feature_width and all(network.map_widths)
    output.logits.square().mean().backward()
    assert any(
        value.grad is not None and value.grad.any() for value in network.encoder.parameters()
    )


@pytest.mark.parametrize("model_type", mark_slow_except(("upernet", "dpt"), TRANSFORMERS))
def test_transformers_model_is_imported(model_type, tmp_path):
    (original := make_transformers_model(model_type)).save_pretrained(tmp_path)
    image = torch.rand(1, 3, 64, 64)
    default_inputs = {"segformer": (image - IMAGENET[0]) / IMAGENET[1], "mobilevit": image.flip(1)}
    default_inputs |= {
        "upernet": default_inputs["segformer"],
        "mobilevitv2": default_inputs["mobilevit"],
    }
    model = load_model(tmp_path)
    assert (model.network.settings.name, model.classes) == ("transformers", "scenes")
    assert_model_is_usable(
        model, image, original(default_inputs.get(model_type, 2 * image - 1)).logits, tmp_path
    )


@pytest.mark.parametrize(
    "architecture",
    mark_slow_except(
        ("deeplabv3plus",),
        [
            "unet",
            "unetplusplus",
            "manet",
            "linknet",
            "fpn",
            "pspnet",
            "deeplabv3",
            "deeplabv3plus",
            "upernet",
            "segformer",
        ],
    ),
)
def test_smp_model_is_imported(architecture, tmp_path):
    original = make_smp_model(architecture, encoder_name="mobilenet_v2", activation="softmax2d")
    original.save_pretrained(tmp_path)
    original.segmentation_head[2] = torch.nn.Identity()
    image = torch.rand(1, 3, 64, 96)
    assert_model_is_usable(
        load_model(tmp_path), image, original((image - IMAGENET[0]) / IMAGENET[1]), tmp_path
    )


@pytest.mark.parametrize(
    "name",
    mark_slow_except(
        ("lraspp_mobilenet_v3_large",),
        ("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "fcn_resnet50"),
    ),
)
def test_torchvision_model_is_detected_from_its_keys(name, tmp_path):
    original, image = make_torchvision_model(name), torch.rand(1, 3, 70, 101)
    torch.save({"model": original.state_dict(), "epoch": 3}, tmp_path / "checkpoint.pth")
    expected = original((image - IMAGENET[0]) / IMAGENET[1])["out"]
    assert_model_is_usable(load_model(tmp_path / "checkpoint.pth"), image, expected, tmp_path)


@pytest.mark.parametrize("size", [{}, {"hidden_sizes": [32, 64, 160, 256], "depths": [2] * 4}])
def test_label_names_and_normalization_come_from_the_sidecars(size, tmp_path):
    names = [f"part {index}" for index in range(19)]
    (original := make_transformers_model("segformer", names, **size)).save_pretrained(tmp_path)
    processor = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    model, image = load_model(tmp_path), torch.rand(1, 3, 64, 96)
    assert model.class_set.names == tuple(names)
    assert model.network.settings.name == ("segformer" if size else "transformers")
    pixels = (image - torch.tensor(processor["image_mean"])[:, None, None]) / 0.5
    expected = original(pixels).logits
    assert (model.network(image).logits - expected).abs().max() < 1e-3 * expected.abs().max()


def test_binary_smp_state_dict_loads_with_explicit_architecture(tmp_path):
    original, image = make_smp_model("unet", **SMALL_UNET, classes=1), torch.rand(1, 3, 64, 64)
    state_dict = {f"model.{name}": value for name, value in original.state_dict().items()}
    state_dict |= {"mean": torch.full((1, 3, 1, 1), 0.25), "std": torch.ones(1, 3, 1, 1)}
    torch.save({"state_dict": state_dict}, tmp_path / "last.ckpt")
    with pytest.raises(InputError, match="architecture: unet"):
        load_model(tmp_path / "last.ckpt")
    settings = {
        "name": "smp",
        "encoder": "tu-test_resnet",
        "options": {"decoder_channels": [8] * 5},
    }
    probabilities = load_model(tmp_path / "last.ckpt", settings).network(image).logits.softmax(1)
    torch.testing.assert_close(probabilities[:, 1:], original(image - 0.25).sigmoid())


def test_model_without_per_pixel_logits_is_rejected(tmp_path):
    from transformers import ViTConfig, ViTModel

    ViTModel(ViTConfig(**VIT)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="'vit' does not output per-pixel logits"):
        load_model(tmp_path)


@pytest.mark.parametrize("classes", [("Car", "tram", "road"), tuple(reversed(SCENES))])
def test_new_class_list_keeps_rows_with_matching_names(classes, tmp_path):
    make_transformers_model("upernet").save_pretrained(tmp_path)
    model, image = load_model(tmp_path), torch.rand(1, 3, 64, 64)
    before, after = model.network(image).logits, model.remap_classes(classes).network(image).logits
    for index, name in enumerate(classes):
        if name != "tram":
            torch.testing.assert_close(after[:, index], before[:, SCENES.index(name.lower())])
    assert after.shape[1] == len(classes)


@pytest.mark.parametrize(
    ("library", "changes"),
    [
        ("transformers", {"retention": "squall"}),
        *(
            pytest.param(library, changes, marks=pytest.mark.slow)
            for library in ("transformers", "smp", "torchvision")
            for changes in (
                {"retention": "paper", "batch_views": True},
                {"retention": "none", "method": "muhdi"},
                {"retention": "squall", "batch_size": 1},
            )
        ),
    ],
)
def test_adapted_library_model_needs_no_original_files(library, changes, tmp_path):
    (start := tmp_path / "start").mkdir()
    if library == "torchvision":
        torch.save(make_torchvision_model("lraspp_mobilenet_v3_large"), start / "pytorch_model.bin")
    elif library == "smp":
        make_smp_model("unet", **SMALL_UNET).save_pretrained(start)
    else:
        make_transformers_model("upernet").save_pretrained(start)
    raw_config = {key: value for key, value in TINY.items() if key not in ("model", "source_steps")}
    raw_config |= {"start": str(start), "steps": 2, "targets": TINY["targets"][:1]} | changes
    assert (
        call_cli("train", write_config(tmp_path / "c.yaml", raw_config), "--out", tmp_path / "run")
        == 0
    )
    before = load_model(start).network.classifier.weight
    shutil.rmtree(start)
    model = load_model(tmp_path / "run")
    assert model.network.settings.name == library
    assert not model.predictor.build_expert_network(0).classifier.weight.equal(before)
    assert model.segment(np.zeros((45, 80, 3), np.uint8)).shape == (45, 80)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "options"), [("transformers", ()), ("smp", ("--expert", "general"))]
)
def test_library_model_is_exported(library, options, tmp_path):
    model = (
        make_smp_model("unet", **SMALL_UNET)
        if library == "smp"
        else make_transformers_model("upernet")
    )
    model.save_pretrained(tmp_path)
    assert call_cli("export", tmp_path, "--size", "96x64", *options) == 0
    assert len(list(tmp_path.glob("*.onnx"))) == 1
