import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from squall.trainers.data.dataset import open_data
from squall.tuning.config import load_config
from support import TINY, call_cli, write_config, write_frames
from videos import make_driving_frames, write_video


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(timm.create_model("resnet18").state_dict(), path)
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_sort_groups_a_mixed_directory_into_targets(tmp_path, weights, capsys):
    mixed, output_directory = tmp_path / "mixed", tmp_path / "sorted"
    write_frames(mixed / "a", 0, 6, "night")
    write_frames(mixed / "b", 10, 5, "fog")
    write_video(mixed / "a/dark.mp4", [frame // 6 for frame in make_driving_frames([0, 1])])
    (mixed / "broken.jpg").write_text("x")
    original_files = read_files(mixed)
    command = "sort", mixed, "--out", output_directory, "--weights", weights
    assert call_cli(*command, "--groups", 3) == 2
    assert call_cli(*command, "--groups", 2) == 2
    assert "broken.jpg" in capsys.readouterr().err and read_files(mixed) == original_files
    assert Image.open(output_directory / "group-2.jpg").width
    assert not list(output_directory.glob("group-3*"))

    raw_config = {key: value for key, value in TINY.items() if key != "targets"}
    config = load_config(
        write_config(tmp_path / "my.yaml", raw_config | {"base": "sorted/config.yaml"})
    )
    targets = open_data(config)[0].targets.values()
    prefixes = ["".join(entry.name[0] for entry in frames.entries) for frames in targets]
    assert prefixes == ["a" * 7, "b" * 5]


def test_sort_accepts_one_image_and_preserves_an_edited_config(tmp_path, weights):
    write_frames(tmp_path, 0, 1)
    command = "sort", tmp_path / "images", "--out", tmp_path / "out", "--weights", weights
    assert call_cli(*command) == 0
    assert (tmp_path / "out/group-1.txt").read_text() == "0.png\n"
    (tmp_path / "out/config.yaml").write_text("edited")
    assert call_cli(*command) == 2
    assert (tmp_path / "out/config.yaml").read_text() == "edited"
