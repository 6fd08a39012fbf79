import argparse
import json
import os
import re
from collections import defaultdict

import numpy as np
import pytest
import torch

from seeded import make_seeded_image, make_seeded_tensor
from squall.trainers.core.errors import InputError
from squall.trainers.inference.predictor import compute_image_logits
from squall.trainers.model import Model
from squall.trainers.models import MODELS, resize_maps
from squall.trainers.training.networks import build_network
from squall.tuning.config.model_options import open_model
from support import ROOT, make_tiny_config

GOLDEN = ROOT / "tests/fixtures/golden"
SMALL_HRDA = MODELS.parse_settings({"name": "hrda", "detail": 64})


def make_checkpoint(name):
    shapes = json.loads((GOLDEN / f"{name}.json").read_text())
    return {key: torch.from_numpy(make_seeded_tensor(key, shape)) for key, shape in shapes.items()}


def load_checkpoint(tmp_path, checkpoint, expected_model=None):
    torch.save(checkpoint, tmp_path / "public.pth")
    return Model.load(tmp_path / "public.pth", "cpu", "float32", expected_model)


@torch.no_grad()
def compute_logits(network):
    image = torch.from_numpy(make_seeded_image(135, 240)) * network.std + network.mean
    return resize_maps(compute_image_logits(network.eval(), image), (135, 240))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("daformer-mit-b0", None),
        ("daformer-mit-b5", 85_155_283),
        ("hrda-mit-b0", None),
        ("deeplabv2-r101", None),
    ],
)
def test_logits_match_the_public_code(tmp_path, name, parameters):
    weights = make_checkpoint(name)
    checkpoint = {
        "state_dict": weights,
        "meta": {"PALETTE": np.zeros((19, 3)), "best": np.float64(1)},
    }
    network = load_checkpoint(tmp_path, checkpoint, SMALL_HRDA).network
    expected = np.load(GOLDEN / f"{name}.npy")
    error = np.abs(compute_logits(network)[0, :, ::5, ::5].numpy() - expected).max()
    assert error < 1e-4 * np.abs(expected).max()
    parameter_count = sum(
        value.numel() for key, value in weights.items() if not re.search("running|tracked", key)
    )
    assert (
        sum(parameter.numel() for parameter in network.parameters())
        == parameter_count
        == (parameters or parameter_count)
    )


@pytest.mark.parametrize(
    ("model", "submodule", "count"),
    [
        *(
            ({"name": "segformer", "size": f"b{size}"}, "encoder", count)
            for size, count in enumerate(
                [3_319_392, 13_151_424, 24_196_288, 44_072_128, 60_842_688, 81_443_008]
            )
        ),
        ({"name": "segformer", "size": "b5"}, "", 84_607_955),
        ({"name": "hrda", "network": {"name": "daformer", "size": "b5"}}, "", 85_685_990),
        ({"name": "deeplabv2", "backbone": "resnet101"}, "encoder", 42_500_160),
        ({"name": "deeplabv2", "auxiliary_weight": 0.1}, "auxiliary", 700_492),
    ],
)
def test_parameter_counts_match_the_publications(model, submodule, count):
    with torch.device("meta"):
        network = MODELS.build_network(MODELS.parse_settings(model), 19, pretrained=False)
    assert (
        sum(parameter.numel() for parameter in network.get_submodule(submodule).parameters())
        == count
    )


def test_student_is_selected_from_a_training_checkpoint(tmp_path):
    student = make_checkpoint("daformer-mit-b0")
    copies = {
        f"{prefix}_{key}": value * 0
        for key, value in student.items()
        for prefix in ("ema", "imnet")
    }
    checkpoint = {f"module.{key}": value for key, value in (student | copies).items()}
    assert compute_logits(load_checkpoint(tmp_path, checkpoint).network).equal(
        compute_logits(load_checkpoint(tmp_path, student).network)
    )


@pytest.fixture(scope="module")
def transformers_model(tmp_path_factory):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=7)).eval()
    with torch.no_grad():
        for name, value in model.named_parameters():
            value.copy_(torch.from_numpy(make_seeded_tensor(name, list(value.shape))))
    model.save_pretrained(directory := tmp_path_factory.mktemp("transformers"))
    return model, directory


def test_transformers_segformer_logits_match(transformers_model):
    original, directory = transformers_model
    model = Model.load(directory, "cpu", "float32")
    expected = resize_maps(
        original(torch.from_numpy(make_seeded_image(135, 240))).logits, (135, 240)
    )
    assert len(model.class_set) == 7
    assert (compute_logits(model.network) - expected).abs().max() < 1e-3 * expected.abs().max()


def test_transformers_encoder_initializes_a_network(transformers_model, tmp_path):
    encoder = transformers_model[0].segformer
    encoder.save_pretrained(tmp_path)
    config = make_tiny_config(
        model={"name": "daformer", "weights": str(tmp_path)}, precision="float32"
    )
    image = torch.from_numpy(make_seeded_image(64, 96))
    last_features = build_network(config, pretrained=True).eval().extract(image)[-1]
    torch.testing.assert_close(last_features, encoder(image).last_hidden_state, atol=5e-3, rtol=0)


def test_original_mit_file_initializes_a_network(tmp_path):
    weights = make_checkpoint("daformer-mit-b0")
    prefix = "model.backbone."
    encoder = {
        key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)
    }
    torch.save(encoder | {"head.weight": torch.zeros(1000, 256)}, tmp_path / "mit_b0.pth")
    config = make_tiny_config(model={"name": "daformer", "weights": str(tmp_path / "mit_b0.pth")})
    initialized, expected = (
        build_network(config, True).encoder,
        load_checkpoint(tmp_path, weights).network.encoder,
    )
    assert all(map(torch.equal, initialized.parameters(), expected.parameters(), strict=True))


@pytest.mark.parametrize("coarsest_first", [True, False])
def test_segformer_head_stage_order_is_detected(tmp_path, coarsest_first):
    weights = {
        key: value
        for key, value in make_checkpoint("daformer-mit-b0").items()
        if "decode_head" not in key
    }
    fuse = torch.arange(4.0).repeat_interleave(8).expand(8, 32)[..., None, None]
    head = {"linear_fuse.conv.weight": fuse, "conv_seg.weight": torch.zeros(19, 128, 1, 1)}
    head |= {
        f"linear_fuse.bn.{key}": value
        for key, value in torch.nn.BatchNorm2d(8).state_dict().items()
    }
    head |= {"linear_pred.weight": torch.ones(19, 8, 1, 1), "linear_pred.bias": torch.ones(19)}
    for stage, width in enumerate((32, 64, 160, 256)):
        name = f"linear_c{stage + 1}" if coarsest_first else f"linear_c.{stage}"
        head |= {
            f"{name}.proj.{key}": value
            for key, value in torch.nn.Linear(width, 8).state_dict().items()
        }
    network = load_checkpoint(
        tmp_path, weights | {f"decode_head.{key}": value for key, value in head.items()}
    ).network
    assert network.decoder.fuse[0].weight[0, 0].item() == (3 if coarsest_first else 0)


class Hyperparameters(dict):
    """A dict subclass, expected_model Lightning's hyperparameters."""


def add_prefix(prefix, tensors):
    return {prefix + key.removeprefix("model."): value for key, value in tensors.items()}


def zero_tensors(tensors):
    return {key: value * 0 for key, value in tensors.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"model_state_dict": add_prefix("module._orig_mod.", weights), "epoch": 3},
        lambda weights: {
            key.replace("backbone.", "backbone._orig_mod."): value for key, value in weights.items()
        },
        lambda weights: {
            "ema": add_prefix("", zero_tensors(weights)),
            "net": add_prefix("", weights),
        },
        lambda weights: {
            "state_dict": add_prefix("student.net.", weights)
            | add_prefix("teacher.net.", zero_tensors(weights))
            | {"criterion.weight": torch.ones(19)},
            "hyper_parameters": Hyperparameters(options=argparse.Namespace(root=ROOT)),
            "optimizer_states": [{"state": defaultdict(dict, {0: {"step": torch.ones(())}})}],
        },
    ],
)
def test_wrapped_checkpoint_loads(tmp_path, wrap):
    weights = make_checkpoint("daformer-mit-b0")
    plain, wrapped = (
        load_checkpoint(tmp_path, weights).network,
        load_checkpoint(tmp_path, wrap(weights)).network,
    )
    assert all(map(torch.equal, plain.parameters(), wrapped.parameters(), strict=True))


def test_checkpoint_with_two_networks_is_rejected(tmp_path):
    weights = {"backbone.w": torch.ones(1), "decode_head.w": torch.ones(1)}
    with pytest.raises(InputError, match=r"several networks: day\., night\."):
        load_checkpoint(tmp_path, {"day": weights, "night": dict(weights)})


def test_wrapped_transformers_segformer_loads(transformers_model, tmp_path):
    original, directory = transformers_model
    wrapped = load_checkpoint(tmp_path, {"state_dict": add_prefix("net.", original.state_dict())})
    assert compute_logits(wrapped.network).equal(
        compute_logits(Model.load(directory, "cpu", "float32").network)
    )


@pytest.mark.slow
def test_hrda_on_deeplabv2_uses_aspp_attention(tmp_path):
    weights = {}
    for key, value in make_checkpoint("deeplabv2-r101").items():
        weights[key.replace("decode_head.", "decode_head.head.")] = value
        if "decode_head" in key:
            # An attention of zero leaves only the half-size context.
            saturated = torch.full_like(value, -100.0 if key.endswith("bias") else 0.0)
            weights[key.replace("decode_head.", "decode_head.scale_attention.")] = saturated
    network, image = (
        load_checkpoint(tmp_path, weights, SMALL_HRDA).network,
        torch.rand(1, 3, 64, 64),
    )
    context = network.network(resize_maps(image, (32, 32))).logits
    torch.testing.assert_close(network(image).logits, resize_maps(context, (8, 8)))


def test_user_class_names_replace_assumed_names(tmp_path):
    torch.save(make_checkpoint("daformer-mit-b0"), tmp_path / "public.pth")
    names = tuple(f"part {index}" for index in range(19))
    assert open_model(tmp_path / "public.pth", {}).classes == "cityscapes"
    assert open_model(tmp_path / "public.pth", {"classes": names}).class_set.names == names


def test_mismatched_keys_are_listed(tmp_path):
    weights = make_checkpoint("daformer-mit-b0")
    del weights["model.backbone.norm4.bias"]
    weights["model.decode_head.stray.weight"] = torch.zeros(1)
    weights["model.backbone.norm1.bias"] = torch.zeros(5)
    with pytest.raises(InputError) as error:
        load_checkpoint(tmp_path, weights)
    for message in ("missing: encoder.stages.3.norm.bias", "unexpected: stray.weight", "(5,), not"):
        assert message in str(error.value)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_is_not_executed(tmp_path):
    with pytest.raises(InputError, match="contains code"):
        load_checkpoint(tmp_path, {"state_dict": {}, "meta": Payload(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()


def test_model_file_cannot_trigger_an_import(tmp_path):
    network = build_network(make_tiny_config(), pretrained=False)
    network.settings = network.settings.model_copy(update={"name": "antigravity:Fly"})
    Model(network, "scenes").save(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="needs the custom class"):
        Model.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth"])
@pytest.mark.parametrize("content", [b"", b"not weights at all", b"PK\x03\x04 truncated"])
def test_corrupt_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        Model.load(tmp_path / name)


def test_public_checkpoint_is_a_valid_start(tmp_path):
    public = load_checkpoint(tmp_path, make_checkpoint("daformer-mit-b0"))
    targets = [{"name": "fog", "images": "fog"}]
    start = str(tmp_path / "public.pth")
    config = make_tiny_config(start=start, classes="cityscapes", source=None, targets=targets)
    assert config.source_steps == 0 and config.source_free
    assert all(
        map(
            torch.equal,
            build_network(config, True).parameters(),
            public.network.parameters(),
            strict=True,
        )
    )


def test_saved_model_omits_local_paths(tmp_path):
    network = {"name": "segformer", "size": "b0", "weights": "/home/private/mit_b0.pth"}
    choice = MODELS.parse_settings({"name": "hrda", "network": network})
    Model(MODELS.build_network(choice, 19, pretrained=False), "cityscapes").save(
        tmp_path / "m.safetensors"
    )
    assert b"private" not in (tmp_path / "m.safetensors").read_bytes()
    assert Model.load(tmp_path / "m.safetensors", "cpu").network.settings.network.weights is None
    assert (
        Model.load(tmp_path / "m.safetensors", "cpu", expected_model=choice).network.settings
        == choice
    )
