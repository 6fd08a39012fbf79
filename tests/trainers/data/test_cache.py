import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from squall.trainers.data.cache import ArrayCache


@pytest.mark.parametrize(("free_bytes", "stored_count"), [(2**40, 20), (100_000, 5), (0, 0)])
def test_cache_size_is_bounded_by_free_disk_space(tmp_path, monkeypatch, free_bytes, stored_count):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes, total=2**41)
    )
    cache, calls = ArrayCache(tmp_path), []

    def compute_arrays():
        calls.append(None)
        return {"ones": np.ones(1000, np.uint8)}

    for key in 2 * list(range(20)):
        assert cache.fetch_arrays(str(key), compute_arrays)["ones"].sum() == 1000
    assert len(calls) == 40 - stored_count
