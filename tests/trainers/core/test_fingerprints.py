import os
import shutil

import numpy as np
import pytest
from PIL import Image

from squall.trainers.core import fingerprints
from squall.trainers.data.dataset import compute_data_fingerprints, open_data
from squall.tuning.config.schema import validate_config
from support import write_tiny_dataset


@pytest.fixture
def empty_digest_cache(monkeypatch):
    """Start with an empty digest cache that accepts files of any age."""
    monkeypatch.setattr(fingerprints, "_MIN_FILE_AGE_NS", -1)
    monkeypatch.setattr(fingerprints, "_digest_cache", {})


def test_fingerprints_ignore_paths_and_timestamps(tmp_path):
    first, second = (
        validate_config(write_tiny_dataset(tmp_path / name)) for name in ("first", "second")
    )
    os.utime(tmp_path / "second/clear/images/0.png", (1, 1))
    shutil.rmtree(tmp_path / "second/night/labels")
    (first_data, _), (second_data, _) = open_data(first), open_data(second)
    assert compute_data_fingerprints(first) == compute_data_fingerprints(second)
    assert first_data.source.get_fingerprint() == second_data.source.get_fingerprint()


def test_edit_with_unchanged_size_and_mtime_is_detected(tree, tmp_path, empty_digest_cache):
    png = tmp_path / "data/fog-val/labels/25.png"
    label, path = np.array(Image.open(png)), png.with_suffix(".bmp")
    png.unlink()
    Image.fromarray(label).save(path)
    open_data(config := validate_config(tree), tmp_path / "cache")
    before, stat = compute_data_fingerprints(config), path.stat()
    Image.fromarray(label * 0).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = open_data(validate_config(tree), tmp_path / "cache")[1]
    assert path.stat().st_size == stat.st_size
    changed = dict(before.items() - compute_data_fingerprints(config).items())
    assert list(map(str, changed)) == ["labels of target fog (val)"]
    assert not after.targets["fog"][0].label.any()


def test_saved_digests_avoid_rereading_files(tree, tmp_path, empty_digest_cache, monkeypatch):
    expected = compute_data_fingerprints(validate_config(tree))
    fingerprints.save_digests(tmp_path)
    fingerprints._digest_cache.clear()
    fingerprints.load_digests(tmp_path)
    monkeypatch.delattr(fingerprints.hashlib, "file_digest")
    assert compute_data_fingerprints(validate_config(tree)) == expected
