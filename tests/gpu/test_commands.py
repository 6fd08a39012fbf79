"""Commands on a GPU must give the results of a CPU."""

import json

import numpy as np
import pytest
from PIL import Image

from support import call_cli, write_config

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("cache_features", [False, True])
def test_commands_match_cpu_results(tree, tmp_path, cache_features):
    changes = {"retention": "squall", "agent": "heuscm", "device": "cuda", "precision": "float32"}
    changes |= {"cache_features": cache_features}
    config, run = write_config(tmp_path / "my.yaml", tree | changes), tmp_path / "run"
    assert call_cli("train", config, "--out", run) == 0
    assert call_cli("eval", run, "--set", "device=cpu", "--out", tmp_path) == 0
    on_cpu = json.loads((tmp_path / "eval.json").read_text())["domains"]["fog"]["miou"]
    on_gpu = json.loads((run / "results.json").read_text())["miou"][-1][1]
    assert on_gpu == pytest.approx(on_cpu, abs=0.5)
    labels = []
    for device in ("cpu", "cuda"):
        options = "--set", f"device={device}", "--set", "precision=float32"
        images, output_directory = tree["source"]["images"], tmp_path / device
        assert call_cli("predict", run, images, *options, "--out", output_directory) == 0
        labels.append(
            np.stack([Image.open(f) for f in sorted((output_directory / "labels").glob("*.png"))])
        )
    assert (labels[0] == labels[1]).mean() > 0.98
