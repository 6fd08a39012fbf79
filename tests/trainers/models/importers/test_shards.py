import json

import pytest
import safetensors.torch
import timm
import torch

from squall.trainers.core.errors import InputError
from squall.trainers.models import MODELS
from squall.trainers.models.importers.files import read_tensors
from squall.trainers.training.networks import compute_weights_digest

TENSORS = {"a": torch.zeros(2), "b": torch.ones(2), "c": torch.ones(3)}
SAVE_FUNCTIONS = {"model.safetensors": safetensors.torch.save_file, "pytorch_model.bin": torch.save}


def write_shards(directory, tensors, name="model.safetensors"):
    weight_map = {key: f"{index % 2}-{name}" for index, key in enumerate(tensors)}
    for shard in set(weight_map.values()):
        contents = {key: tensors[key] for key in tensors if weight_map[key] == shard}
        SAVE_FUNCTIONS[name](contents, directory / shard)
    (directory / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
def test_all_shards_are_read_and_hashed(tmp_path, name):
    write_shards(tmp_path, TENSORS, name)
    torch.testing.assert_close(read_tensors(tmp_path), TENSORS)
    digest = compute_weights_digest(str(tmp_path))
    write_shards(tmp_path, TENSORS | {"b": torch.zeros(2)}, name)
    assert compute_weights_digest(str(tmp_path)) != digest


def test_missing_shard_is_named(tmp_path):
    write_shards(tmp_path, TENSORS)
    (tmp_path / "1-model.safetensors").unlink()
    with pytest.raises(InputError, match=r"missing shards: 1-model\.safetensors"):
        read_tensors(tmp_path)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("{", "not a JSON object"),
        ("{}", "weight_map"),
        ('{"weight_map": {"a": "../other.safetensors"}}', "must be beside the index"),
    ],
)
def test_invalid_index_is_rejected(tmp_path, index, message):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(InputError, match=message):
        read_tensors(tmp_path)


def test_sharded_weights_initialize_a_timm_backbone(tmp_path):
    backbone = timm.create_model("test_resnet")
    write_shards(tmp_path, backbone.state_dict())
    settings = MODELS.parse_settings({"name": "test_resnet", "weights": str(tmp_path)})
    encoder = MODELS.build_network(settings, 2, pretrained=True).encoder
    assert encoder.bn1.weight.equal(backbone.bn1.weight)
    assert encoder.layer1[0].conv1.weight.equal(backbone.layer1[0].conv1.weight)
