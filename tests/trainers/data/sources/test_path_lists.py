import numpy as np
import pytest
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from squall.tuning.config import load_config
from squall.tuning.storage.identity import compute_identity
from support import write_config, write_frames, write_tiny_dataset

LISTS = ["source.images=[clear/images, more/images]", "source.labels=[clear/labels, more/labels]"]


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path / "more", 2, 3)
    return write_config(tmp_path / "my.yaml", write_tiny_dataset(tmp_path))


def test_lists_concatenate_directories_with_equal_file_names(config_file, tmp_path):
    config = load_config(config_file, LISTS)
    assert load_config(config) == config
    source = open_data(config)[0].source
    names = [entry.name.removesuffix(".png") for entry in source.entries]
    assert names == ["0/0", "0/1", "0/2", "0/3", "1/2", "1/3", "1/4"]
    assert np.array_equal(source[6].label, Image.open(tmp_path / "more/labels/4.png"))


def test_each_directory_has_its_own_label_encoding(config_file, tmp_path):
    for directory, value in (("clear", 1), ("more", 255)):
        for path in (tmp_path / directory / "labels").iterdir():
            label = (np.asarray(Image.open(path)) > 1).astype(np.uint8) * value
            Image.fromarray(label).save(path)
    overrides = [*LISTS, "classes=[ground, other]", "targets.0.val=null", "targets.1.val=null"]
    source = open_data(load_config(config_file, overrides))[0].source
    assert np.array_equal(source[2].label, source[4].label)
    assert np.unique(source[4].label).tolist() == [0, 1]


def test_identity_follows_the_contents_of_a_list(config_file, tmp_path):
    key = compute_identity(load_config(config_file, LISTS)).key
    (tmp_path / "more").rename(tmp_path / "moved")
    config = load_config(config_file, [text.replace("more", "moved") for text in LISTS])
    assert compute_identity(config).key == key
    (tmp_path / "moved/images/4.png").unlink()
    assert compute_identity(config).key != key


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (LISTS[:1], "lists of the same length"),
        (LISTS[1:], "lists of the same length"),
        (["source.images=[]"], "source.images: the list is empty"),
        (["source.images=[a, a]", LISTS[1]], "lists a path twice"),
        ([*LISTS, "source.image_list=names.txt"], "`image_list` requires one path"),
    ],
)
def test_invalid_lists_are_rejected(config_file, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(config_file, overrides)
